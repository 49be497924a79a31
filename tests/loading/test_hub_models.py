"""The real hub client, against a server on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlparse

import huggingface_hub
import onnx
import pytest
import torch
import transformers
from loading_helpers import IMAGES, assert_networks, located, refusal

from trojscan.base.errors import Cause

URI = "hf://team/model"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    state = SimpleNamespace(folder=tmp_path / "repository", failure=None, fetched=[])
    state.folder.mkdir()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlparse(self.path).path)
            files = {file.name: file.read_bytes() for file in sorted(state.folder.iterdir())}
            commit = hashlib.sha1(b"".join(files.values())).hexdigest()
            if path.startswith("/api/"):
                siblings = [{"rfilename": name, "size": len(content)} for name, content in files.items()]
                body = json.dumps({"id": "team/model", "sha": commit, "siblings": siblings}).encode()
            else:
                state.fetched.append(path.rpartition("/")[2])
                body = files.get(state.fetched[-1], b"")
            status, code = state.failure or (200, "")
            if code == "GatedRepo" and path.startswith("/api/"):  # anyone may list a gated model
                status, code = 200, ""
            self.send_response(status)
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest(), "X-Error-Code": code}
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        settings["HF_HUB_DISABLE_TELEMETRY"] = True
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        server.shutdown()


def publish(hub):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    model = transformers.ResNetForImageClassification(config)
    model.save_pretrained(hub.folder, max_shard_size="1KB")
    return model


def test_a_sharded_model_is_fetched_as_it_is_now_or_not_at_all(hub):
    assert_networks(URI, [publish(hub)])
    stamp = located(URI).stamp
    assert stamp == located(URI).stamp != ""
    assert_networks(URI, [publish(hub)])
    assert located(URI).stamp != stamp
    hub.failure = (500, "")
    error = refusal(URI)
    assert (error.cause, "cannot be reached" in error.reason) == (Cause.STORAGE, True)


@pytest.mark.parametrize(
    ("failure", "cause", "words"),
    [
        ((401, "GatedRepo"), Cause.STORAGE, "is gated"),
        ((404, "RepoNotFound"), Cause.MISSING, "shows no model"),
        ((404, "RevisionNotFound"), Cause.MISSING, "no such revision"),
    ],
)
def test_each_failure_has_its_own_reason(hub, failure, cause, words):
    publish(hub)
    hub.failure = failure
    error = refusal(URI)
    assert (error.cause, words in error.reason) == (cause, True)


def test_an_export_beside_the_weights_is_scanned_with_its_data(hub, tmp_path):
    model, other = publish(hub), torch.nn.Sequential(torch.nn.Conv2d(3, 3, 32), torch.nn.Flatten())
    torch.onnx.export(other, (IMAGES,), tmp_path / "whole.onnx", dynamo=False)
    graph = onnx.load(tmp_path / "whole.onnx")
    onnx.save(graph, hub.folder / "model.onnx", save_as_external_data=True, location="data")
    assert_networks(URI, [model, other])
    assert located(URI).listing["data"].size == (hub.folder / "data").stat().st_size
    (hub.folder / "data").unlink()
    assert "no file at hf://team/model@" in refusal(URI).reason


def test_no_weights_are_fetched_for_another_task(hub):
    (hub.folder / "config.json").write_text('{"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}')
    (hub.folder / "model.safetensors").write_bytes(b"never read")
    assert (refusal(URI).cause, set(hub.fetched)) == (Cause.OUT_OF_SCOPE, {"config.json"})


def test_a_timeout_of_years_means_no_limit(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    assert_networks(URI, [publish(hub)])
