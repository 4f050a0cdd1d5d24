"""Publishing SUREFOOT_CHECKPOINT_DIR while a script may be writing to it."""

from dataclasses import replace

import pytest

from surefoot.checkpoints import catalog
from surefoot.jobs.spec import JobSpec
from surefoot.protocol.reports import Launch
from surefoot.storage import Storage
from surefoot.workers.torchrun import checkpoint_dir


@pytest.fixture
def launch(tmp_path):
    spec = JobSpec(entrypoint="train.py", kind="torchrun")
    return Launch("job", 1, spec, f"memory://{tmp_path.name}", str(tmp_path / "first"))


def prepared(launch, generation=1, published=None):
    folder = checkpoint_dir.CheckpointDir(launch)
    folder.prepare(generation, published)
    return folder


def meanwhile(monkeypatch, write):
    monkeypatch.setattr(checkpoint_dir.time, "sleep", lambda _: write())


def test_half_a_save_is_not_published_but_a_growing_log_is_no_hindrance(launch, monkeypatch):
    folder, shards = prepared(launch), iter(range(100))
    meanwhile(monkeypatch, lambda: (folder.path / f"shard-{next(shards)}").touch())
    assert not folder.store(running=True)
    assert not folder.published.artifacts
    with (folder.path / "log").open("ab", buffering=0) as log:
        meanwhile(monkeypatch, lambda: log.write(b"a line\n"))
        assert folder.store(running=True)
    assert folder.published.artifacts.keys() == {"log", *(f"shard-{n}" for n in range(5))}


def test_another_node_gets_the_published_files_and_loses_its_stale_ones(launch, tmp_path):
    elsewhere = replace(launch, cache_dir=str(tmp_path / "second"))
    first, second = prepared(launch), prepared(elsewhere)
    (first.path / "model").write_text("new")
    (second.path / "model").write_text("old")
    (second.path / "half-saved").mkdir()
    (second.path / "half-saved" / "shard").touch()
    first.store(running=False)
    second.prepare(2, first.published)
    assert {path.name: path.read_text() for path in second.path.iterdir()} == {"model": "new"}

    Storage(launch.storage_url).job("job").write(
        first.published.artifacts["model"].location, b"bad"
    )
    with pytest.raises(OSError, match="model does not match its checksum"):
        prepared(replace(launch, cache_dir=str(tmp_path / "third")), 3, first.published)


def test_old_bytes_stay_until_the_new_listing_is_stored(launch):
    folder, job = prepared(launch), Storage(launch.storage_url).job("job")
    for text in ("one", "three"):
        (folder.path / "model").write_text(text)
        folder.store(running=False)
    assert not folder.prune()
    assert len(job.names("blobs")) == 2
    catalog.write_artifacts(job, folder.published.artifacts)
    assert folder.prune()
    assert [job.read(f"blobs/{blob}") for blob in job.names("blobs")] == [b"three"]
