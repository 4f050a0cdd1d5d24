"""Metrics over the whole dataset: `run.predict`, tensors from `run.evaluate`, and collecting."""

import pytest
import torch

from surefoot.checkpoints import catalog
from tests.support.cases import REGRESSION, check, failure, join, reference, script
from tests.support.jobs import Job, run
from tests.support.local import locally, refusal

SETUP = join(
    REGRESSION,
    """
    import dataclasses
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    held_out = TensorDataset(torch.randn(203, 4), torch.randint(2, (203,)))
    seen = []
    result = lambda: (model.state_dict(), seen)

    @dataclasses.dataclass
    class Scores:
        values: torch.Tensor
        text: list

    def scores(b):
        return {"all": Scores(model(b[0]), [f"class {it}" for it in b[1].tolist()]), "labels": b[1]}

    def summary(found):
        ranks = found["all"].values.flatten().argsort().argsort()
        classes = [int(it[-1]) for it in found["all"].text]
        return (ranks * found["labels"]).sum().item(), hash(tuple(classes)), len(ranks)

    def confusion(b):
        guesses = (model(b[0])[:, 0] > 0).long()
        return {"counts": F.one_hot(2 * b[1] + guesses, 4).sum(0).view(2, 2), "mean": b[0].mean(0)}
    """,
)
TRAIN = """
run.track(model=model, opt=opt)
for epoch in range(4):
    seen.append(summary(run.predict(held_out, scores, micro_batch_size=20)))
    seen.append(run.evaluate(held_out, confusion, micro_batch_size=20))
    for step in run.steps(data, batch_size=20, micro_batch_size=5, epochs=1, shuffle=False):
        opt.zero_grad(); step.backward(loss_fn); opt.step()
        seen.append(summary(run.predict(held_out, scores, micro_batch_size=100)))
"""
PLAIN = """
for epoch in range(4):
    seen += [summary(scores(held_out.tensors)), confusion(held_out.tensors)]
    for batch in batches(x, y, size=20):
        opt.zero_grad(); loss_fn(batch).backward(); opt.step()
        seen.append(summary(scores(held_out.tensors)))
"""


def test_predictions_and_tensors_are_the_whole_datasets_in_and_between_loops(tmp_path):
    check(tmp_path, SETUP, TRAIN, PLAIN, steps=8)


def test_a_replay_gets_each_calls_predictions_and_checkpoints_do_not_grow(tmp_path):
    train = """
    large = TensorDataset(torch.randn(20_000, 4), torch.zeros(20_000))
    run.track(model=model, opt=opt)
    for epoch in range(8):
        print(epoch, run.predict(large, lambda b: model(b[0]), micro_batch_size=5000).sum().item())
        for step in run.steps(data, batch_size=20, micro_batch_size=10, max_steps=1):
            opt.zero_grad(); step.backward(loss_fn); opt.step()
    """
    with Job(tmp_path, script(SETUP, train), 1, [6], exact=True, checkpoint={"keep": 20}) as job:
        job.run_to(6)
        job.resize(2)
        job.succeed()
    assert len(job.lines()) == 16 and len(set(job.lines())) == 8
    sizes = {it.step: it.size for it in catalog.list_checkpoints(job.storage)}
    assert sizes[8] - sizes[2] < 20_000 * 8 / 2


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        ("b", "torch.arange(5)"),
        ("[b, -b]", "[torch.arange(5), -torch.arange(5)]"),
        ("(b.numpy(), None)", "(np.arange(5), None)"),
        ("[str(it) for it in b.tolist()]", "list('01234')"),
        ("[[it, it] for it in b.tolist()]", "[[it, it] for it in range(5)]"),
        ("[torch.ones(it) for it in b.tolist()]", "[torch.ones(it) for it in range(5)]"),
        ("[{'id': it} for it in b.tolist()]", "[{'id': it} for it in range(5)]"),
        ("[it for it in b.tolist() if it > 2]", "[3, 4]"),
        ("None if b[0] == 2 else b", "torch.tensor([0, 1, 4])"),
    ],
)
def test_what_can_be_joined(returned, expected):
    train = f"result = lambda: run.predict(range(5), lambda b: {returned}, micro_batch_size=2)"
    assert repr(locally(train)) == repr(reference(f"result = lambda: {expected}"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("predict(range(5), lambda b: b.sum()", "is one value for a whole micro-batch"),
        ("predict(range(5), lambda b: torch.ones(len(b), b[0] + 1)", "Surefoot pads nothing"),
        ("predict(range(5), lambda b: {int(b[0]): b}", "the same keys for every micro-batch"),
        ("evaluate(range(5), lambda b: b", "use run.predict"),
        ("evaluate(range(5), lambda b: {'n': torch.bincount(b + 1)}", "Give it a fixed shape"),
        ("evaluate(range(5), lambda b: {'n': F.one_hot(b // 2, 3).sum(0) * 1.0}", "with .long()"),
    ],
)
def test_what_cannot_be_joined_is_named(call, message):
    assert message in refusal(f"run.{call}, micro_batch_size=2)")


COLLECTING = {
    "kept": "kept.append(model(b[0]))",
    "total": "global total; total += float(loss_fn(b))",
    "table": "table.update(zip(b[0][:, 0].tolist(), model(b[0])))",
    "matrix": "matrix[0] += len(b[0])",
    "meter.sum": "meter.add(float(loss_fn(b)))",
    "wrong": "b[0][0, 0] == x[20, 0] and wrong.append(1.0)",
}
COLLECTORS = """
class Meter:
    sum = 0.0
    def add(self, value):
        self.sum += value
kept, total, table, matrix, meter, wrong = [], 0.0, {}, np.zeros(2), Meter(), []
"""


@pytest.mark.parametrize("name", COLLECTING)
def test_collecting_in_an_evaluation_stops_the_job_and_names_predict(name):
    train = f"def fn(b):\n    {COLLECTING[name]}\nrun.evaluate(data, fn, micro_batch_size=5)"
    message = refusal(REGRESSION, COLLECTORS, train)
    assert f"adds to {name}," in message and "run.predict(" in message


def test_collecting_is_found_where_each_worker_has_one_micro_batch(tmp_path):
    train = "run.evaluate(data, lambda b: kept.append(b[1]), micro_batch_size=20)"
    assert "run.predict(" in failure(tmp_path, REGRESSION, COLLECTORS, train).report.reason


def test_a_cache_or_a_latest_value_is_no_collecting(capsys):
    train = """
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.masks, self.last = {}, None
        def forward(self, x):
            self.last = x
            return x * self.masks.setdefault(int(x.sum() * 100), torch.ones(4))
    model.insert(0, Cached())
    stored = {}
    for number, layer in enumerate([*model, *model]):
        layer.register_forward_hook(lambda _, __, it, n=number: stored.update({n: it}))
    fn = lambda b: print("called") or {"loss": loss_fn(b), "size": stored[1].abs().mean()}
    result = lambda: [run.evaluate(data, fn, micro_batch_size=5) for _ in range(2)]
    """
    first, second = locally(REGRESSION, train)
    assert first == second
    assert capsys.readouterr().out.count("called") == 8 * 3  # the repeat happens once


def test_a_counter_without_a_rule_is_refused_in_an_evaluation():
    train = """
    model.register_buffer("right", torch.zeros(()))
    run.track(model=model)
    run.evaluate(data, lambda b: {"n": model.right.add_(b[1].sum())}, micro_batch_size=5)
    """
    assert "changes the buffer model.right" in refusal(REGRESSION, train)


def test_every_module_that_the_pass_calls_is_in_eval_mode_for_it(tmp_path):
    train = """
    import functools
    class Base(nn.Module):
        def features(self, x):
            return F.dropout(x, 0.5, self.training)
    base, sampling = Base(), nn.Dropout()
    hidden = functools.cache(nn.Dropout)  # nothing shows what this holds
    hidden()
    run.track(model=model)
    fn = lambda b: (base.features(b[0]), hidden()(b[0]), sampling.train()(b[0]))
    first, second, third = run.predict(data, fn, micro_batch_size=7)
    equal = [it.cpu().equal(x) for it in (first, second, third)]
    result = lambda: (equal, [it.training for it in (base, hidden(), model)])
    """
    job = run(tmp_path, script(REGRESSION, train), 2)
    assert job.load() == ([True, True, False], [True] * 3)


def test_a_worker_that_dies_in_the_pass_loses_and_repeats_no_sample(tmp_path):
    train = """
    def fn(b):
        if 30 in b:
            die_once(name)
        return {"ids": F.one_hot(b, 40).sum(0)} if name == "evaluate" else b
    found = []
    for name in ("evaluate", "predict"):
        found.append(getattr(run, name)(range(40), fn, micro_batch_size=3))
    result = lambda: found
    """
    counted, predicted = run(tmp_path, script(train), 3).load()
    assert counted["ids"].equal(torch.ones(40).long()) and predicted.equal(torch.arange(40))
