"""Storage and the catalog behave alike in a folder and in S3."""

import os
import re
import tracemalloc

import pytest

from surefoot.checkpoints import catalog
from surefoot.checkpoints.start import copy_start
from surefoot.storage import Storage
from tests.support.proxies import proxy

pytest_plugins = ["tests.support.servers"]


@pytest.fixture
def storage(storage_url):
    return Storage(storage_url).job("j1")


def test_files_and_folders(storage):
    assert storage.names("a") == [] and not storage.exists("a/one")
    for path, data in {"a/one": b"1", "a/b/two": b"2", "a/empty": b"", "ab": b"3"}.items():
        storage.write(path, data)
        assert storage.read(path) == data
    assert storage.names("a") == ["b", "empty", "one"]
    storage.write("a/one", b"again")
    with storage.open("a/one") as file:
        assert file.read() == b"again"
    storage.remove("a")
    storage.remove("a")
    # Some S3 servers go on listing an emptied folder for a while, so ask for the files.
    assert not any(map(storage.exists, ["a/one", "a/b/two", "a/empty"]))
    assert storage.read("ab") == b"3"
    for read in (storage.read, storage.open):
        with pytest.raises(FileNotFoundError):
            read("a/one")


def test_removing_a_job_spares_one_whose_id_starts_alike(storage_url):
    root = Storage(storage_url)
    for job in ("j1", "j12"):
        root.job(job).write("code.zip", b"x")
    root.job("j1").remove()
    assert not root.job("j1").exists("code.zip") and root.job("j12").exists("code.zip")


def test_a_name_is_not_a_pattern(storage):
    for name in ("x[1]", "x1", "x*"):
        storage.write(name, name.encode())
    assert storage.read("x[1]") == b"x[1]"
    storage.remove("x[1]")
    storage.remove("x*")
    assert storage.names("") == ["x1"]


@pytest.mark.parametrize("size", [10, 55 * 2**20])  # S3 takes the larger in parts
def test_a_failed_write_leaves_the_old_file(storage, size):
    data = os.urandom(10) * (size // 10)
    with storage.create("file") as file:
        file.write(data)
        assert not storage.exists("file")
    with pytest.raises(ZeroDivisionError), storage.create("file") as file:
        file.write(bytes(size))
        raise ZeroDivisionError
    assert storage.names("") == ["file"]
    assert storage.read("file") == data


def test_s3_gets_even_parts_of_a_large_tensor_and_a_broken_read_is_tried_again(s3_url, monkeypatch):
    from s3fs import S3FileSystem

    sizes, received, mib = [], [0], 2**20

    def watch(sent, answer):
        if sent and b"partNumber=" in sent[:300]:
            sizes.append(int(re.search(rb"(?i)content-length: (\d+)", sent)[1]))
        before, received[0] = received[0], received[0] + len(answer or b"")
        return None if before < 20 * mib <= received[0] else answer

    pieces = [memoryview(os.urandom(mib) * size) for size in (30, 250, 3)]
    with proxy(int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2]), watch=watch) as port:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        monkeypatch.setattr(S3FileSystem, "cachable", False)
        monkeypatch.setattr(S3FileSystem, "_cache", {})
        storage = Storage(s3_url)
        storage.write("warm", b"")
        tracemalloc.start()
        file = catalog.write_file(storage, "state", catalog.Content(pieces))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert sizes == [50 * mib] * 5 + [33 * mib] and peak < 250 * mib
        assert len(catalog.read_file(storage, "state", file)) == 283 * mib
    assert received[0] > 283 * mib


def test_start_from_takes_no_older_checkpoint_unless_it_is_asked_to(storage, tmp_path):
    for step in (1, 2, 3):
        file = catalog.write_file(storage, f"checkpoints/{step}/state", b"step %d" % step)
        manifest = catalog.Manifest(
            name=str(step),
            step=step,
            created=0,
            reason="timer",
            objects=["model"],
            files={"state": file},
            artifacts={},
        )
        catalog.write_manifest(storage, manifest.folder, manifest)
    storage.write("checkpoints/3/state", b"damaged")
    storage.write("checkpoints/4/state", b"never committed")
    assert [found.step for found in catalog.list_checkpoints(storage)] == [3, 2, 1]
    target = Storage(str(tmp_path / "target"))
    with pytest.raises(catalog.InvalidCheckpoint, match=r"newest .* damaged.*step to 2$"):
        copy_start(storage, target, with_artifacts=True)
    with pytest.raises(catalog.InvalidCheckpoint, match=r"no checkpoint at step 7.*3, 2, 1$"):
        copy_start(storage, target, with_artifacts=True, step=7)
    storage.write("checkpoints/3/manifest.json", b"{")
    with pytest.raises(catalog.InvalidCheckpoint, match=r"not a whole manifest.*step to 2$"):
        copy_start(storage, target, with_artifacts=True)
    assert copy_start(storage, target, with_artifacts=True, step=2).step == 2
    assert target.read("start/state") == b"step 2"
