"""The event that says when larger micro-batches would be faster."""

import re

import pytest

from tests.support.cases import REGRESSION, script
from tests.support.jobs import run

# The clock is the script's own, so that the costs are exactly as given.
TRAIN = """
import time
from surefoot.workers.elastic import advice
from surefoot.training import progress
from types import SimpleNamespace
progress.now = time.perf_counter()
if not run.params.get("real_clock"):
    advice.time = progress.time = SimpleNamespace(perf_counter=lambda: progress.now)

model = nn.Sequential(model, nn.BatchNorm1d(1), nn.Dropout(0.1))
model[1].weight.register_hook(lambda gradient: print("hook"))
opt = torch.optim.SGD(model.parameters(), 0.1)
run.track(model=model, opt=opt)

def costly(batch):
    progress.now += run.params["fixed"] + len(batch[0]) / 4
    return loss_fn(batch)

for step in run.steps(data, batch_size=16, micro_batch_size=4, drop_last=True, epochs=12):
    step.backward(costly)
    opt.step()
    opt.zero_grad()
"""


def job_with(folder, most, **params):
    return run(folder, script(REGRESSION, TRAIN), most, exact=True, balance=False, params=params)


def advice_of(job):
    return [event.message for event in job.events("advice")]


def test_it_names_the_size_and_the_saving_and_changes_nothing(tmp_path):
    job = job_with(tmp_path, 2, fixed=1)
    (text,) = advice_of(job)
    # Two micro-batches of 1 + 1 s would become one of 1 + 2 s. A probe is in the time too.
    assert "micro_batch_size=8," in text and 15 <= int(re.search(r"(\d+)% less", text)[1]) <= 25
    untimed = job_with(tmp_path, 2, fixed=1, real_clock=True)
    assert not advice_of(untimed) and job.report.digest == untimed.report.digest
    assert job.lines().count("hook") == untimed.lines().count("hook")


@pytest.mark.parametrize(("workers", "fixed"), [(4, 1), (2, 0.02)])
def test_there_is_none_if_all_are_needed_or_little_would_be_saved(tmp_path, workers, fixed):
    assert not advice_of(job_with(tmp_path, workers, fixed=fixed))
