"""What the forward pass changes ends as in a plain loop, on any pool, or is refused by name."""

import pytest

from tests.support.cases import (
    REGRESSION,
    assert_close,
    check,
    failure,
    join,
    reference,
    script,
    upset,
)
from tests.support.jobs import run
from tests.support.local import locally, refusal

SGD = "opt = torch.optim.SGD(model.parameters(), lr=0.1)"
LOOP = """
run.track(model=model, opt=opt)
for step in run.steps(data, batch_size=8, micro_batch_size=3, epochs=2, shuffle=False):
    opt.zero_grad(); step.backward(loss_fn); opt.step()
"""
PLAIN = """
for batch in batches(*data.tensors, size=8, epochs=2):
    opt.zero_grad(); loss_fn(batch).backward(); opt.step()
"""
STATISTICS = """
class Statistics(nn.Module):
    def __init__(self):
        super().__init__()
        whole = torch.zeros(4, dtype=torch.int64)
        given = dict(seen=whole, load=torch.zeros(4), average=torch.zeros(4), steps=whole[0])
        given |= dict(least=torch.full((4,), math.inf), widest=whole[0], opening=torch.zeros(4))
        for name, value in given.items():
            self.register_buffer(name, value.clone())

    def forward(self, x):
        picks = F.one_hot(x.argmax(1), 4).sum(0)
        self.seen += picks
        self.load = self.load + picks / 4
        self.least = torch.minimum(self.least, x.amin(0))
        if self.training:
            self.widest.copy_((x > 0).sum(1).max())
            self.average.lerp_(x.mean(0), 0.1)
            self.opening.copy_(x[0])
            self.steps += 1
        return x

model.insert(0, Statistics())
"""
RULES = """
run.merge(model, seen="sum", load="sum", average="mean", least="min", widest="max", opening="first")
"""


def test_each_rule_gives_the_plain_loops_buffer_through_upsets(tmp_path):
    evaluate = "run.evaluate(data, lambda b: {'loss': loss_fn(b)}, micro_batch_size=7)\n"
    plain = "model.eval()(x)\n" + "model.train()" + PLAIN
    job = check(
        tmp_path,
        join(REGRESSION, STATISTICS, SGD),
        join(RULES, "run.track(model=model)", evaluate, LOOP),
        plain,
        steps=10,
    )
    assert job.load()["0.seen"].sum() == 120 and job.load()["0.steps"] == 10


def test_counts_are_summed_under_a_periodic_sync_too(tmp_path):
    text = script(REGRESSION, STATISTICS, SGD, RULES, LOOP)
    found = run(tmp_path, text, 3, sync={"method": "local_sgd", "every": 3}).load()
    expected = reference(REGRESSION, STATISTICS, SGD, PLAIN)
    for name in ("0.seen", "0.load", "0.least"):
        assert_close(found[name], expected[name])


@pytest.mark.parametrize(
    "change",
    [
        "model.kept += b[0].sum()",
        "model.kept += len(b[0])",
        "model.kept.copy_(b[0][0, 0])",
        "model.kept += len(b[0]) * (step.index == 6)",
        "model.kept += (b[0][0, 0] == x[27, 0])",
        "frozen.kept += len(b[0])",
    ],
)
def test_any_other_changed_buffer_is_refused_by_name(change):
    setup = f"""
    frozen, plain = nn.Identity(), loss_fn
    for module in (model, frozen):
        module.register_buffer("kept", torch.zeros(()))
    def loss_fn(b):
        {change}
        return plain(b)
    """
    for size in ("3", "4"):
        loop = LOOP.replace("size=3", f"size={size}")
        message = refusal(REGRESSION, setup.replace("27", "24"), SGD, loop)
        assert f"{change[: change.index('.')]}.kept, and" in message and "run.merge(" in message


def test_with_one_micro_batch_no_rule_is_needed():
    loop = LOOP.replace("micro_batch_size=3", "micro_batch_size=8")
    parts = REGRESSION, STATISTICS, SGD
    assert_close(locally(*parts, loop), reference(*parts, PLAIN))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("run.merge(model, seen='total')", "the rules are ['mean', 'sum', 'min', 'max', 'first']"),
        ("run.merge(model, sen='sum')", "has no buffer of that name"),
        ("run.merge(opt, seen='sum')", "takes a module"),
        (
            "for step in run.steps(data, batch_size=8, micro_batch_size=8): run.merge(model)",
            "not inside",
        ),
    ],
)
def test_a_wrong_declaration_is_named(call, message):
    assert message in refusal(REGRESSION, STATISTICS, SGD, call)


TORCHS_OWN = {
    "spectral norm": "nn.utils.parametrizations.spectral_norm(model[0])",
    "the older spectral norm": "nn.utils.spectral_norm(model[0])",
    "InstanceNorm": """
        norm = nn.InstanceNorm1d(2, track_running_stats=True)
        model.insert(0, nn.Sequential(nn.Unflatten(1, (2, 2)), norm, nn.Flatten()))
    """,
    "observers": """
        from torch.ao import quantization as q
        for kind in (q.MinMaxObserver, q.MovingAverageMinMaxObserver, q.PerChannelMinMaxObserver):
            model.insert(0, kind(**{"ch_axis": 1} if "Channel" in kind.__name__ else {}))
    """,
    "a quantizer": """
        from torch.ao.quantization import FakeQuantize
        model.insert(0, FakeQuantize())
        model[0].disable_fake_quant()
    """,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("setup", TORCHS_OWN.values(), ids=TORCHS_OWN)
def test_torchs_own_modules_need_no_declaration(setup):
    parts = REGRESSION, setup, SGD
    assert_close(locally(*parts, LOOP), reference(*parts, PLAIN), 1e-6)


def test_quantisation_aware_training_is_not_refused():
    setup = """
    from torch.ao import quantization as q
    data, model = TensorDataset(x.float(), y.float()), nn.Sequential(q.QuantStub(), *model).float()
    model.qconfig = q.get_default_qat_qconfig()
    q.prepare_qat(model, inplace=True)
    """
    found = locally("torch.set_default_dtype(torch.float)", REGRESSION, setup, SGD, LOOP)
    expected = reference("torch.set_default_dtype(torch.float)", REGRESSION, setup, SGD, PLAIN)
    name = "0.activation_post_process.activation_post_process.min_val"
    assert_close(found[name], expected[name], 1e-6)


def test_sync_batch_norm_is_refused_where_a_step_has_several_micro_batches():
    parts = REGRESSION, "model.insert(1, nn.SyncBatchNorm(8))", SGD
    assert "model.1 is a SyncBatchNorm" in refusal(*parts, LOOP)
    whole = LOOP.replace("micro_batch_size=3", "micro_batch_size=8")
    assert_close(locally(*parts, whole), reference(*parts, PLAIN))


WRITTEN = """
data = TensorDataset(torch.randint(12, (40,)), y)
model = nn.Sequential(nn.Embedding(12, 4, max_norm=1.0), *model)
model.register_buffer("mask", torch.rand(8, 4) > 0.3)
model.average = nn.Parameter(torch.zeros(1, 8), requires_grad=False)
plain = loss_fn

def loss_fn(batch):
    model[1].weight.data *= model.mask
    model[3].weight.data = model[3].weight.data.clamp(-0.3, 0.3)
    with torch.no_grad():
        model.average.lerp_(model[3].weight, 0.1)
    return plain(batch)
"""


def test_parameters_that_the_forward_pass_writes_end_as_in_a_plain_loop(tmp_path):
    check(tmp_path, join(REGRESSION, WRITTEN, SGD), LOOP, PLAIN, steps=10)


def test_with_one_micro_batch_an_idle_worker_gets_what_was_written(tmp_path):
    whole = LOOP.replace("micro_batch_size=3", "micro_batch_size=8")
    job = upset(tmp_path, script(REGRESSION, WRITTEN, SGD, whole), 2, 5, 7)
    assert_close(job.load(), reference(REGRESSION, WRITTEN, SGD, PLAIN))


@pytest.mark.parametrize(
    "change",
    [
        "model[0].bias.data.copy_(b[0].mean())",
        "model[0].bias.data += len(b[0])",
        "step.index == 2 and model[0].bias.detach().mul_(0.5)",
    ],
)
def test_a_parameter_that_it_writes_in_another_way_is_refused_on_one_worker_too(change):
    setup = f"plain = loss_fn\ndef loss_fn(b):\n    {change}\n    return plain(b)"
    message = refusal(REGRESSION, setup, SGD, LOOP)
    assert "forward pass" in message and "parameter model.0.bias" in message
    assert "in the step's body" in message


def test_a_module_that_is_not_tracked_keeps_its_statistics_alike_on_any_pool(tmp_path):
    setup = """
    base = nn.BatchNorm1d(4, affine=False).to(device)
    loss_fn = lambda b: F.mse_loss(model(base(b[0])), b[1])
    result = lambda: (base.state_dict(), model.state_dict())
    """
    loop = LOOP.replace("micro_batch_size=3", "micro_batch_size=4")
    found, _ = check(tmp_path, join(REGRESSION, setup, SGD), loop, steps=10).load()
    expected, _ = reference(REGRESSION, setup, SGD, PLAIN)
    assert_close(found["running_mean"], expected["running_mean"])


ONLY_THE_LEADER = """
model.insert(0, nn.BatchNorm1d(4))
fixed, seen = (x[:16] * 5).to(device), []
result = lambda: (model.state_dict(), seen)
score = lambda: loss_fn((x.to(device), y.to(device))).item()
"""


def test_buffers_and_modes_that_only_one_worker_changes_reach_all(tmp_path):
    train = """
    run.track(model=model, opt=opt)
    for epoch in range(2):
        for step in run.steps(data, batch_size=8, micro_batch_size=8, epochs=1, shuffle=False):
            opt.zero_grad(); step.backward(loss_fn); opt.step()
            if step.index % 2 and run.is_leader:
                model(fixed)
            if step.index == 7 and run.is_leader:
                model.eval()
        run.once(lambda: model(fixed + 1).sum().item())
        if run.is_leader:
            torch.optim.swa_utils.update_bn([fixed + epoch], model)
        mode = model.training
        model.eval(); seen.append(score()); model.train(mode)
        seen.append(run.evaluate(data, lambda b: {"it": loss_fn(b)}, micro_batch_size=4)["it"])
    """
    plain = """
    for epoch in range(2):
        for index, batch in enumerate(batches(x, y, size=8), 5 * epoch):
            opt.zero_grad(); loss_fn(batch).backward(); opt.step()
            if index % 2:
                model(fixed)
            if index == 7:
                model.eval()
        model(fixed + 1)
        torch.optim.swa_utils.update_bn([fixed + epoch], model)
        mode = model.training
        model.eval(); seen += [score()] * 2; model.train(mode)
    """
    check(tmp_path, join(REGRESSION, ONLY_THE_LEADER, SGD), train, plain, steps=10)


def test_weights_that_only_the_leader_loads_stop_the_next_evaluation(tmp_path):
    after = """
    if run.is_leader:
        model[0].bias.data += 1
    run.evaluate(data, lambda b: {"loss": loss_fn(b)}, micro_batch_size=4)
    """
    reason = failure(tmp_path, REGRESSION, SGD, LOOP, after).report.reason
    assert "model.0.bias differs between workers" in reason and "run.is_leader" in reason


WRAPPERS = {
    "an optimiser": """
        class Outer(torch.optim.Optimizer):
            def __init__(self, params):
                super().__init__(params, {"lr": 0.01})
                self.inner = torch.optim.Adam(self.param_groups, lr=0.01)
                self.param_groups = self.inner.param_groups
                self.count = 0
                self.slow = [it.detach().clone() for it in self.param_groups[0]["params"]]

            def load_state_dict(self, state):
                super().load_state_dict(state)
                self.inner.param_groups = self.param_groups

            @torch.no_grad()
            def step(self):
                self.inner.step()
                self.count += 1
                self.param_groups[0]["lr"] *= 0.9
                for slow, fast in zip(self.slow, self.param_groups[0]["params"]):
                    if self.count % 3 == 0:
                        fast.copy_(slow.lerp_(fast, 0.5))

        opt = Outer(model.to(device).parameters())
    """,
    "a plain object": """
        class Several:
            def __init__(self):
                self.parts = [torch.optim.Adam(model[n].parameters(), lr=0.01) for n in (0, 2)]
            state_dict, load_state_dict = lambda _: {}, lambda *_: None
            def zero_grad(self): model.zero_grad()
            def step(self): [it.step() for it in self.parts]

        opt = Several()
    """,
}


@pytest.mark.parametrize("setup", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapper_keeps_what_its_state_dict_leaves_out(tmp_path, setup):
    job = upset(tmp_path, script(REGRESSION, setup, LOOP), 2, 4, 7)
    assert_close(job.load(), reference(REGRESSION, setup, PLAIN))
