"""A loss gives the whole batch's gradient however the batch is cut, or is refused."""

import pytest

from surefoot.training.losses.plan import Plan
from tests.support.cases import assert_close, check, failure, join, reference, script
from tests.support.jobs import run
from tests.support.local import locally, refusal

# 24 samples of 5 tokens. `y` ignores some, and all of samples 2 and 3.
SETUP = """
x, label, target = torch.randn(24, 5, 4), torch.randint(3, (24,)), torch.randn(24)
y = torch.randint(3, (24, 5)).masked_fill(torch.rand(24, 5) < torch.rand(24, 1), -100)
y[:, 0], y[2:4], label[4:6] = 1, -100, 0
data = TensorDataset(x, y, label, target)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
heat = nn.Parameter(torch.tensor(0.3))
opt = torch.optim.SGD([*model.parameters(), heat], lr=0.3)
classes, losses = torch.tensor([1.0, 9.0, 0.5], device=device), []
tokens = lambda b, **more: F.cross_entropy(model(b[0]).flatten(0, 1), b[1].flatten(), **more)
pooled = lambda b: model(b[0]).mean(1)
each = lambda b: F.cross_entropy(model(b[0]).transpose(1, 2), b[1], reduction="none")
mask = lambda b: b[1] != -100
result = lambda: (model.state_dict(), heat.detach(), losses)
"""
LOOP = """
run.track(model=model, opt=opt)
for step in run.steps(data, batch_size=8, micro_batch_size=2, epochs=2, shuffle=False):
    opt.zero_grad()
    losses.append(step.backward(loss_fn).item())
    opt.step()
"""
PLAIN = """
for batch in batches(*data.tensors, size=8, epochs=2):
    opt.zero_grad()
    loss = loss_fn(batch)
    loss = loss["loss"] if isinstance(loss, dict) else loss
    loss.backward()
    losses.append(loss.item())
    opt.step()
"""
RIGHT = {
    "ignore_index": "tokens(b)",
    "class weights": "F.cross_entropy(pooled(b), b[2], classes)",
    "a class weight of 0": "F.cross_entropy(pooled(b), b[2], classes * (classes != 1))",
    "label smoothing": "tokens(b, label_smoothing=0.1, weight=classes)",
    "a module": "nn.NLLLoss(classes)(model(b[0]).log_softmax(2).transpose(1, 2), b[1])",
    "a multiple": "{'loss': 0.5 * tokens(b) / 3 + 1}",
    "selected rows": "F.cross_entropy(model(b[0])[mask(b)], b[1][mask(b)])",
    "soft targets": "F.cross_entropy(model(b[0])[mask(b)], b[0][mask(b)][:, :3].softmax(1))",
    "and a penalty": "tokens(b) + 0.1 * model[0].weight.square().sum()",
    "two of them": "tokens(b) + F.cross_entropy(pooled(b), b[2], classes)",
    "and a plain mean": "tokens(b) + F.mse_loss(pooled(b)[:, 0], b[3])",
    "a learned balance": "tokens(b) * (-heat).exp() + heat",
    "a function of it": "F.cross_entropy(pooled(b), b[2]).sqrt()",
    "one for each position": "sum(F.cross_entropy(model(b[0][:, t]), b[1][:, t]) for t in (0, 1))",
    "one for each sample": (
        "torch.stack([F.cross_entropy(model(s), t.clamp_min(0), classes) for s, t in zip(*b[:2])])"
        ".mean()"
    ),
    "its divisor undone": "F.cross_entropy(pooled(b), b[2], classes) * classes[b[2]].mean()",
    "a weight": "{'loss': each(b).sum() / mask(b).sum(), 'weight': mask(b).sum()}",
    "a sum over len": "each(b).sum() / len(b[0])",
    "under vmap": "torch.vmap(F.cross_entropy)(model(b[0]), b[1].clamp_min(0)).mean()",
}


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("loss", RIGHT.values(), ids=RIGHT)
def test_a_loss_is_the_whole_batchs_with_no_option(loss, size):
    setup = join(SETUP, f"loss_fn = lambda b: {loss}")
    loop = LOOP.replace("micro_batch_size=2", f"micro_batch_size={size}")
    assert_close(locally(setup, loop), reference(setup, PLAIN))


@pytest.mark.parametrize("name", ["label smoothing", "two of them"])
def test_cross_entropy_through_upsets(tmp_path, name):
    check(tmp_path, join(SETUP, f"loss_fn = lambda b: {RIGHT[name]}"), LOOP, PLAIN, steps=6)


def test_targets_that_are_first_ignored_after_the_probe():
    late = "y[:8] = 1\nloss_fn = lambda b: tokens(b) + F.mse_loss(pooled(b)[:, 0], b[3])"
    assert_close(locally(SETUP, late, LOOP), reference(SETUP, late, PLAIN))


def test_a_batch_in_which_no_target_counts_has_a_gradient_of_zero():
    empty = "y[8:16] = -100\nloss_fn = tokens\nopt.param_groups[0]['weight_decay'] = 0.1"
    found, expected = locally(SETUP, empty, LOOP), reference(SETUP, empty, PLAIN)
    assert_close(found[0], expected[0])
    assert [it != it for it in found[2]] == [False, True, False] * 2


def test_a_plain_cross_entropy_keeps_the_bits_that_weighing_by_samples_gives():
    setup = join(SETUP, "y.clamp_min_(0)\nloss_fn = tokens")
    by_samples = LOOP.replace("(loss_fn)", "(loss_fn, per_micro_batch=True)")
    assert_close(locally(setup, LOOP, exact=True), locally(setup, by_samples, exact=True), 0)


def test_other_scalars_are_weighed_by_samples_unless_they_are_a_cross_entropy():
    setup = """
    def loss_fn(b):
        loss, right = F.cross_entropy(pooled(b), b[2], classes), pooled(b).argmax(1) == b[2]
        return {"loss": loss, "accuracy": right.double().mean(), "tokens": tokens(b).item()}
    floats = lambda found: {name: float(found[name]) for name in ("accuracy", "tokens")}
    """
    train = """
    run.track(model=model)
    for step in run.steps(data, batch_size=24, micro_batch_size=5, max_steps=1, shuffle=False):
        step.backward(loss_fn)
    scores = run.evaluate(data, loss_fn, micro_batch_size=2)
    result = lambda: (step.metrics, floats(scores), scores["loss"])
    """
    plain = """
    with torch.no_grad():
        whole = loss_fn(data.tensors)
    result = lambda: (floats(whole), floats(whole), float(whole["loss"]))
    """
    assert_close(locally(SETUP, setup, train), reference(SETUP, setup, plain))


CONTRASTIVE = (
    "F.cross_entropy(pooled(b) @ b[0][:, 0, :3].T, torch.arange(len(b[0]), device=device))"
)
CUT_MATTERS = {
    "a masked mean": "each(b).sum() / mask(b).sum().clamp_min(1)",
    "selected rows": "model(b[0])[mask(b)].square().mean()",
    "in-batch negatives": CONTRASTIVE,
    "the same with a weight": f"{{'loss': {CONTRASTIVE}, 'weight': len(b[0])}}",
    "the same with dropout and noise": CONTRASTIVE.replace(
        "pooled(b)", "F.dropout(pooled([b[0] + torch.randn_like(b[0])]), 0.2)"
    ),
    "a sum": "each(b).sum()",
    "a root": "F.mse_loss(pooled(b)[:, 0], b[3]).sqrt()",
    "normalised advantages": "(pooled(b)[:, 0] * (b[3] - b[3].mean())).mean()",
    "a small term": "tokens(b) + 1e-3 * (heat * b[3].mean()).square()",
    "only in training": "pooled(b).mean(0).square().sum() if model.training else tokens(b)",
}


@pytest.mark.parametrize("precision", ["double", "float"])
@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("loss", CUT_MATTERS.values(), ids=CUT_MATTERS)
def test_a_loss_that_depends_on_the_cut_is_refused_at_the_first_step(loss, size, precision):
    setup = SETUP if precision == "double" else join("torch.set_default_dtype(torch.float)", SETUP)
    loop = LOOP.replace("micro_batch_size=2", f"micro_batch_size={size}") + "    raise KeyError"
    message = refusal(setup, f"loss_fn = lambda b: {loss}", loop)
    assert all(word in message for word in ('"weight"', "encode=", "per_micro_batch=True"))
    assert ("It is a sum" in message) == (loss == "each(b).sum()")


def test_it_is_refused_on_several_workers_and_for_a_fixed_shape(tmp_path):
    fixed = "loss_fn = lambda b: " + CONTRASTIVE.replace("len(b[0])", "2")
    report = failure(tmp_path, SETUP, fixed, LOOP, workers=3).report
    assert "depends on how the batch is cut" in report.reason and not report.step


def test_a_loss_that_cannot_be_checked_says_so(capsys):
    picky = """
    def loss_fn(b):
        assert any(b[0].equal(it) for it in x.split(2)), "not a pair"
        return tokens(b)
    """
    assert_close(locally(SETUP, picky, LOOP), reference(SETUP, "loss_fn = tokens", PLAIN))
    assert capsys.readouterr().err.count("could not check") == 1


def test_a_term_that_is_switched_on_later_is_found_later():
    late = f"loss_fn = lambda b: tokens(b) + (step.index > 1) * {CONTRASTIVE}"
    assert "depends on how the batch is cut" in refusal(SETUP, late, LOOP)


def test_a_script_may_mean_a_loss_for_each_micro_batch():
    setup = join(SETUP, f"one = lambda b: {CONTRASTIVE}")
    plain = "loss_fn = lambda b: sum(map(one, batches(*b, size=2))) / 4" + PLAIN
    loop = LOOP.replace("(loss_fn)", "(one, per_micro_batch=True)")
    assert_close(locally(setup, loop), reference(setup, plain))


ORDINARY = {
    "dropout and BatchNorm": """
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(8, 3))
        loss_fn = tokens
    """,
    "BatchNorm without running statistics": """
        model.insert(1, nn.BatchNorm1d(5, track_running_stats=False))
        loss_fn = tokens
    """,
    "attention in bfloat16": """
        layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        model = nn.Sequential(nn.Linear(4, 32), nn.TransformerEncoder(layer, 4), nn.Linear(32, 3))
        loss_fn = torch.autocast("cpu")(lambda b: tokens(b))
    """,
    "a recurrent layer": """
        model = nn.LSTM(4, 3, 2, dropout=0.3, batch_first=True)
        loss_fn = lambda b: F.cross_entropy(model(b[0])[0][:, -1], b[2])
    """,
    "noise from torch and numpy": """
        def loss_fn(b):
            levels = torch.from_numpy(np.random.rand(len(b[0]), 1, 1)).float()
            noise = torch.randn_like(b[0]) * levels
            return F.mse_loss(model(b[0] + noise), noise[..., :3])
    """,
    "mixup": """
        def loss_fn(b):
            order, share = torch.randperm(len(b[0])), np.random.beta(1, 1)
            scores = pooled([share * b[0] + (1 - share) * b[0][order]])
            own, other = (F.cross_entropy(scores, it) for it in (b[2], b[2][order]))
            return share * own + (1 - share) * other
    """,
    "a student that equals its teacher": """
        model = nn.Sequential(nn.Linear(4, 300), nn.ReLU(), nn.Linear(300, 300), nn.Linear(300, 3))
        with torch.no_grad():
            data = TensorDataset(x, model(x).softmax(2))
        loss_fn = lambda b: F.kl_div(model(b[0]).log_softmax(2), b[1], reduction="batchmean")
    """,
    "a sum over the micro-batch's size": "loss_fn = lambda b: each(b).sum() / 2",
    "a gradient penalty": """
        def loss_fn(b):
            inputs = b[0].requires_grad_()
            (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
            return (slope.norm(dim=2) - 1).square().mean()
    """,
    "activations that a hook stores": """
        stored, outputs = {}, []
        for number, layer in enumerate(model):
            layer.register_forward_hook(lambda _, __, it, n=number: stored.update({n: it}))
            layer.register_forward_hook(lambda _, __, it: outputs.append(it))
        def loss_fn(b):
            outputs.clear()
            return tokens(b) + stored[0].square().mean() + outputs[1].abs().mean()
    """,
}


@pytest.mark.parametrize("setup", ORDINARY.values(), ids=ORDINARY)
def test_an_ordinary_loss_passes_and_the_probe_leaves_no_trace(setup, monkeypatch):
    parts = "torch.set_default_dtype(torch.float)", SETUP, setup
    loop = "opt = torch.optim.SGD(model.parameters(), lr=0.1)" + LOOP
    results, count = [], Plan.count
    for probing in (True, False):

        def with_one_unit(plan, *arguments, probing=probing):
            plan.unit = 1.0
            return count(plan, *arguments) and probing

        monkeypatch.setattr(Plan, "count", with_one_unit)
        results.append(locally(*parts, loop))
    assert_close(*results, 0)


@pytest.mark.parametrize(
    "collecting",
    [
        "losses.append(tokens(b).item())",
        "global right; right += int((pooled(b).argmax(1) == b[2]).sum()) + 2",
        "history[b[2]] = pooled(b).detach()",
        "model.calls += 1",
    ],
)
def test_a_loss_fn_that_collects_is_refused(collecting):
    setup = f"""
    class Counting(nn.Sequential):
        calls = 0
    right, history, model = 0, torch.zeros(3, 3), Counting(*model)
    def loss_fn(b):
        {collecting}
        return tokens(b)
    """
    name = collecting.removeprefix("global ").replace("[", ".").replace(";", ".").split(".")[0]
    assert f"loss_fn adds to {name}" in refusal(SETUP, setup, LOOP)


ENCODED = """
from collections import namedtuple
Pair = namedtuple("Pair", "views label")
model.register_buffer("queue", torch.zeros(8, 3))
head = nn.BatchNorm1d(3)
opt.add_param_group({"params": head.parameters()})
encode = lambda b: Pair({"one": model(b[0][:, 0]), "other": model(b[0][:, 1])}, b[2])

def whole(pair):
    one, other = head(pair.views["one"]), pair.views["other"]
    scores = one @ torch.cat([other, model.queue]).T * heat.exp()
    model.queue = other.detach()
    partners = torch.arange(8, device=device)
    return F.cross_entropy(scores, partners, classes.repeat(6)[:16]) + pair.label[0]

result = lambda: (model.state_dict(), head.state_dict(), heat.detach(), losses)
"""
ENCODING = LOOP.replace("(loss_fn)", "(whole, encode=encode)").replace("opt=opt", "opt=opt, h=head")


def test_encode_gives_the_whole_batchs_gradient_through_upsets(tmp_path):
    plain = "loss_fn = lambda b: whole(encode(b))" + PLAIN
    check(tmp_path, join(SETUP, ENCODED), ENCODING, plain, steps=6)


def test_both_passes_of_encode_draw_the_same_numbers_and_count_once():
    train = """
    model.register_buffer("seen", torch.zeros(()))
    run.merge(model, seen="sum")
    run.track(model=model)
    def counting(b):
        model.seen += len(b[0])
        return F.dropout(model[0].bias.expand(len(b[0]), -1) + 1)
    for step in run.steps(data, batch_size=8, micro_batch_size=2, max_steps=1):
        step.backward(lambda kept: losses.append(kept) or kept.sum(), encode=counting)
    result = lambda: (model[0].bias.grad, 2.0 * (losses[0] != 0).sum(0), len(losses), model.seen)
    """
    gradient, expected, calls, seen = locally(SETUP, train)
    assert gradient.tolist() == expected.tolist() and (calls, seen) == (1, 8)


def test_encode_holds_one_micro_batchs_activations_at_a_time(capsys):
    train = """
    from torch.multiprocessing.reductions import StorageWeakRef
    run.track(model=model)
    stored = []
    def look(module, inputs, hidden):
        stored.append(StorageWeakRef(hidden.untyped_storage()))
        stored[:] = [it for it in stored if not it.expired()]
        print(len(stored), len(hidden))
    model[1].register_forward_hook(look)
    for step in run.steps(data, batch_size=24, micro_batch_size=2, max_steps=1):
        step.backward(lambda it: (it @ it.T).exp().mean(), encode=lambda b: model[:2](b[0])[:, 0])
    """
    locally(SETUP, train)
    lines = capsys.readouterr().out.splitlines()
    assert set(lines[-23:]) == {"1 2"}  # the two passes, which share one call; a probe comes first


@pytest.mark.parametrize(
    ("encode", "message"),
    [
        ("pooled(b) - pooled(b).mean(0)", "encode must treat each sample by itself"),
        ("pooled(b).mean()", "is one value for a whole micro-batch"),
        ("pooled(b)[:, : 1 + int(b[2][0])]", "Surefoot pads nothing"),
        ("pooled(b) + np.random.default_rng().random()", "encode gave other outputs"),
    ],
)
def test_an_encode_that_cannot_be_right_is_refused(encode, message):
    call = f"(lambda it: it.square().sum(), encode=lambda b: {encode})"
    loop = LOOP.replace("(loss_fn)", call)
    if "pads" in message or "one value" in message:
        loop = loop.replace("encode=", "per_micro_batch=True, encode=")
    assert message in refusal(SETUP, loop)


def test_encode_with_a_loss_scale():
    train = """
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    run.track(model=model, opt=opt, scaler=scaler)
    for step in run.steps(data, batch_size=8, micro_batch_size=2, epochs=2, shuffle=False):
        opt.zero_grad()
        losses.append(step.backward(whole, encode=pooled, scaler=scaler).item())
        scaler.step(opt); scaler.update()
    """
    setup = join(SETUP, "whole = lambda it: (it @ it.T * heat).logsumexp(1).mean()")
    plain = "loss_fn = lambda b: whole(pooled(b))" + PLAIN
    assert_close(locally(setup, train), reference(setup, plain))


HOOKS = """
loss_fn = lambda b: 100 * F.mse_loss(pooled(b)[:, 0], b[3])
opt.param_groups[0]["lr"] = 0.003

def normalise(parameter):
    parameter.grad /= parameter.grad.norm()

def add_hooks():
    model[0].weight.register_hook(lambda grad: grad.clamp(-1, 1))
    model[0].weight.register_hook(lambda grad: losses.append(grad.norm().item()))
    model[2].weight.register_post_accumulate_grad_hook(normalise)
"""


def test_gradient_hooks_act_once_on_the_whole_gradient(tmp_path):
    loop, plain = (it.replace("for ", "add_hooks()\nfor ", 1) for it in (LOOP, PLAIN))
    check(tmp_path, join(SETUP, HOOKS), loop, plain, steps=6)


def test_a_hook_that_draws_numbers_draws_the_same_on_every_worker(tmp_path):
    noisy = "model[0].bias.register_hook(lambda it: it + torch.randn_like(it))\nfor "
    text = script(SETUP, "loss_fn = tokens", LOOP.replace("for ", noisy, 1))
    assert len({run(tmp_path, text, n, exact=True).report.digest for n in (1, 3)}) == 1


def test_a_hook_that_the_forward_pass_registers_is_refused():
    late = "loss_fn = lambda b: model[0].bias.register_hook(torch.sign) and tokens(b)"
    assert "registers a gradient hook on model.0.bias" in refusal(SETUP, late, LOOP)


@pytest.mark.slow
def test_under_torch_compile():
    compiled = "model = torch.compile(model, backend='aot_eager')\nloss_fn = tokens"
    found = locally(SETUP, compiled, LOOP)
    assert_close(found[2], reference(SETUP, "loss_fn = tokens", PLAIN)[2])
    hidden = "loss_fn = torch.compile(tokens, backend='aot_eager')"
    assert "torch.compile hides what its cross-entropy divides by" in refusal(SETUP, hidden, LOOP)
    plain = join(SETUP, "y.clamp_min_(0)")
    assert_close(locally(plain, hidden, LOOP), reference(plain, "loss_fn = tokens", PLAIN))
