"""How often a step waits for the GPU, and what it copies to the host, counted on the fake one."""

import pytest

from tests.support.cases import assert_close, join, reference, script
from tests.support.jobs import run

MODEL = """
data = TensorDataset(torch.randn(64, 256), torch.randn(64, 1))
model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1)).to(device)
loss_fn = lambda batch: F.mse_loss(model(batch[0]), batch[1])
options, fused = {}, False
"""
# Each worker prints what it has counted from the start of one step to the start of the next.
COUNTING = """
from tests.support.fake_gpu.kernels import bytes_to_host, waits
opt = torch.optim.AdamW(model.to(device).parameters(), fused=fused)
run.track(model=model, opt=opt)
size = run.params["micro_batch_size"]
for step in run.steps(data, batch_size=64, micro_batch_size=size, max_steps=4):
    print(step.index, waits.total(), bytes_to_host.total(), dict(waits))
    waits.clear(), bytes_to_host.clear()
    opt.zero_grad()
    loss = step.backward(loss_fn, **options)
    opt.step()
    step.log(loss=loss, twice=2 * loss)
    if run.params["evaluate"]:
        run.evaluate(data, lambda b: {"loss": loss_fn(b)}, micro_batch_size=size)
"""
EVERYTHING = """
for place in (1, 2, 3):
    model.insert(place, nn.BatchNorm1d(256))
model.register_buffer("mask", torch.ones(300, 300))
options = {"carry": True}

def loss_fn(batch, carry):
    outputs = model(batch[0])
    loss, weight = F.mse_loss(outputs, batch[1]), (batch[1] > -9).sum()
    return {"loss": loss, "weight": weight, "mean": outputs.mean(), "carry": outputs}
"""
CROSS_ENTROPY = """
data = TensorDataset(torch.randn(64, 256), torch.randint(-1, 4, (64,)))
model[2] = nn.Linear(256, 4)
loss_fn = lambda batch: F.cross_entropy(model(batch[0]), batch[1], ignore_index=-1)
"""
# The most waits in a step: for the losses, for `step.log`, and for the rest of what a case has.
CASES = {
    "plain": ("", {}, 2),
    "cross-entropy": (CROSS_ENTROPY, {}, 2),
    "data on the GPU": ("data = TensorDataset(*(t.to(device) for t in data.tensors))", {}, 2),
    "weights, buffers and carried state": (EVERYTHING, {}, 7),
    "the same in exact mode": (EVERYTHING, {"exact": True}, 7),
    "the noise scale": ("fused = True", {"scaling": {"rule": "adascale", "factor": 1}}, 4),
    "an evaluation": ("model.insert(1, nn.BatchNorm1d(256))", {"evaluate": True}, 7),
}


@pytest.mark.parametrize(("setup", "spec", "most"), CASES.values(), ids=CASES)
def test_a_step_waits_as_often_for_many_micro_batches_as_for_few(tmp_path, setup, spec, most):
    text, spec, counted = script(MODEL, setup, COUNTING), dict(spec), []
    evaluate = spec.pop("evaluate", False)
    for size in (8, 2):
        params = {"micro_batch_size": size, "evaluate": evaluate}
        job = run(tmp_path, text, 2, device="fake", params=params, **spec)
        lines = [line.split(" ", 3) for line in job.lines()]
        # The first two lines count the set-up, and step 0 with its probe and its spot check.
        counted.append(sorted((step, int(waits)) for step, waits, *_ in lines if step > "1"))
        for step, waits, copied, where in lines:
            assert step < "2" or int(waits) <= most, where
            assert int(copied) < 4096, where  # the first layer alone has 512 KiB
    assert counted[0] == counted[1] and len(counted[0]) == 4


def test_batch_norms_statistics_do_not_travel_through_the_host(tmp_path):
    watching = """
    from surefoot.training.comm.transport import Transport
    gather, sizes = Transport.all_gather, {True: [0], False: [0]}
    Transport.all_gather = lambda *it: sizes[it[2].is_cpu].append(it[2].nbytes) or gather(*it)
    result = lambda: (max(sizes[True]), max(sizes[False]))
    """
    params = {"micro_batch_size": 8, "evaluate": False}
    text = script(MODEL, EVERYTHING, watching, COUNTING)
    on_host, on_gpu = run(tmp_path, text, 2, device="fake", params=params).load()
    assert on_host < 2048 and on_gpu > 3 * 2 * 256 * 8


# A micro-batch of each kind breaks what the host assumes, at each place in a worker's share.
SURPRISES = """
x, ids = torch.randn(24, 4), torch.arange(24)
model = nn.ModuleDict({"net": nn.Linear(4, 1), "rare": nn.Linear(4, 1)})
model.register_buffer("seen", torch.zeros(4))
model.register_buffer("count", torch.zeros((), dtype=torch.int64))
opt = torch.optim.SGD(model.parameters(), lr=0.1)

def loss_fn(batch):
    inputs, here = batch[0], (batch[1] == PLACE).any()
    outputs, weight = model["net"](inputs), (batch[1] + 1).sum()
    if KIND == "buffers":
        model.seen += inputs.mean(0) * here
        model.count += here
    elif here:
        outputs, weight = model["rare"](inputs) * math.nan, weight * 0
    return {"loss": outputs.square().mean(), "weight": weight}

result = lambda: (model.state_dict(), model["rare"].weight.grad is None)
"""
TRAIN = """
run.track(model=model, opt=opt)
run.merge(model, seen="mean", count="sum")
cut = dict(batch_size=12, micro_batch_size=2, shuffle=False)
for step in run.steps(TensorDataset(x, ids), epochs=2, **cut):
    opt.zero_grad()
    step.backward(lambda b: (in_probe() or print(step.index), loss_fn(b))[1], per_micro_batch=True)
    opt.step()
"""
PLAIN = """
for inputs, numbers in batches(x, ids, size=12, epochs=2):
    opt.zero_grad()
    before, terms = model.seen.clone(), []
    for batch in batches(inputs, numbers, size=2):
        found = loss_fn(batch)
        terms += [(found["weight"], found["loss"], model.seen)] * bool(found["weight"])
        model.seen = before.clone()
    total = sum(weight for weight, _, _ in terms)
    (sum(weight * loss for weight, loss, _ in terms) / total).backward()
    model.seen = sum(weight * seen for weight, _, seen in terms) / total
    opt.step()
"""


@pytest.mark.parametrize("place", [0, 2, 4])
@pytest.mark.parametrize("kind", ["buffers", "a weight of 0"])
def test_a_wrong_assumption_changes_no_bit_and_costs_one_repeat(tmp_path, kind, place):
    setup = join(f"KIND, PLACE = {kind!r}, {place}", SURPRISES)
    jobs = [run(tmp_path, script(setup, TRAIN), n, device="fake", exact=True) for n in (1, 2, 6)]
    # With one micro-batch each, workers assume nothing.
    assert len({job.report.digest for job in jobs}) == 1
    assert_close(jobs[0].load(), reference(setup, PLAIN))
    assert [jobs[0].lines().count(str(step)) for step in range(4)] == [11, 6, 6, 6]
    assert_close(run(tmp_path, script(setup, TRAIN), 2, device="fake").load(), jobs[0].load())
