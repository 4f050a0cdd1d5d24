"""Awkward losses and graphs give a plain loop's gradient, on any pool and through upsets."""

import pytest
import torch

from tests.support.cases import OVER_GLOO, REGRESSION, assert_close, check, join, reference, script
from tests.support.jobs import run

ADAMW = "opt = torch.optim.AdamW(model.parameters(), lr=0.01)"
LOOP = """
run.track(model=model, opt=opt)
for step in run.steps(data, batch_size=8, micro_batch_size=2, epochs=2, shuffle=False):
    opt.zero_grad()
    step.backward(loss_fn)
    opt.step()
"""
PLAIN = """
for batch in batches(*data.tensors, size=8, epochs=2):
    opt.zero_grad()
    loss_fn(batch).backward()
    opt.step()
"""


def test_tokens_are_weighed_and_an_empty_micro_batch_counts_for_nothing(tmp_path):
    setup = """
    ids = torch.randint(1, 9, (5, 20))
    targets = torch.randint(9, (5, 20))
    for row, valid in enumerate([1, 2, 0, 9, 20]):
        targets[row, valid:] = -100
    model = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 9))
    opt = torch.optim.SGD(model.parameters(), lr=0.5)
    entropy = lambda ids, targets: F.cross_entropy(model(ids).flatten(0, 1), targets.flatten())
    """
    train = """
    run.track(model=model, opt=opt)
    for step in run.steps(TensorDataset(ids, targets), batch_size=5, micro_batch_size=1, epochs=7):
        opt.zero_grad()
        step.backward(lambda b: {"loss": entropy(*b), "weight": (b[1] != -100).sum()})
        opt.step()
    """
    plain = "for _ in range(7): opt.zero_grad(); entropy(ids, targets).backward(); opt.step()"
    check(tmp_path, setup, train, plain, steps=7)


def test_a_last_step_of_one_sample_leaves_workers_idle(tmp_path):
    setup = join(REGRESSION, ADAMW, "data = TensorDataset(x[:9], y[:9])")
    more = ("epochs=2", "epochs=4")
    check(tmp_path, setup, LOOP.replace(*more), PLAIN.replace(*more), steps=8)


def test_a_step_whose_micro_batches_are_all_skipped_changes_nothing(tmp_path):
    train = LOOP.replace("(loss_fn)", "(lambda b: None if step.index == 3 else loss_fn(b))")
    plain = PLAIN.replace("batches(*data.tensors, size=8, epochs=2)", "(a[:3] + a[4:])")
    plain = "a = batches(x, y, size=8, epochs=2)" + plain
    check(tmp_path, join(REGRESSION, ADAMW), train, plain, steps=10)


def test_batch_norm_sees_one_micro_batch_and_its_statistics_are_their_mean(tmp_path):
    setup = """
    x[20:] += 50
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))
    model.register_buffer("constant", torch.tensor([0.1, 1 / 3]))
    """
    plain = """
    for inputs, targets in batches(x, y, size=8, epochs=2):
        opt.zero_grad()
        norm, seen = model[0], []
        before = copy.deepcopy(dict(norm.named_buffers()))
        for batch in batches(inputs, targets, size=2):
            for name, value in before.items():
                setattr(norm, name, value.clone())
            (loss_fn(batch) / 4).backward()
            seen.append(torch.stack([norm.running_mean, norm.running_var]))
        norm.running_mean, norm.running_var = torch.stack(seen).mean(0)
        opt.step()
    """
    job = check(tmp_path, join(REGRESSION, setup, ADAMW), LOOP, plain, steps=10)
    assert job.load()["constant"].tolist() == [0.1, 1 / 3]


def test_heads_that_are_seldom_or_never_used(tmp_path):
    setup = """
    model = nn.ModuleDict({name: nn.Linear(4, 1) for name in ("always", "seldom", "never")})
    data = TensorDataset(x, y, torch.arange(40))

    def loss_fn(batch):
        inputs, targets, ids = batch
        outputs = model["always"](inputs)
        if (rare := ids == 13).any():
            outputs = outputs + rare[:, None] * model["seldom"](inputs)
        return F.mse_loss(outputs, targets)

    def result():
        never = model["never"].weight
        return model.state_dict(), never.grad is None, never in opt.state
    """
    job = check(tmp_path, join(REGRESSION, setup, ADAMW), LOOP, PLAIN, steps=10)
    weights, no_gradient, has_state = job.load()
    assert no_gradient and not has_state
    untouched = reference(REGRESSION, setup, ADAMW)[0]["never.weight"]
    assert torch.equal(weights["never.weight"], untouched)


@pytest.mark.parametrize("lookup", ["model(ids)", "F.embedding(ids, model.weight, 0, sparse=True)"])
def test_sparse_gradients_stay_sparse(tmp_path, lookup):
    setup = f"""
    ids = torch.randint(1, 30, (40, 3))
    ids[2:4] = 0
    data = TensorDataset(ids, torch.randn(40))
    model = nn.Embedding(30, 4, padding_idx=0, sparse={lookup == "model(ids)"})
    opt = torch.optim.SparseAdam(model.parameters(), lr=0.05)

    def loss_fn(batch):
        ids, targets = batch
        return F.mse_loss({lookup}.sum((1, 2)), targets)

    result = lambda: (model.state_dict(), model.weight.grad.is_sparse)
    """
    assert check(tmp_path, setup, LOOP, PLAIN, steps=10).load()[1]


def test_tied_weights_stay_one_tensor(tmp_path):
    setup = """
    data = TensorDataset(torch.randint(9, (40,)), torch.randint(9, (40,)))
    model = nn.Sequential(nn.Embedding(9, 6), nn.Tanh(), nn.Linear(6, 9, bias=False))
    model[2].weight = model[0].weight
    loss_fn = lambda batch: F.cross_entropy(model(batch[0]), batch[1])
    result = lambda: (model.state_dict(), model[2].weight is model[0].weight)
    """
    assert check(tmp_path, join(setup, ADAMW), LOOP, PLAIN, steps=10).load()[1]


@pytest.mark.parametrize(
    ("before", "zero"),
    [
        ("", "model.zero_grad(set_to_none=False)"),
        ("", "[p.grad.zero_() for p in model.parameters() if p.grad is not None]"),
        (
            "flat, model = torch.zeros(49, device=device), model.to(device)\n"
            "for p, view in zip(model.parameters(), flat.split([32, 8, 8, 1])):\n"
            "    p.grad = view.view_as(p)",
            "flat.zero_()",
        ),
    ],
    ids=["module", "each", "flat"],
)
def test_any_way_of_zeroing_and_a_penalty_added_by_hand(tmp_path, before, zero):
    def changed(loop):
        penalty = "[p.grad.add_(p.detach(), alpha=0.1) for p in model.parameters()]; opt.step()"
        return loop.replace("opt.zero_grad()", zero).replace("opt.step()", penalty)

    check(tmp_path, join(REGRESSION, ADAMW, before), changed(LOOP), changed(PLAIN), steps=10)


def test_gradients_left_to_add_up_over_steps_reach_a_newcomer(tmp_path):
    train = """
    run.track(model=model, opt=opt)
    for step in run.steps(data, batch_size=4, micro_batch_size=1, epochs=1, shuffle=False):
        step.backward(loss_fn)
        if step.index % 5 == 4:
            opt.step(); opt.zero_grad()
    """
    plain = (
        "for b in batches(x, y, size=20): (5 * loss_fn(b)).backward(); opt.step(); opt.zero_grad()"
    )
    check(tmp_path, join(REGRESSION, ADAMW), train, plain, steps=10)


def test_a_gradient_that_the_script_keeps_is_not_overwritten(tmp_path):
    setup = join(REGRESSION, ADAMW, "kept = []\nresult = lambda: kept")
    keep = ("opt.step()", "opt.step(); kept.append(model[0].weight.grad)")
    job = run(tmp_path, script(setup, LOOP.replace(*keep)), 2)
    assert_close(job.load(), reference(setup, PLAIN.replace(*keep)))


def test_a_gan_whose_worker_dies_between_its_two_updates(tmp_path):
    setup = """
    data = TensorDataset(torch.randn(40, 2) + 3, torch.randn(40, 3))
    maker, judge = nn.Linear(3, 2), nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 1))
    make, rule = (torch.optim.Adam(net.parameters(), lr=0.02) for net in (maker, judge))
    ruling = lambda b: (F.softplus(-judge(b[0])) + F.softplus(judge(maker(b[1]).detach()))).mean()
    making = lambda b: F.softplus(-judge(maker(b[1]))).mean()
    result = lambda: (maker.state_dict(), judge.state_dict())
    """
    train = """
    run.track(maker=maker, judge=judge, make=make, rule=rule)
    for step in run.steps(data, batch_size=8, micro_batch_size=2, epochs=2, shuffle=False):
        judge.requires_grad_(True)
        rule.zero_grad(); step.backward(ruling); rule.step()
        if step.index == 9:
            die_once()
        judge.requires_grad_(False)
        make.zero_grad(); step.backward(making); make.step()
    """
    plain = """
    for batch in batches(*data.tensors, size=8, epochs=2):
        rule.zero_grad(); ruling(batch).backward(); rule.step()
        make.zero_grad(); making(batch).backward(); make.step()
    """
    check(tmp_path, setup, train, plain, steps=10)


def test_freezing_unfreezing_and_a_new_group_between_loops(tmp_path):
    setup = """
    opt = torch.optim.AdamW(model[2].parameters(), lr=0.01)
    model[0].requires_grad_(False)

    def between():
        model[0].requires_grad_(True)
        opt.add_param_group({"params": model[0].parameters(), "lr": 0.003})

    def during(index):
        if index in (6, 8):
            model[2].requires_grad_(index == 8)
    """
    train = """
    run.track(model=model, opt=opt)
    for phase in range(2):
        for step in run.steps(data, batch_size=8, micro_batch_size=2, epochs=1, shuffle=False):
            during(step.index)
            opt.zero_grad(); step.backward(loss_fn); opt.step()
        if phase == 0:
            between()
    """
    plain = """
    for index, batch in enumerate(batches(x, y, size=8, epochs=2)):
        if index == 5:
            between()
        during(index)
        opt.zero_grad(); loss_fn(batch).backward(); opt.step()
    """
    check(tmp_path, join(REGRESSION, setup), train, plain, steps=10)


def test_a_parameter_that_only_the_optimiser_knows_and_complex_weights(tmp_path):
    setup = """
    model = nn.Linear(4, 1, dtype=torch.complex128)
    heat = nn.Parameter(torch.tensor(0.5))
    opt = torch.optim.Adam([*model.parameters(), heat], lr=0.01)
    loss_fn = lambda b: F.mse_loss(model(b[0] + 0j).abs() * heat, b[1])
    result = lambda: (model.state_dict(), heat.detach())
    """
    check(tmp_path, join(REGRESSION, setup), LOOP, PLAIN, steps=10)


def test_an_optimiser_that_calls_backward_from_its_closure(tmp_path):
    setup = "opt = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3, history_size=3)"
    train = """
    run.track(model=model, opt=opt)
    for step in run.steps(data, batch_size=40, micro_batch_size=10, epochs=6):
        opt.step(lambda: (opt.zero_grad(), step.backward(loss_fn))[1])
    """
    plain = """
    def closure():
        opt.zero_grad()
        (loss := loss_fn((x, y))).backward()
        return loss.detach()
    for _ in range(6):
        opt.step(closure)
    """
    check(tmp_path, join(REGRESSION, setup), train, plain, steps=6, tolerance=1e-7)


@pytest.mark.parametrize("exact", [False, True])
def test_buckets_leave_while_the_backward_pass_goes_on(tmp_path, exact):
    """Each parameter has a bucket. The last layer's two leave before the first layer's turn."""
    train = """
    from surefoot.training.comm.transport import Transport
    from surefoot.training.gradients import buckets
    buckets.BUCKET_BYTES, sent, seen, all_reduce = 1, [], [], Transport.all_reduce
    Transport.all_reduce = lambda *it: sent.append(1) or all_reduce(*it)
    run.track(model=model)

    def watched(batch):
        hidden = model[0](batch[0])
        hidden.register_hook(lambda _: None if in_probe() else seen.append(len(sent)))
        return F.mse_loss(model[1:](hidden), batch[1])

    for step in run.steps(data, batch_size=8, micro_batch_size=2, max_steps=1):
        step.backward(watched)
    result = lambda: (seen, len(sent))
    """
    job = run(tmp_path, script(REGRESSION, train), 2, env=OVER_GLOO, exact=exact)
    assert job.load() == ([0, 2], 4)


def test_a_gradient_that_arrives_after_its_bucket_has_left(tmp_path):
    small = "from surefoot.training.gradients import buckets\nbuckets.BUCKET_BYTES = 64"
    setup = """
    from torch.utils.checkpoint import checkpoint
    shared = nn.Linear(4, 4)
    model = nn.Sequential(shared, nn.Tanh(), *model)

    def loss_fn(batch):  # a reentrant checkpoint gives `shared` its gradient in two parts
        inputs = batch[0].clone().requires_grad_()
        hidden = checkpoint(shared, inputs, use_reentrant=True)
        return F.mse_loss(checkpoint(model, hidden, use_reentrant=True), batch[1])
    """
    alone = check(tmp_path, join(REGRESSION, setup, ADAMW), join(small, LOOP), PLAIN, steps=10)
    for workers in (2, 4):  # whose shares are subtrees, so that exact mode too sends buckets early
        text = script(REGRESSION, setup, ADAMW, small, LOOP)
        job = run(tmp_path, text, workers, env=OVER_GLOO, exact=True)
        assert job.report.digest == alone.report.digest
