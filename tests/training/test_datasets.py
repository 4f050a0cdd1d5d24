"""Several datasets in one loop, and the ways of drawing from loops that a resume cannot repeat."""

from collections import Counter

import pytest
import torch

from surefoot.training.data.mixing import Mix
from surefoot.training.errors import TrainingError
from surefoot.training.local import LocalSession, local_config
from surefoot.training.run import Run
from tests.support.cases import REGRESSION, assert_close, reference, script, upset

SETUP = """
import itertools
spare = torch.randn(14, 4)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
penalty = lambda batch: model(batch).square().mean()

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(spare)
"""
EACH = """
run.track(model=model, opt=opt)
cut = dict(batch_size={"labelled": 8, "spare": 4}, micro_batch_size={"labelled": 4, "spare": 2})
for step in run.steps({"labelled": data, "spare": SPARE}, epochs=2, shuffle=False, **cut):
    opt.zero_grad()
    step.backward(loss_fn, on="labelled")
    step.backward(penalty, on="spare")
    step.backward(lambda both: loss_fn(both["labelled"]) - penalty(both["spare"]) / 2)
    opt.step()
"""
PLAIN = """
endless = itertools.cycle(spare)
for batch in batches(x, y, size=8, epochs=2):
    other = torch.stack(list(itertools.islice(endless, 4)))
    opt.zero_grad(); (2 * loss_fn(batch) + penalty(other) / 2).backward(); opt.step()
"""


@pytest.mark.parametrize("spare", ["spare", "Stream()"])
def test_a_batch_of_each_trains_as_two_loaders_do(tmp_path, spare):
    job = upset(tmp_path, script(REGRESSION, SETUP, EACH.replace("SPARE", spare)), 2, 4, 7)
    assert_close(job.load(), reference(REGRESSION, SETUP, PLAIN))


@pytest.fixture
def local(tmp_path):
    run, model = Run(LocalSession(local_config(gpus=0, cache_dir=tmp_path))), torch.nn.Linear(1, 1)
    run.track(model=model)
    yield run
    run._session.close_loop()


def samples(loop, **on):
    """Of each step."""
    found = []
    for step in loop:
        batch, _ = step._data.datasets.select(step._batch, on.get("on"))
        found.append([it for n in range(len(batch.sizes)) for it in batch.micro_batch(n).tolist()])
        step.backward(lambda batch: None, **on)
    return found


class Counting(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(100, 107))


CUT = {"batch_size": 10, "micro_batch_size": 4}


@pytest.mark.parametrize("small", [range(100, 107), Counting()], ids=["indexed", "stream"])
def test_a_mix_keeps_its_weights_in_each_batch_and_uses_all_of_a_dataset_in_turn(local, small):
    datasets, weights = (
        {"large": range(35), "small": small, "none": [-1]},
        {"large": 7, "small": 3, "none": 0},
    )
    steps = samples(local.steps(datasets, weights=weights, max_steps=4, **CUT))
    assert [sum(it >= 100 for it in step) for step in steps] == [3] * 4
    large, small = ([it for step in steps for it in step if (it < 100) == kind] for kind in (1, 0))
    assert len(set(large)) == 28 and large != sorted(large) and min(large) >= 0
    assert sorted(small[:7]) == list(range(100, 107))


@pytest.mark.slow
def test_a_mix_is_the_same_through_upsets(tmp_path):
    train = """
    model = nn.ParameterDict({"tally": torch.zeros(30)})
    run.track(model=model)
    mix = {"a": range(20), "b": range(20, 30)}
    cut = dict(batch_size=6, micro_batch_size=2, loader_workers=1)
    for step in run.steps(mix, weights={"a": 1, "b": 2}, epochs=2, **cut):
        step.backward(lambda ids: model["tally"][ids].mean() * 6)
    result = lambda: model["tally"].grad.round().tolist()
    """
    assert upset(tmp_path, script(train), 2, 4, 7).load() == [1] * 20 + [4] * 10


def test_shares_stay_exact_far_into_a_mix():
    weights = {"a": 0.5, "b": 0.3, "c": 0.2}
    mix = Mix(dict.fromkeys(weights, range(9)), weights, shuffle=True, endless=False)
    drawn = [mix.draw(10**15 + place) for place in range(1000)]
    assert Counter(number for number, _ in drawn) == {0: 500, 1: 300, 2: 200}
    for number in range(3):
        taken = [count for source, count in drawn if source == number]
        assert taken == list(range(taken[0], taken[0] + len(taken)))


def test_datasets_of_one_length_are_shuffled_apart(local):
    loop = local.steps({"a": range(30), "b": range(30)}, epochs=1, **CUT)
    assert samples(loop, on="a") != samples(loop, on="b")


@pytest.mark.parametrize(
    ("keywords", "on", "message"),
    [
        ({}, "c", r"names no dataset of this loop: it has \['a', 'b'\]"),
        ({}, None, "columns of the same samples, pass torch.utils.data.StackDataset"),
        ({"batch_size": {"a": 10, "b": 20}}, None, "must be cut alike"),
        ({"batch_size": {"a": 8, "b": 8}}, None, "Pass drop_last=True"),
        ({"batch_size": {"a": 10}}, "a", "batch_size must be a dict with the datasets' names"),
        ({"weights": {"a": 1, "b": -1}}, None, r"weights\['b'\] must be 0 or more"),
        ({"contiguous": True}, "a", "takes one dataset"),
    ],
)
def test_misuse_is_named(local, keywords, on, message):
    with pytest.raises(TrainingError, match=message):
        samples(local.steps({"a": range(30), "b": range(30)}, epochs=1, **CUT | keywords), on=on)


LOOPS = {
    "nested": ("for a in loop():\n    for b in loop(): pass", "is still open"),
    "zipped": ("for a, b in zip(loop(), loop()): pass", "is still open"),
    "in turn": ("a, b = iter(loop()), iter(loop()); next(a); next(b)", "is still open"),
    "taken up again": (
        "a = iter(loop())\nfor step in a: break\nfor step in loop(): pass\nfor step in a: pass",
        "is still open",
    ),
    "beside a loader": ("for step, other in zip(loop(), range(9)): pass", "drawn through zip"),
    "sliced": ("import itertools\nfor step in itertools.islice(loop(), 2): pass", "through islice"),
    "counted outside": ("a = iter(loop())\nfor _ in range(2): next(a)", "within another `for`"),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_second_loop_or_an_outer_count_is_refused(local, name):
    code, message = LOOPS[name]
    with pytest.raises(TrainingError, match=message) as raised:
        exec(code, {"loop": lambda: local.steps(range(30), epochs=1, **CUT)})
    assert name == "counted outside" or 'run.steps({"labelled": a' in str(raised.value)


def test_a_loop_that_was_left_by_break_may_be_followed_by_another(local):
    held = enumerate(local.steps(range(30), epochs=1, **CUT))
    for _ in held:
        break
    assert [step.index for step in local.steps(range(30), epochs=1, **CUT)] == [1, 2, 3]
