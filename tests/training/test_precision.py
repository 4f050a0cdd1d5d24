"""Mixed precision, loss scaling and compilers."""

import pytest
import torch

from tests.support.cases import REGRESSION, check, join

LOOP = """
run.track(model=model, opt=opt)
for step in run.steps(data, batch_size=8, micro_batch_size=2, epochs=2, shuffle=False):
    opt.zero_grad(); step.backward(loss_fn); opt.step()
"""
PLAIN = """
for batch in batches(*data.tensors, size=8, epochs=2):
    opt.zero_grad(); loss_fn(batch).backward(); opt.step()
"""
SGD = "opt = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)"


def test_an_overflow_in_one_micro_batch_skips_the_update_everywhere(tmp_path):
    setup = """
    torch.set_default_dtype(torch.float32)
    model, x, y = model.float(), x.float(), y.float()
    y[19] = 1e38
    data = TensorDataset(x, y)
    scaler = torch.amp.GradScaler(device.type, init_scale=1024.0, growth_interval=100)

    def update():
        scaler.unscale_(opt)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(opt); scaler.update(); opt.zero_grad()

    result = lambda: (model.state_dict(), scaler.get_scale())
    """
    train = """
    run.track(model=model, opt=opt, scaler=scaler)
    for step in run.steps(data, batch_size=8, micro_batch_size=2, epochs=2, shuffle=False):
        step.backward(loss_fn, scaler=scaler); update()
    """
    plain = (
        "for b in batches(x, y, size=8, epochs=2): scaler.scale(loss_fn(b)).backward(); update()"
    )
    job = check(tmp_path, join(REGRESSION, setup, SGD), train, plain, steps=10, tolerance=1e-4)
    assert job.load()[1] == 256


def test_autocast(tmp_path):
    setup = """
    model, data, exactly = model.float(), TensorDataset(x.float(), y.float()), loss_fn

    def loss_fn(batch):
        with torch.autocast(device.type, torch.bfloat16):
            assert model(batch[0]).dtype == torch.bfloat16
            return exactly(batch)
    """
    plain = PLAIN.replace(
        "loss_fn(batch).backward()",
        "[(loss_fn(b) / 4).backward() for b in batches(*batch, size=2)]",
    )
    check(tmp_path, join(REGRESSION, setup, SGD), LOOP, plain, steps=10, tolerance=1e-4)


def test_bfloat16_gradients_are_summed_without_losing_the_small_ones(tmp_path):
    setup = """
    model = nn.ParameterDict({"weight": torch.zeros(1, dtype=torch.bfloat16)})
    data = TensorDataset(torch.tensor([512.0] + [1.0] * 63, dtype=torch.bfloat16))
    result = lambda: model["weight"].grad
    """
    train = """
    run.track(model=model)
    for step in run.steps(data, batch_size=64, micro_batch_size=1, epochs=6, shuffle=False):
        model.zero_grad(); step.backward(lambda b: (model["weight"] * b[0]).mean())
    """
    gradient = check(tmp_path, setup, train, steps=6).load()
    assert gradient == torch.tensor(575 / 64).bfloat16() != 8


def test_activation_checkpointing_draws_the_same_dropout_again(tmp_path):
    setup = """
    from torch.utils.checkpoint import checkpoint
    model.insert(2, nn.Dropout(0.5))
    forward = (lambda x: checkpoint(model, x, use_reentrant=False)) if SAVING else model
    loss_fn = lambda batch: F.mse_loss(forward(batch[0]), batch[1])
    """
    jobs = [
        check(tmp_path, join(REGRESSION, f"SAVING = {saving}", setup, SGD), LOOP, steps=10)
        for saving in (True, False)
    ]
    assert jobs[0].report.digest == jobs[1].report.digest


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_a_compiled_model(tmp_path, backend):
    compiled = f"plain, model = model, torch.compile(model, backend={backend!r})"
    train = join(compiled, "result = plain.state_dict", LOOP)
    check(tmp_path, join(REGRESSION, SGD), train, PLAIN, steps=10)
