"""Every worker holds the state, so each copies and writes a slice of a periodic checkpoint."""

import pytest
import torch

from surefoot.checkpoints import catalog
from surefoot.checkpoints.snapshot import Snapshot
from tests.support.cases import script
from tests.support.jobs import Job, run

TRAIN = """
from surefoot.checkpoints.writing import SnapshotWriter
from surefoot.workers.elastic import slices
slices.LEAST_BYTES, write_slice = 1, SnapshotWriter.write_slice
def noting(writer, name, tensors):
    if run.params.get("dying") and 0 not in tensors:
        die_once()
    print("slice of", len(tensors))
    return write_slice(writer, name, tensors)
SnapshotWriter.write_slice = noting

model = nn.Sequential(*(nn.Linear(400, 400) for _ in range(4)))
model[0].requires_grad_(False)
model[3].weight = model[2].weight
opt = torch.optim.Adam(model[1:].parameters())
run.track(model=model, opt=opt)
for step in run.steps(torch.randn(48, 400), batch_size=4, micro_batch_size=1, epochs=1):
    opt.zero_grad()
    step.backward(lambda batch: model(batch).square().mean())
    opt.step()
    if step.index == 3 and run.params.get("unlike") and run.is_leader:
        model[1].weight.grad = None
"""
SPEC = {"exact": True, "checkpoint": {"every_steps": 4, "keep": 9}}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run(tmp_path_factory.mktemp("alone"), script(TRAIN), 1, **SPEC)


def state_at(job, step):
    manifest = next(it for it in catalog.list_checkpoints(job.storage) if it.step == step)
    snapshot = Snapshot.read(job.storage, manifest.folder, manifest)
    found = {name: snapshot.part(name) for name in ("object/model", "gradients")}
    return found | {"opt": snapshot.part("object/opt")["state"]}


def slices_of(job):
    return sorted(int(line.split()[-1]) for line in job.lines() if line.startswith("slice of"))


def test_slices_make_up_the_lone_workers_checkpoint_and_a_job_resumes_from_it(tmp_path, alone):
    with Job(tmp_path, script(TRAIN), 3, [6], **SPEC) as job:
        job.run_to(6)
        job.until(lambda _: job.events("checkpoint") and len(slices_of(job)) == 3)
        assert slices_of(job) == [2, 3, 3]  # two weights, each with a gradient and two moments
        torch.testing.assert_close(state_at(job, 4), state_at(alone, 4), rtol=0, atol=0)
        job.kill(*job.report.workers)
        job.succeed()
    assert [event.step for event in job.events("resumed")] == [4]
    assert job.report.digest == alone.report.digest


def test_if_a_writer_dies_another_checkpoint_follows_at_once(tmp_path, alone):
    spec = SPEC | {"checkpoint": {"every_steps": 6, "keep": 9}, "params": {"dying": True}}
    with Job(tmp_path, script(TRAIN), 2, [7, 11], **spec) as job:
        job.run_to(7)
        job.until(lambda _: job.events("worker_lost"))
        job.run_to(11)
        job.until(lambda _: job.events("checkpoint"))
        assert 6 < job.events("checkpoint")[0].step <= 11
        job.succeed()
    assert job.report.digest == alone.report.digest


def test_the_leader_writes_it_all_if_the_others_hold_other_tensors(tmp_path):
    with Job(tmp_path, script(TRAIN), 2, [6], params={"unlike": True}, **SPEC) as job:
        job.run_to(6)
        job.until(lambda _: job.events("checkpoint"))
        assert state_at(job, 4)["gradients"]["model.1.weight"] is None and not slices_of(job)
