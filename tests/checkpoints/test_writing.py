"""Format 2: what has not changed is stored once, and several workers can write one checkpoint."""

from pathlib import Path
from queue import Queue
from types import SimpleNamespace

import pytest
import torch

from surefoot.checkpoints import catalog
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.jobs.spec import JobSpec
from surefoot.protocol.reports import Launch
from surefoot.storage import Storage
from surefoot.supervision.committer import Committed, Committer
from surefoot.workers.elastic.blobs import Listing
from surefoot.workers.elastic.checkpoint_writer import CheckpointWriter, Draft
from surefoot.workers.elastic.publisher import Publisher
from surefoot_harness.waiting import until
from tests.support.cases import script
from tests.support.jobs import Job


class Checkpoints:
    """Real writers, and a real committer that keeps two."""

    def __init__(self, folder):
        self.job, self.sent = Storage(str(folder)).job("job"), Queue()
        self.job.write(catalog.CODE, b"")
        spec = JobSpec.model_validate({"entrypoint": "train.py", "checkpoint": {"keep": 2}})
        self.committer = Committer(Launch("job", 1, spec, str(folder), "", {}, {}))
        until(lambda: self.committer.claimed)

    def writer(self):
        channel = SimpleNamespace(send=self.sent.put, latest=lambda _: None)
        return CheckpointWriter(self.job, channel, Publisher(self.job, channel, str))

    def write(self, writer, step, value, **more):
        name = f"00001-0000001-{step:09}"
        writer.save(Draft(name, step, "test", Snapshot.of(value, "it"), Listing("", {}), **more))
        self.committer.commit(self.sent.get(timeout=30), [])

    def save(self, *arguments, **more):
        self.write(*arguments, **more)
        assert isinstance(self.committer.results.get(timeout=30), Committed)
        return catalog.list_checkpoints(self.job)[0]

    def read(self, manifest, within=""):
        return Snapshot.read(self.job, manifest.folder, manifest, within).part("value")


@pytest.fixture
def checkpoints(tmp_path):
    made = Checkpoints(tmp_path)
    yield made
    made.committer.close()


def stored_bytes(job):
    return sum(path.stat().st_size for path in job.local_path.rglob("*") if path.is_file())


def test_frozen_tensors_are_stored_once_whoever_leads_and_replaced_ones_go(checkpoints):
    frozen, seen = [torch.rand(300_000), *torch.rand(50, 4000)], set()
    for step in range(6):
        if step % 2 == 0:
            writer = checkpoints.writer()
        value = [*frozen, torch.rand(20_000), torch.zeros(3), torch.zeros(3)]
        manifest = checkpoints.save(writer, step, value)
        seen |= set(manifest.files.values())
        torch.testing.assert_close(read := checkpoints.read(manifest), value, rtol=0, atol=0)
    assert sum(file.size for file in seen) < 2_000_000 + 6 * 90_000
    assert stored_bytes(checkpoints.job) < 2_000_000 + 3 * 95_000
    read[-1].add_(1)
    assert not read[-2].any()


def test_a_file_of_which_little_is_still_needed_is_let_go(checkpoints):
    writer, frozen = checkpoints.writer(), torch.rand(30_000)
    first, second, third = (
        checkpoints.save(writer, step, [frozen, torch.rand(100_000)]) for step in range(3)
    )
    assert not first.shared & second.shared and len(second.shared & third.shared) == 1


def test_a_damaged_file_is_not_listed_again_by_the_next_leader(checkpoints):
    value = [torch.rand(300_000)]
    (name,) = checkpoints.save(checkpoints.writer(), 1, value).shared
    checkpoints.job.write(f"{catalog.SHARED}/{name}", b"damaged")
    torch.testing.assert_close(
        checkpoints.read(checkpoints.save(checkpoints.writer(), 2, value)), value
    )


def test_a_record_is_stored_once_and_listed_by_a_leader_that_never_held_it(checkpoints):
    record = Snapshot.of(torch.arange(9), "it")
    first = checkpoints.save(checkpoints.writer(), 1, 0, records={"recorded/a": record})
    writer, records = checkpoints.writer(), {"recorded/a": None, "recorded/b": None}
    *_, last = (checkpoints.save(writer, step, 0, records=records) for step in (2, 3, 4))
    assert last.shared == first.shared and last.unstored == ["b"]
    assert checkpoints.read(last, "recorded/a").tolist() == list(range(9))


def test_a_checkpoint_of_several_writers_is_committed_once_all_have_written(checkpoints):
    value = [torch.rand(5), torch.rand(300_000), torch.rand(300_000)]
    parts, (small, *large) = Snapshot.of(value, "it").parts, value
    rest = Snapshot(
        parts, [small, *[torch.empty(0)] * 2], {1: (1, "0"), 2: (0, "0")}, sliced_files=2
    )
    for snapshot, own in ((Snapshot({}, []), {0: {"0": large[1]}}), (rest, {1: {"0": large[0]}})):
        until(lambda: checkpoints.committer.settled)
        assert not catalog.list_checkpoints(checkpoints.job)
        checkpoints.writer().save(Draft("00001-1-1", 1, "test", snapshot, slice=own, writers=2))
        checkpoints.committer.commit(checkpoints.sent.get(timeout=30), [])
    (manifest,) = until(lambda: catalog.list_checkpoints(checkpoints.job))
    torch.testing.assert_close(checkpoints.read(manifest), value)


def test_an_adapters_job_stores_its_base_once_and_the_recipe_reads_it(tmp_path, monkeypatch):
    train = """
    model = nn.Sequential(nn.Linear(500, 500).requires_grad_(False), nn.Linear(500, 1))
    opt = torch.optim.Adam(model[1].parameters())
    run.track(model=model, opt=opt)
    for epoch in range(4):
        for step in run.steps(torch.randn(8, 500), batch_size=4, micro_batch_size=2, epochs=1):
            opt.zero_grad(); step.backward(lambda b: model(b).square().mean()); opt.step()
    result = lambda: model[1].state_dict()
    """
    with Job(tmp_path, script(train), 1, [5], checkpoint={"every_steps": 1}) as job:
        job.run_to(5)
        job.stop()
        job.resume(1)
        job.succeed()
    assert 2_000_000 < stored_bytes(job.storage) < 2_400_000
    manifest, download = catalog.list_checkpoints(job.storage)[0], Storage(str(tmp_path / "here"))
    for name, file in manifest.files.items():
        download.write(name, job.storage.read(file.location(manifest.folder, name)))
    monkeypatch.chdir(download.local_path)
    files = [Path("state.json"), *sorted(Path().glob("tensors-*.safetensors"))]
    weights = Snapshot.from_files(file.read_bytes() for file in files).part("object/model")
    assert torch.equal(weights["1.weight"], job.load()["weight"]) and "0.weight" in weights
