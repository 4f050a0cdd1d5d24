"""`scaling` and the noise scale, against their formulas."""

import math

import pytest
import torch

from surefoot.training.state.noise_scale import NoiseScale
from tests.support.cases import (
    REGRESSION,
    assert_close,
    check,
    disturbed,
    failure,
    join,
    reference,
    script,
)
from tests.support.jobs import run

SETUP = join(
    REGRESSION,
    """
    opt = torch.optim.SGD(model.parameters(), lr=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 0.05, 40, cycle_momentum=False)
    seen = []
    result = lambda: (model.state_dict(), seen, schedule.last_epoch)
    """,
)
LOOP = """
run.track(model=model, opt=opt, schedule=schedule)
run.state["seen"] = seen
steps = run.steps(data, batch_size=2, micro_batch_size=1, max_steps=40, shuffle=False)
assert len(steps) == 40
for step in steps:
    opt.zero_grad(); step.backward(loss_fn); opt.step()
    seen.append([step.progress, opt.param_groups[0]["lr"]])
    schedule.step()
"""
# `gain(batch, index)` gives the rate's multiplier and the progress that the step makes.
PLAIN = """
progress = 0
for index, batch in enumerate(batches(x, y, size=8, epochs=99)):
    times, advance = gain(batch, index)
    opt.zero_grad(); loss_fn(batch).backward()
    rate = opt.param_groups[0]["lr"]
    opt.param_groups[0]["lr"] = rate * times; opt.step(); opt.param_groups[0]["lr"] = rate
    seen.append([progress / 40, rate])
    before, progress = progress, min(40, progress + advance)
    for _ in range(int(progress) - int(before)):
        schedule.step()
    if progress == 40:
        break
"""
ADASCALE = """
smooth = [0.0, 0.0]

def gain(batch, index):
    parts = [torch.autograd.grad(loss_fn(b), model.parameters()) for b in batches(*batch, size=1)]
    g = torch.stack([torch.cat([t.flatten() for t in part]) for part in parts])
    L, T, n, S = g.square().sum(1).mean().item(), g.mean(0).square().sum().item(), 8, 4
    for i, value in enumerate([(n * T - L) / (n - 1), (L - T) * S / (n - 1)]):
        smooth[i] = 0.999**S * smooth[i] + (1 - 0.999**S) * value
    sqr, var = (max(0.0, value / (1 - 0.999 ** (S * (index + 1)))) for value in smooth)
    r = (var + sqr) / (var / S + sqr)
    return r, r
"""


@pytest.mark.parametrize(
    ("rule", "times"), [("none", "1"), ("sqrt", "2"), ("linear", "1 + 3 * min(1, index / 4)")]
)
def test_a_fixed_rule(tmp_path, rule, times):
    plain = join(f"gain = lambda batch, index: ({times}, 4)", PLAIN)
    scaling = {"rule": rule, "factor": 4, "warmup": 4}
    job = check(tmp_path, SETUP, LOOP, plain, steps=10, scaling=scaling)
    assert (job.report.total_steps, job.report.useful_workers) == (10, 8)


def test_adascale(tmp_path):
    plain = join(ADASCALE, PLAIN)
    steps = len(reference(SETUP, plain)[1])
    assert 10 < steps < 40
    check(tmp_path, SETUP, LOOP, plain, steps=steps, scaling={"rule": "adascale", "factor": 4})


def test_adascale_gives_adam_the_root_of_its_gain(tmp_path):
    train = """
    model = nn.ParameterDict({"weight": torch.zeros(1)})
    opt = torch.optim.Adam(model.parameters(), lr=0.01)
    rates = []
    opt.register_step_post_hook(lambda *_: rates.append(opt.param_groups[0]["lr"]))
    result = lambda: rates
    run.track(model=model, opt=opt)
    noise = TensorDataset(torch.tensor([1.0, -1.0] * 9))  # no signal, so the gain is the factor
    for step in run.steps(noise, batch_size=2, micro_batch_size=1, epochs=3, shuffle=False):
        opt.zero_grad(); step.backward(lambda b: model["weight"] * (b[0] + 1e-6)); opt.step()
    """
    job = run(tmp_path, script(train), 2, scaling={"rule": "adascale", "factor": 9})
    assert job.load() == pytest.approx([0.01, 0.03, 0.03])


@pytest.mark.parametrize("data", ["list(range(23))", "Counting()"])
def test_an_epoch_stays_one_pass_and_its_scheduler_steps_once(tmp_path, data):
    train = f"""
    class Counting(torch.utils.data.IterableDataset):
        __iter__ = lambda self: iter(range(23))

    model = nn.ParameterDict({{"tally": torch.zeros(23)}})
    opt = torch.optim.SGD(model.parameters())
    by_epoch = torch.optim.lr_scheduler.StepLR(opt, 1)
    used = run.state["used"] = []
    result = lambda: (sum(used).tolist(), by_epoch.last_epoch)
    run.track(model=model, opt=opt, by_epoch=by_epoch)
    for step in run.steps({data}, batch_size=3, micro_batch_size=2, epochs=3, loader_workers=1):
        opt.zero_grad(); step.backward(lambda ids: model["tally"][ids].mean()); opt.step()
        used.append((model["tally"].grad > 0).long())
        if step.ends_epoch:
            by_epoch.step()
    """
    job = check(tmp_path, "", train, steps=9, scaling={"rule": "adascale", "factor": 3})
    assert job.load() == ([3] * 23, 3)


# Each sample's gradient is 1 plus noise of variance 30, in each of 200,000 weights.
KNOWN_NOISE = """
model = nn.ParameterDict({"weight": torch.zeros(4, 50_000)}).float()
run.track(model=model)

def loss_fn(batch):
    noise = torch.randn(50_000, dtype=torch.float32, device=device) * math.sqrt(30 / len(batch))
    return (model["weight"] * (1 + noise)).sum()
"""


def test_the_noise_scale_is_measured_from_unequal_micro_batches(tmp_path):
    train = """
    for step in run.steps(range(10), batch_size=10, micro_batch_size=4, max_steps=60):
        model.zero_grad(); step.backward(loss_fn, per_micro_batch=True)
    result = lambda: run._session.state.position.noise.scale
    """
    assert run(tmp_path, script(KNOWN_NOISE, train), 2).load() == pytest.approx(30, rel=0.05)


@pytest.mark.parametrize(("cap", "final"), [(64, 4), (3, 3)])
def test_an_automatic_factor_follows_the_noise_and_not_the_pool(tmp_path, cap, final):
    train = """
    factors = run.state["factors"] = []
    result = lambda: factors
    for step in run.steps(range(6000), batch_size=6, micro_batch_size=3, max_steps=200):
        model.zero_grad(); step.backward(loss_fn, per_micro_batch=True)
        factors.append(round(step.progress * 200))
    """
    text = script(KNOWN_NOISE.replace("50_000", "500"), train)
    spec = {"exact": True, "scaling": {"rule": "sqrt", "factor": "auto", "max_factor": cap}}
    done = run(tmp_path, text, **spec).load()
    sizes = torch.tensor(done).diff().tolist()
    assert sizes[:40] == [1] * 20 + [2] * 20 and set(sizes[41:]) == {final}
    assert_close(disturbed(tmp_path, text, len(done), **spec).load(), done)


def test_scaling_is_refused_with_contiguous(tmp_path):
    loop = LOOP.replace("shuffle=False", "contiguous=True")
    job = failure(tmp_path, SETUP, loop, workers=1, scaling={"factor": 2})
    assert "scaling cannot be used with contiguous=True" in job.report.reason


def test_the_gain_stays_between_one_and_the_factor():
    assert NoiseScale().gain(16, 8) == NoiseScale(square=1, variance=-1).gain(16, 8) == 1
    assert NoiseScale(square=-1, variance=1).gain(16, 8) == 8
    assert NoiseScale(square=1, variance=16).gain(16, 8) == pytest.approx(2 / (1 / 8 + 1))
    assert NoiseScale(1, 2, 3).after(math.inf, math.nan, 4, 16, 1) == NoiseScale(1, 2, 3)
