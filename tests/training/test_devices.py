"""What lives where: on the fake GPU, or on whichever device the tests were given."""

import re
from pathlib import Path

import pytest

import surefoot
from tests.support.cases import OVER_GLOO, REGRESSION, check, failure, join, script
from tests.support.jobs import run

LOOP = """
run.track(model=model, opt=opt)
for step in run.steps(data, batch_size=8, micro_batch_size=2, epochs=2, shuffle=False):
    opt.zero_grad(); step.backward(loss_fn); update(step.index)
"""
PLAIN = """
for index, batch in enumerate(batches(x, y, size=8, epochs=2)):
    opt.zero_grad(); loss_fn(batch).backward(); update(index)
"""


def test_only_one_module_names_cuda_so_the_fake_takes_the_same_branches():
    naming = re.compile(r"""torch\.cuda|is_cuda|\.cuda\(|["']cuda["':]""")
    sources = Path(surefoot.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if naming.search(path.read_text())] == ["devices.py"]


@pytest.mark.parametrize(
    "mixing", ["model(x)", "x.add_(model[0].bias[:4])", "model[0].bias.data.numpy()"]
)
def test_the_fake_gpu_refuses_host_tensors(tmp_path, mixing):
    job = failure(tmp_path, REGRESSION, "model.to(device)", mixing, workers=1, device="fake")
    assert re.search("same device|can't convert fake:0", job.report.reason)


@pytest.mark.parametrize(
    "change",
    ["rate.fill_(0.1 / (1 + index))", "rate.mul_(0.8)", "group['lr'] = rate / (1 + index)"],
)
def test_a_rate_that_is_a_tensor_keeps_its_device_and_its_hold_on_the_optimiser(tmp_path, change):
    setup = f"""
    rate = torch.tensor(0.1, device=device)
    opt = torch.optim.SGD(model.parameters(), lr=rate)
    (group,) = opt.param_groups

    def update(index):
        assert group["lr"].device == rate.device
        opt.step()
        {change}
    """
    check(tmp_path, join(REGRESSION, setup), LOOP, PLAIN, steps=10)


def test_a_modules_extra_state_comes_back_on_its_device(tmp_path):
    setup = """
    class Shifted(nn.Linear):
        shift = torch.zeros(1, device=device)
        def forward(self, x): return super().forward(x) + self.shift
        def get_extra_state(self): return {"shift": self.shift}
        def set_extra_state(self, state): self.shift = state["shift"]

    model[2] = Shifted(8, 1)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)

    def update(index):
        opt.step()
        model[2].shift = model[2].shift + 0.1
    """
    check(tmp_path, join(REGRESSION, setup), LOOP, PLAIN, steps=10)


def test_a_dataset_that_draws_on_the_device_draws_the_same_on_any_pool(tmp_path):
    setup = """
    class Noisy:
        __len__ = lambda self: 40
        __getitem__ = lambda self, n: (torch.randn(4, device=device), y[n])

    data, opt = Noisy(), torch.optim.SGD(model.parameters(), lr=0.1)
    update = lambda _: opt.step()
    """
    check(tmp_path, join(REGRESSION, setup), LOOP, steps=10)


def test_a_script_may_make_the_gpu_torchs_default_device(tmp_path):
    setup = """
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    update = lambda _: opt.step()
    """
    loop = LOOP.replace("shuffle=False", "shuffle=False, loader_workers=1")
    train = join("torch.set_default_device(device)", loop, "run.state['x'] = torch.ones(2)", loop)
    check(tmp_path, join(REGRESSION, setup), train, PLAIN + PLAIN, steps=20, device="fake")


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("workers", [1, 2])
def test_a_bfloat16_model_holds_no_float32_sums_outside_backward(tmp_path, workers, exact):
    train = """
    from surefoot.training.gradients import buckets
    buckets.BUCKET_BYTES = 1 << 16
    model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(16)))
    run.track(model=model.bfloat16())
    weights, seen = sum(p.nbytes for p in model.parameters()), []
    look = lambda *_: seen.append(round(torch.fake.memory_allocated() / weights - 1, 1))
    data = torch.ones(2, 128).bfloat16()
    for step in run.steps(data, batch_size=2, micro_batch_size=1, epochs=2):
        model.zero_grad(); look()
        step.backward(lambda batch: model(batch).mean()); look()
    result = lambda: seen
    """
    job = run(tmp_path, script(train), workers, device="fake", exact=exact, env=OVER_GLOO)
    assert job.load() == [0, 1, 0, 1]
