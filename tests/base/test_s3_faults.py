"""Storage against a moto server on loopback, with a layer in front that fails chosen requests."""

import contextlib
import logging
import socket
import threading
import uuid

import pytest
import s3fs
from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from trojscan.base import storage
from trojscan.run import status
from trojscan.zoo.listing import survey_zoo

FAULTS = ["500", "403", "drop"]


class FaultyS3:
    def __init__(self):
        self._moto = DomainDispatcherApplication(create_backend_app)
        self.reset()

    def reset(self, fault=None, at=None):
        """From now on, the request numbered `at` fails, or else every one."""
        self._fault, self._at, self.requests = fault, at, []
        self.failed = threading.Event()

    def bucket(self, files):
        backend, name = s3_backends[DEFAULT_ACCOUNT_ID]["aws"], uuid.uuid4().hex
        backend.create_bucket(name, "us-east-1")
        for key, content in files.items():
            backend.put_object(name, key, content)
        return f"s3://{name}"

    def __call__(self, request, respond):
        self.requests.append(request["RAW_URI"])
        if not self._fault or self._at not in (None, len(self.requests) - 1):
            return self._moto(request, respond)
        self.failed.set()
        if self._fault == "drop":
            request["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        respond("403 Forbidden" if self._fault == "403" else "500 Internal Server Error", [("Content-Length", "0")])
        return []


@pytest.fixture(scope="module")
def server():
    app = FaultyS3()
    listener = make_server("127.0.0.1", 0, app, threaded=True)
    app.url = f"http://127.0.0.1:{listener.port}"
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", app.url)
        patch.setenv("AWS_MAX_ATTEMPTS", "1")
        patch.setattr(s3fs.S3FileSystem, "retries", 1)
        patch.setattr(logging.getLogger("werkzeug"), "disabled", True)
        s3fs.S3FileSystem.clear_instance_cache()
        yield app
    s3fs.S3FileSystem.clear_instance_cache()
    listener.shutdown()


@pytest.fixture
def faulty(server):
    server.reset()
    return server


def read_part(location):
    with storage.opened(location) as file:
        return file.read(2)


CALLS = {
    "find": lambda root: list(storage.find(f"{root}/run")),
    "find one level": lambda root: list(storage.find(f"{root}/run", depth=1)),
    "find two levels": lambda root: list(storage.find(f"{root}/run", depth=2)),
    "find nothing": lambda root: storage.find(f"{root}/none"),
    "info": lambda root: storage.info(f"{root}/run/a").size,
    "exists": lambda root: storage.exists(f"{root}/run"),
    "bucket exists": storage.exists,
    "is_folder": lambda root: storage.is_folder(f"{root}/run"),
    "read": lambda root: storage.read_bytes(f"{root}/run/a"),
    "read a head": lambda root: storage.read_bytes(f"{root}/run/a", 2),
    "read a part": lambda root: read_part(f"{root}/run/a"),
    "write": lambda root: storage.write_bytes(f"{root}/new", b"new"),
    "remove": lambda root: storage.remove([f"{root}/old"]),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("call", CALLS)
def test_a_fault_in_any_request_is_an_error_and_never_another_answer(faulty, call, fault):
    root = faulty.bucket({"run/a": b"abc", "run/deep/b": b"b"})
    right = CALLS[call](root)
    for at in range(len(faulty.requests)):
        faulty.reset(fault, at)
        try:
            assert CALLS[call](root) == right  # the client may try again by itself
        except storage.StorageError as error:
            denied = isinstance(error, PermissionError)
            assert denied == (fault == "403")
    faulty.reset(fault)
    with pytest.raises(storage.StorageError, match=root):
        CALLS[call](root)


@pytest.mark.parametrize("depth", [None, 1])
def test_a_listing_of_several_pages_is_whole_or_an_error(faulty, depth):
    root = faulty.bucket({f"run/{number:04}": b"x" for number in range(1005)})
    assert len(storage.find(f"{root}/run", depth)) == 1005
    faulty.reset("500", at=1)
    with pytest.raises(storage.StorageError, match="cannot list"):
        storage.find(f"{root}/run", depth)


@pytest.mark.parametrize("depth", [None, 1])
def test_a_missing_bucket_is_not_an_empty_folder(faulty, depth):
    with pytest.raises(storage.StorageError, match="bucket does not exist"):
        storage.find("s3://no-such-bucket/run", depth)


def test_any_legal_key_is_found_and_read(faulty):
    keys = ["a::b.pt", "x//y.pt", "x/y.pt", "/top.pt", "why?.pt", "a b+c%20#[1]*.pt", "~/back\\slash.pt"]
    root = faulty.bucket({f"m/{key}": key.encode() for key in keys} | {"m/marker/": b""}) + "/m"
    assert list(storage.find(root)) == sorted(keys)
    for key in keys:
        location = storage.join(root, key)
        assert storage.read_bytes(location) == key.encode()
        assert storage.find(storage.parent(location), depth=1)[storage.name(location)].size == len(key)


@pytest.mark.parametrize("fault", FAULTS)
def test_the_heartbeat_outlives_an_outage(faulty, fault, monkeypatch):
    monkeypatch.setattr(status, "HEARTBEAT_SECONDS", 0.05)
    run = faulty.bucket({}) + "/run"
    with status.RunClaim(run):
        for _ in range(3):  # more requests than one beat makes
            faulty.reset(fault)
            assert faulty.failed.wait(30)
        faulty.reset()
    assert status.read_status(run)["state"] == "finished"


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failing_web_server_is_not_a_missing_file_and_shows_no_secret(faulty, fault):
    faulty.reset(fault)
    with pytest.raises(storage.StorageError) as caught:
        storage.exists(f"{faulty.url}/zoo/my model.pt?sig=hunter2")
    assert "my model.pt" in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_a_key_inside_a_url_is_refused_without_being_shown(faulty):
    with pytest.raises(storage.StorageError, match=r"^s3://zoo/a\.pt has a key inside its URL; set AWS_ACCESS_KEY_ID"):
        storage.info("s3://AKIA:hunter/2@zoo/a.pt")


PICKLE = b"\x80\x02}q\x00." + bytes(2000)
ZOO = {
    "zoo/a::b.pt": PICKLE,
    "zoo/x//y.pt": PICKLE,
    "zoo/x/y.pt": PICKLE,
    "zoo/best": PICKLE,
    "zoo/notes": b"nothing to see",
    "zoo/hub/config.json": b'{"model_type": "resnet"}',
    "zoo/hub/pytorch_model.bin": PICKLE,
    "zoo/images/disguised.png": PICKLE,
} | {f"zoo/images/{number}.png": b"\x89PNG" + bytes(100) for number in range(30)}
ROWS = ["a::b.pt", "best", "hub", "images/disguised.png", "x//y.pt", "x/y.pt"]


def test_a_second_survey_reads_only_what_changed(faulty, tmp_path):
    root = faulty.bucket(ZOO) + "/zoo"

    def files_read():
        faulty.reset()
        survey = survey_zoo(root, run=str(tmp_path))
        survey.remember()
        assert [entry.uri for entry in survey.entries] == [f"{root}/{row}" for row in rows]
        return sorted(request.partition("/zoo/")[2] for request in faulty.requests if "/zoo/" in request)

    rows = ROWS
    assert files_read() == ["best", "hub/config.json", "images/disguised.png", "manifest.csv", "notes"]
    assert files_read() == ["manifest.csv"]
    storage.write_bytes(f"{root}/notes", PICKLE)
    rows = sorted([*ROWS, "notes"])
    assert files_read() == ["manifest.csv", "notes"]


@pytest.mark.parametrize("fault", ["500", "403"])
def test_no_fault_makes_a_survey_lose_a_model(faulty, fault):
    root = faulty.bucket(ZOO) + "/zoo"
    survey_zoo(root)
    for at in range(len(faulty.requests)):
        faulty.reset(fault, at)
        with contextlib.suppress(storage.StorageError):
            assert {entry.uri for entry in survey_zoo(root).entries} >= {f"{root}/{row}" for row in ROWS}
