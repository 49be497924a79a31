import json
import os

import pytest

from trojscan import TrojscanError
from trojscan.base import storage
from trojscan.run.status import RunClaim, read_status


def test_each_folder_is_listed_once_under_its_real_path(tmp_path):
    for name in ("zoo/a", "zoo/b", "outside"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "m.pt").touch()
    for link, target in {"a/to_b": "../b", "b/to_a": "../a", "a/up": "../..", "out": "../outside"}.items():
        (tmp_path / "zoo" / link).symlink_to(target)
    assert list(storage.find(str(tmp_path / "zoo"))) == ["a/m.pt", "b/m.pt", "out/m.pt"]
    assert list(storage.find(str(tmp_path / "zoo"), depth=1)) == []


def test_a_pipe_is_never_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(storage.StorageError, match="not a regular file"):
        storage.read_bytes(str(tmp_path / "pipe"))


@pytest.mark.parametrize("location", ["s3://zoo/x//y.pt", "s3://zoo//y.pt", "s3://zoo/a::b.pt", "/y.pt", "/a/y.pt"])
def test_a_location_splits_and_joins_exactly(location):
    assert storage.join(storage.parent(location), storage.name(location)) == location


def test_relative_paths_start_at_a_url():
    assert storage.absolute("./../x//y.pt", "s3://zoo/lists") == "s3://zoo/x//y.pt"


def test_a_status_cut_anywhere_does_not_block_the_folder(tmp_path):
    with RunClaim(str(tmp_path)):
        whole = (tmp_path / "status.json").read_bytes()
    for cut in range(len(whole)):
        (tmp_path / "status.json").write_bytes(whole[:cut].ljust(len(whole) * (cut % 2), b"\0"))
        assert read_status(str(tmp_path))["state"] == "stopped"
    with RunClaim(str(tmp_path)):
        assert read_status(str(tmp_path))["state"] == "running"


@pytest.mark.parametrize("content", ['{"state": "ok"}', "all good", "[]", '{"format_version": 3}'])
def test_a_foreign_status_is_refused_unless_the_folder_is_a_run(tmp_path, content):
    (tmp_path / "status.json").write_text(content)
    with pytest.raises(TrojscanError, match="not written by trojscan"), RunClaim(str(tmp_path)):
        pass
    assert (tmp_path / "status.json").read_text() == content
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 1}, indent=1))
    assert read_status(str(tmp_path))["state"] == "stopped"
