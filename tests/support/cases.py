"""A training case: one script, tried on several pools and through upsets, against plain PyTorch.

`setup` builds the data and the model in float64, and may define `result()`. `train` is the loop
with Surefoot, and `plain` the same training without it.
"""

import random
import textwrap
import zlib
from dataclasses import replace

import torch

from tests.support.jobs import Job, run

OVER_GLOO = {"SUREFOOT_SHARED_MEMORY": "0"}

_HEAD = """
import copy, math, os, random
import numpy as np, torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
torch.set_default_dtype(torch.float64)
torch.manual_seed(5)

def result():
    return model.state_dict()

def in_probe():
    return torch._C._len_torch_dispatch_stack() > 0

def batches(*tensors, size, epochs=1):
    return list(zip(*(tensor.split(size) for tensor in tensors))) * epochs
"""
# Cases build their models on the host, as the reference does, and tracking moves them.
_INIT = """
import surefoot, torch
from faults import die_once, once
run = surefoot.init()
device, track = run.device, run.track

def move_and_track(**objects):
    for thing in objects.values():
        if isinstance(thing, torch.nn.Module):
            thing.to(device)
    track(**objects)

run.track = move_and_track
"""
# Armed by a file, it kills its worker after so many changes of activity within the next step.
_DYING = """
import os, pathlib, signal
from surefoot.training.progress import Progress
from surefoot.training.state.position import Position

armed, left = pathlib.Path(os.environ["MARKS"], f"die-{os.getpid()}"), None
switch, finish_step = Progress._switch, Position.finish_step

def switch_or_die(progress, activity):
    global left
    if left is None and activity == "data" and armed.exists():
        left = int(armed.read_text())
    if left is not None and (left := left - 1) < 0:
        os.kill(os.getpid(), signal.SIGKILL)
    switch(progress, activity)

def finish_or_die(*arguments):
    if armed.exists():
        os.kill(os.getpid(), signal.SIGKILL)
    finish_step(*arguments)

Progress._switch, Position.finish_step = switch_or_die, finish_or_die
"""
_TAIL = "\nif run.is_leader:\n    torch.save(result(), run.output_dir / 'model.pt')\n"

# 40 samples and a small network, for cases that are not about either.
REGRESSION = """
x = torch.randn(40, 4)
y = x.sum(1, keepdim=True).sin()
data = TensorDataset(x, y)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

def loss_fn(batch):
    return F.mse_loss(model(batch[0]), batch[1])
"""


def join(*parts):
    return "\n".join(textwrap.dedent(part) for part in parts)


def script(*parts):
    return join(_INIT, _HEAD, *parts, _TAIL)


def reference(*parts):
    names = {"device": torch.device("cpu")}
    try:
        exec(join(_HEAD, *parts), names)
        return names["result"]()
    finally:
        torch.set_default_dtype(torch.float32)


def assert_close(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance / 100)


def disturbed(folder, text, steps, **spec):
    """Succeeds through a grow, a kill, a resize, a pause and a total loss, in a seeded order.

    The kill mostly strikes inside a step: as a worker loads, computes, sums or waits.
    """
    chance = random.Random(zlib.crc32(text.encode()))
    acts = [_kill_one, _resize, _pause, _kill_all]
    chance.shuffle(acts)
    acts.insert(0, lambda job, _: job.resize(3))
    stops = sorted(chance.sample(range(1, steps), min(len(acts), steps - 1)))
    spec.setdefault("env", chance.choice([{}, OVER_GLOO]))
    spec.setdefault("checkpoint", {"every_steps": 2})
    files = {"dying.py": _DYING, **spec.pop("files", {})}
    with Job(folder, f"import dying;{text}", 1, stops, files=files, **spec) as job:
        for step, act in zip(stops, acts, strict=False):
            job.run_to(step)
            act(job, chance)
        job.succeed()
    return job


def _kill_one(job, chance):
    victim = chance.choice(job.report.workers)
    if chance.random() < 0.25:
        job.kill(victim)
        return
    (job.marks / f"die-{victim.pid}").write_text(str(chance.randrange(2, 16)))
    job.orders = replace(job.orders, released=job.report.breakpoint)
    job.until(lambda _: victim.id in [event.worker for event in job.events("worker_lost")])
    assert job.events("worker_lost"), job.story()


def _kill_all(job, _):
    job.kill(*job.report.workers)


def _resize(job, _):
    job.resize(2 if len(job.report.workers) == 3 else 3)


def _pause(job, chance):
    assert job.stop().phase == "stopped", job.story()
    job.resume(chance.choice([2, 3]))


def check(folder, setup, train, plain=None, *, steps, tolerance=1e-9, **spec):
    """Without `plain`, the run on one worker is the reference. Returns that job."""
    text = script(setup, train)
    alone = run(folder, text, 1, exact=True, **spec)
    upset = disturbed(folder, text, steps, exact=True, **spec)
    assert alone.report.step == steps
    assert "could not check" not in alone.story()
    assert upset.report.digest == alone.report.digest, upset.story()
    expected = alone.load() if plain is None else reference(setup, plain)
    env = OVER_GLOO if upset.launch.spec.env != OVER_GLOO else {}
    for job in (alone, upset, run(folder, text, 3, env=env, **spec)):
        assert_close(job.load(), expected, tolerance)
    return alone


def failure(folder, *parts, workers=2, **spec):
    with Job(folder, script(*parts), workers, **spec) as job:
        job.fail()
    return job


def upset(folder, text, join, kill, pause, **spec):
    """Succeeds through a join, the leader's death and a pause with a resume, before these steps."""
    with Job(folder, text, 1, [join, kill, pause], exact=True, **spec) as job:
        job.run_to(join)
        job.resize(2)
        job.kill(job.run_to(kill).workers[0])
        job.run_to(pause)
        assert job.stop().phase == "stopped", job.story()
        job.resume(2)
        job.succeed()
    assert [event.data["cause"] for event in job.events("worker_lost")] == ["crashed"], job.story()
    assert not job.events("warning"), job.story()
    return job


def ends_as_calm(folder, text, *stops, **spec):
    """Returns what the script's `result()` gave."""
    calm, job = run(folder, text, exact=True, **spec), upset(folder, text, *stops, **spec)
    assert_close(job.load(), calm.load(), 0)
    assert job.report.digest == calm.report.digest
    return job.load()
