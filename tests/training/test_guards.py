"""Mistakes that would quietly spoil a run stop it, with the cause."""

import re

import pytest
import torch

from surefoot.checkpoints import catalog
from surefoot.checkpoints.snapshot import Snapshot
from tests.support.cases import REGRESSION, failure, script
from tests.support.jobs import Job

LOOP = """
opt = torch.optim.SGD(model.parameters(), lr=run.params.get("lr", 0.1))
run.track(model=model, opt=opt)
for step in run.steps(data, batch_size=8, micro_batch_size=2, max_steps=120):
    opt.zero_grad()
    step.backward(loss_fn)
    opt.step()
"""


def test_a_weight_that_differs_between_workers_is_named(tmp_path):
    drift = "    if step.index == 7: model[2].bias.data += os.getpid() * 1e-9"
    job = failure(tmp_path, REGRESSION, LOOP + drift)
    assert job.report.reason.startswith("model.2.bias differs between workers after 50 steps.")


def test_an_untracked_optimiser_fails_at_its_first_step(tmp_path):
    job = failure(tmp_path, REGRESSION, LOOP.replace(", opt=opt", "") + "    print('stepped')")
    assert "SGD optimiser is not tracked" in job.report.reason
    assert "run.track(opt=...)" in job.report.reason
    assert "stepped" not in job.lines()


def test_a_diverged_run_names_the_step_and_keeps_its_last_finite_checkpoint(tmp_path):
    policy = {"every_steps": 1, "keep": 1}
    job = failure(tmp_path, REGRESSION, LOOP, params={"lr": 1e20}, checkpoint=policy)
    since = int(re.search(r"NaN or infinite since step (\d+)", job.report.reason)[1])
    (kept,) = catalog.list_checkpoints(job.storage)
    assert 0 < kept.step == since < 20
    weights = Snapshot.read(job.storage, kept.folder, kept).part("object/model")
    assert all(torch.isfinite(tensor).all() for tensor in weights.values())


@pytest.mark.parametrize("sync", ["allreduce", "diloco"])
@pytest.mark.parametrize("who", ["True", "once('a')"], ids=["all", "one"])
@pytest.mark.parametrize("where", ["body", "loss_fn"])
def test_a_script_that_raises_shows_its_own_traceback_first(tmp_path, where, who, sync):
    fault = f"""
    def fault():
        if step.index == 3 and {who}:
            raise KeyError("no such column")
    """
    call = "fault() or loss_fn" if where == "body" else "lambda b: fault() or loss_fn(b)"
    loop = LOOP.replace("backward(loss_fn)", f"backward({call})")
    report = failure(tmp_path, REGRESSION, fault, loop, workers=3, sync=sync).report
    assert report.reason == "KeyError: 'no such column'"
    assert report.step == 3
    assert re.match(r'Traceback \(most recent call last\):\n  File "train.py"', report.error)
    assert "surefoot" not in report.error


def test_workers_that_make_different_calls_fail_with_both_lines(tmp_path):
    lonely = "    if run.is_leader: run.evaluate(data, lambda b: {}, micro_batch_size=8)"
    text = script(REGRESSION, LOOP + lonely).splitlines()
    reason = failure(tmp_path, REGRESSION, LOOP + lonely).report.reason
    for call, code in [("run.evaluate", "run.evaluate"), ("the next step", "run.steps")]:
        line = next(number for number, source in enumerate(text, 1) if code in source)
        assert re.search(rf"reached {call}.*? at train.py:{line}\b", reason)


def test_an_error_that_one_worker_catches_cannot_skip_its_part_of_a_step(tmp_path):
    catching = """
    run.track(model=model)
    def risky(batch):
        if step.index == 2 and once("a"):
            raise MemoryError
        return loss_fn(batch)
    for step in run.steps(data, batch_size=8, micro_batch_size=2, epochs=1):
        try:
            step.backward(risky)
        except MemoryError:
            pass
        step.backward(loss_fn)
    """
    reason = failure(tmp_path, REGRESSION, catching).report.reason
    assert "number 1 of step 2" in reason and "number 2 of step 2" in reason


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("opt.step()", "run.state['log'] = {'a': [object()]}"), "run.state['log']['a'][0] is a"),
        (("run.track(", "run.track(best=0.5, "), "Keep plain values in run.state"),
        (("run.track(model=model, opt=opt)", ""), "No parameters are tracked"),
        (("opt.step()", "run.track(other=model)"), "not inside one"),
        (("(loss_fn)", "(lambda b: model(b[0]))"), "of shape [2, 1]"),
        (("(loss_fn)", "(lambda b: {'loss': loss_fn(b), 'weight': -1})"), "must be 0 or more"),
        (("(loss_fn)", "(lambda b, c: loss_fn(b), carry=True)"), 'under "carry"'),
        (("opt.step()", "step.log(name=['x'])"), "'name' must be one number"),
        (("steps(data", "steps(torch.utils.data.DataLoader(data)"), "Set batch_size in the"),
        (("batch_size=8", "batch_size=8.0"), "batch_size must be a whole number"),
        (("batch_size=8", "batch_size=80, drop_last=True"), "40 samples, too few"),
    ],
)
def test_misuse_is_named_within_a_step(tmp_path, change, message):
    report = failure(tmp_path, REGRESSION, LOOP.replace(*change, 1), workers=1).report
    assert message in report.reason
    assert (report.step or 0) <= 1


def test_a_job_says_how_many_workers_it_can_use(tmp_path):
    with Job(tmp_path, script(REGRESSION, LOOP), 1, [1]) as job:
        report = job.run_to(1)
    assert (report.useful_workers, report.total_steps) == (4, 120)
