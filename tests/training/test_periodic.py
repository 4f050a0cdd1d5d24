"""Local SGD, DiLoCo and EASGD against their formulas, and `compress`."""

from pathlib import Path

import pytest
import torch

from tests.support.cases import (
    OVER_GLOO,
    REGRESSION,
    assert_close,
    disturbed,
    join,
    reference,
    script,
)
from tests.support.jobs import Job, run
from tests.support.needs import need

METHODS = ["local_sgd", "diloco", "easgd"]
SETUP = join(REGRESSION, "data = TensorDataset(x[:36], y[:36])\nscores = []")
LOOP = """
opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
run.track(model=model, opt=opt)
run.state["scores"] = scores
for step in run.steps(data, batch_size=12, micro_batch_size=2, shuffle=False):
    opt.zero_grad()
    step.log(loss=step.backward(loss_fn))
    opt.step()
    if step.index in EVALUATE:
        scores.append(run.evaluate(data, lambda b: {"s": loss_fn(b)}, micro_batch_size=5)["s"])
    if step.index == 10:
        break
weights = copy.deepcopy(model.state_dict())
result = lambda: (weights, scores)
"""
# `CHANGES` maps a step to what happens before it. The first replica leads.
PLAIN = """
flat = lambda net: nn.utils.parameters_to_vector(net.parameters()).detach()
load = lambda net, vector: nn.utils.vector_to_parameters(vector.detach().clone(), net.parameters())
centre = flat(model).requires_grad_()
outer = torch.optim.SGD([centre], lr=0.7, momentum=0.9, nesterov=True)

def replica(peer=None):
    load(net := copy.deepcopy(model), centre)
    opt = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5)
    if peer:
        opt.load_state_dict(copy.deepcopy(peer[1].state_dict()))
    return net, opt

def meet():
    global moved
    xs = torch.stack([flat(net) for net, _ in pool])
    if moved and METHOD == "easgd":
        d = 0.9 / len(pool) * (xs - centre.detach())
        xs, centre.data = xs - d, centre.data + d.sum(0)
    elif moved and METHOD == "diloco":
        centre.grad = centre.detach() - xs.mean(0)
        outer.step()
    elif moved:
        centre.data = xs.mean(0)
    for (net, _), vector in zip(pool, xs):
        load(net, vector if METHOD == "easgd" else centre)
    load(model, centre)
    moved = False

pool, moved, losses = [replica() for _ in range(WORKERS)], False, []
for index, batch in enumerate(batches(*data.tensors, size=12, epochs=4)[:11]):
    if index % 4 == 0 or CHANGES.get(index) == "grow":
        meet()
    if CHANGES.get(index) == "grow":
        pool.append(replica(pool[0]))
    shares = batches(*batch, size=12 // len(pool))
    if CHANGES.get(index) == "lose":  # which the others find out as they next synchronise
        pool.pop()
    for (net, opt), (inputs, targets) in zip(pool, shares):
        opt.zero_grad(); (loss := F.mse_loss(net(inputs), targets)).backward(); opt.step()
        losses += [loss.item()] * (net is pool[0][0])
    moved = True
    if index in EVALUATE:
        meet(); scores.append(loss_fn(data.tensors).item())
meet()
result = lambda: ((model.state_dict(), scores), losses)
"""


def _expected(method, workers, evaluate=(), changes=None):
    given = (
        f"METHOD, WORKERS, EVALUATE, CHANGES = {method!r}, {workers}, {evaluate}, {changes or {}}"
    )
    return reference(SETUP, given, PLAIN)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("method", METHODS)
def test_each_method_follows_its_formula(tmp_path, method, workers):
    text = script(SETUP, "EVALUATE = (1, 3)", LOOP)
    job = run(tmp_path, text, workers, sync={"method": method, "every": 4})
    result, losses = _expected(method, workers, (1, 3))
    assert_close(job.load(), result)
    assert_close(list(job.metric("loss").values()), losses)


@pytest.mark.parametrize("method", METHODS)
def test_a_joiner_takes_the_centre_and_a_lost_replica_takes_its_steps_with_it(tmp_path, method):
    dying = LOOP.replace(
        "opt.zero_grad()", "opt.zero_grad(); joiner and step.index == 7 and die_once()"
    )
    waiting = "joiner = not (once('a') or once('b'))\nif joiner and not once('c'): os.pause()"
    text = script(SETUP, "import signal; os.pause = signal.pause; EVALUATE = ()", waiting, dying)
    with Job(tmp_path, text, 2, [2], sync={"method": method, "every": 4}) as job:
        job.run_to(2)
        job.resize(3)
        job.succeed()
    assert_close(job.load(), _expected(method, 2, changes={2: "grow", 7: "lose"})[0])


def test_between_synchronisations_no_worker_waits_for_another(tmp_path):
    held = """
    import pathlib, time
    def hold(step):
        ahead = pathlib.Path(os.environ["MARKS"], "ahead")
        if step.index == 3:
            ahead.touch()
        if step.index == 1 and once("behind"):
            while not ahead.exists():
                time.sleep(0.01)
    """
    text = script(
        SETUP, "EVALUATE = ()", held, LOOP.replace("opt.step()", "opt.step(); hold(step)")
    )
    job = run(tmp_path, text, 2, sync={"method": "diloco", "every": 4})
    assert not job.events("worker_lost")
    assert_close(job.load(), _expected("diloco", 2)[0])


def test_a_checkpoint_holds_the_centre_and_the_outer_momentum(tmp_path):
    text = script(SETUP, "EVALUATE = ()", LOOP)
    with Job(tmp_path, text, 1, [4], sync={"method": "diloco", "every": 4}) as job:
        job.run_to(4)
        job.stop()
        job.resume(1)
        job.succeed()
    assert_close(job.load(), _expected("diloco", 1)[0])


@pytest.mark.parametrize("method", METHODS)
def test_averaging_equal_replicas_changes_no_bit(tmp_path, method):
    still = script(SETUP, "EVALUATE = (2,)", LOOP.replace("lr=0.1", "lr=0.0"))
    job = run(tmp_path, still, 3, sync={"method": method, "every": 1}, compress="bf16")
    assert_close(job.load()[0], reference(SETUP), 0)


def test_replicas_with_equal_data_train_as_one_does(tmp_path):
    same = "data = TensorDataset(x[:4].repeat(3, 1), y[:4].repeat(3, 1))\nEVALUATE = ()"
    text = script(SETUP, same, LOOP)
    averaged = run(tmp_path, text, 3, sync={"method": "local_sgd", "every": 2})
    assert_close(averaged.load(), run(tmp_path, text).load())


def test_a_worker_that_breaks_alone_fails_the_job(tmp_path):
    text = script(SETUP, "EVALUATE = ()", LOOP.replace("== 10", "== 5 and once('a')"))
    with Job(tmp_path, text, 2, sync="local_sgd") as job:
        assert "Workers disagree about the next call" in job.fail().reason


FASHION = Path("/usr/share/datasets/fashion-mnist")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_each_method_learns_real_images_through_upsets(tmp_path, method):
    need(FASHION.is_dir(), "Debian's dataset-fashion-mnist")
    train = f"""
    import gzip
    torch.set_default_dtype(torch.float32)

    def read(name, skip, size):
        with gzip.open("{FASHION}/t10k-" + name + "-ubyte.gz") as file:
            return torch.frombuffer(bytearray(file.read(skip + size)[skip:]), dtype=torch.uint8)

    images = read("images-idx3", 16, 4000 * 784).view(-1, 784) / 255 - 0.29
    labels = read("labels-idx1", 8, 4000).long()
    model = nn.Sequential(nn.Linear(784, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))
    opt = torch.optim.AdamW(model.parameters(), lr=2e-3)
    run.track(model=model, opt=opt)
    data = TensorDataset(images[:3000], labels[:3000])
    for step in run.steps(data, batch_size=96, micro_batch_size=32, max_steps=150):
        opt.zero_grad(); step.backward(lambda b: F.cross_entropy(model(b[0]), b[1])); opt.step()
    result = lambda: (model.cpu().eval()(images[3000:]).argmax(1) == labels[3000:]).float().mean()
    """
    spec = {"sync": {"method": method, "every": 10}, "checkpoint": {"every_steps": 30}}
    assert disturbed(tmp_path, script(train), 150, **spec).load() > 0.75


def test_compressed_gradients_are_rounded_to_bfloat16_alike_everywhere(tmp_path):
    train = """
    run.track(model=model)
    for step in run.steps(data, batch_size=40, micro_batch_size=10, epochs=1):
        step.backward(loss_fn)
        step.log(sum=model[0].weight.grad.sum())
    result = lambda: model[0].weight.grad
    """
    gradient = run(tmp_path, script(REGRESSION, train), 2, compress="bf16", env=OVER_GLOO).load()
    whole = reference(
        REGRESSION, "loss_fn((x, y)).backward(); result = lambda: model[0].weight.grad"
    )
    assert torch.equal(gradient, gradient.bfloat16().double())
    torch.testing.assert_close(gradient, whole, rtol=0, atol=float(whole.abs().max()) / 64)
