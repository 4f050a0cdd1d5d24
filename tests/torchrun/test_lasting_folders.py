"""Publishing a torchrun script's folders while it may be writing to them."""

import io
import os
import subprocess
import threading
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from surefoot.checkpoints import catalog
from surefoot.jobs.spec import JobSpec
from surefoot.protocol.reports import Launch
from surefoot.storage import Storage
from surefoot.workers.code import Code
from surefoot.workers.torchrun import lasting_folders
from surefoot_harness.waiting import until
from tests.support.needs import program


@pytest.fixture
def launch(tmp_path):
    spec = JobSpec(entrypoint="train.py", kind="torchrun")
    return Launch("job", 1, spec, f"memory://{tmp_path.name}", str(tmp_path / "first"))


def prepared(launch, generation=1, published=None):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as packed:
        packed.writestr("train.py", "")
    folder = lasting_folders.LastingFolders(launch, Code(archive.getvalue()), print)
    folder.prepare(generation, published)
    return folder


def meanwhile(monkeypatch, write):
    monkeypatch.setattr(lasting_folders.time, "sleep", lambda _: write())


def test_half_a_save_is_not_published_but_a_growing_log_is_no_hindrance(launch, monkeypatch):
    folder, shards = prepared(launch), iter(range(100))
    meanwhile(monkeypatch, lambda: (folder.checkpoints.path / f"shard-{next(shards)}").touch())
    assert not folder.store(running=True)
    assert not folder.published.artifacts
    with (folder.checkpoints.path / "log").open("ab", buffering=0) as log:
        meanwhile(monkeypatch, lambda: log.write(b"a line\n"))
        assert folder.store(running=True)
    assert folder.published.artifacts.keys() == {"log", *(f"shard-{n}" for n in range(6))}


def test_another_node_gets_the_published_files_and_loses_its_stale_ones(launch, tmp_path):
    elsewhere = replace(launch, cache_dir=str(tmp_path / "second"))
    first, second = prepared(launch), prepared(elsewhere)
    (first.checkpoints.path / "model").write_text("new")
    (second.checkpoints.path / "model").write_text("old")
    (second.checkpoints.path / "half-saved").mkdir()
    (second.checkpoints.path / "half-saved" / "shard").touch()
    first.store(running=False)
    second.prepare(2, first.published)
    assert {path.name: path.read_text() for path in second.checkpoints.path.iterdir()} == {
        "model": "new"
    }

    Storage(launch.storage_url).job("job").write(
        first.published.artifacts["model"].location, b"bad"
    )
    with pytest.raises(OSError, match="model does not match its checksum"):
        prepared(replace(launch, cache_dir=str(tmp_path / "third")), 3, first.published)


def test_old_bytes_stay_until_the_new_listing_is_stored(launch):
    folder, job = prepared(launch), Storage(launch.storage_url).job("job")
    for text in ("one", "three"):
        (folder.checkpoints.path / "model").write_text(text)
        folder.store(running=False)
    assert not folder.prune()
    assert len(job.names("blobs")) == 2
    catalog.write_artifacts(job, folder.published.artifacts)
    assert folder.prune()
    assert [job.read(f"blobs/{blob}") for blob in job.names("blobs")] == [b"three"]


def test_a_restless_working_folder_does_not_hold_up_the_checkpoints(launch, monkeypatch):
    folder, numbers = prepared(launch), iter(range(100))
    (folder.working.path / "kept").touch()
    folder.store(running=False)
    (folder.checkpoints.path / "model").touch()
    meanwhile(monkeypatch, lambda: (folder.working.path / f"{next(numbers)}").touch())
    assert not folder.store(running=True)
    assert folder.published.artifacts.keys() == {"model", "./kept"}


def test_the_next_attempt_has_each_file_in_the_folder_that_it_was_written_to(launch, tmp_path):
    first = prepared(launch)
    (first.checkpoints.path / "model").write_text("a checkpoint")
    (first.working.path / "model").write_text("its namesake")
    (first.working.path / "log").write_text("lines")
    first.store(running=False)
    catalog.write_artifacts(Storage(launch.storage_url).job("job"), first.published.artifacts)
    elsewhere = replace(launch, cache_dir=str(tmp_path / "second"))
    (prepared(elsewhere).working.path / "half-saved").touch()
    second = prepared(replace(elsewhere, attempt=2))
    found = [
        {it.name: it.read_text() for it in f.path.iterdir()}
        for f in (second.checkpoints, second.working)
    ]
    assert found == [
        {"model": "a checkpoint"},
        {"model": "its namesake", "log": "lines", "train.py": ""},
    ]


@pytest.fixture
def mounts(tmp_path):
    """A folder as its server has it, and as a node sees it that caches attributes as NFS does."""
    bindfs, server, node = program("bindfs", "hosts"), tmp_path / "server", tmp_path / "node"
    if os.geteuid() or not Path("/dev/fuse").exists():
        pytest.skip("needs root and FUSE")
    for folder in (server, node):
        folder.mkdir()
    subprocess.run([bindfs, "-o", "attr_timeout=600,entry_timeout=600", server, node], check=True)
    yield server, node
    subprocess.run(["umount", "--lazy", node], check=True)


def test_a_save_on_another_node_is_seen_through_cached_attributes(launch, mounts, monkeypatch):
    server, node = mounts
    folder = prepared(replace(launch, storage_url=str(node)))
    with (server / "jobs/job/torchrun/shard").open("wb", buffering=0) as shard:
        meanwhile(monkeypatch, lambda: shard.write(bytes(2 << 20)))
        assert not folder.store(running=True)
    meanwhile(monkeypatch, lambda: None)
    assert folder.store(running=True)
    assert (
        folder.published.artifacts["shard"].size
        == (server / "jobs/job/torchrun/shard").stat().st_size
    )


def test_a_rank_asks_for_the_attributes_of_the_files_that_it_is_writing(launch, mounts):
    server, node = mounts
    folder, ended = prepared(replace(launch, storage_url=str(node))), threading.Event()
    with (folder.checkpoints.path / "shard").open("wb") as shard:
        assert os.fstat(shard.fileno()).st_size == 0
        (server / "jobs/job/torchrun/shard").write_text("seen")
        assert os.fstat(shard.fileno()).st_size == 0
        thread = threading.Thread(target=folder.keep_showing_writes, args=(os.getpid(), ended))
        thread.start()
        try:
            until(lambda: os.fstat(shard.fileno()).st_size == 4, timeout=20)
        finally:
            ended.set()
            thread.join()
