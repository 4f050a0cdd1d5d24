"""Keys that depend on the kind of job, and references in the entrypoint."""

import pytest

from surefoot.jobs.parsing import SpecError, parse_spec

SEARCH = "search: {metric: loss, goal: minimize, trials: 2, params: {opt.lr: [1, 2]}}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainer: {devices: 2}", "trainer: is for kind: trainer"),
        ("kind: trainer\ntrainer: {device: 2}", "did you mean devices"),
        ("kind: trainer\nscaling: {factor: 2}", "cannot be used with kind: trainer"),
        ("kind: trainer\nstart_from: a", "write {job: a, only: model}"),
        ("kind: torchrun\nstart_from: a", "needs the Surefoot library"),
        ("workers: 2\nworkers_per_node: 2", "is for kind: torchrun"),
        ("kind: torchrun\nworkers: 4..6\nworkers_per_node: 4", "multiples of that, and not 4..6"),
    ],
)
def test_what_does_not_go_together_is_refused(text, message):
    with pytest.raises(SpecError) as caught:
        parse_spec(f"entrypoint: train.py\n{text}")
    assert message in str(caught.value)


@pytest.mark.parametrize("kind", ["surefoot", "trainer", "torchrun"])
def test_a_reference_must_name_a_param_or_a_searched_one(kind):
    text = f"kind: {kind}\nentrypoint: train.py --lr ${{params.opt.lr}}\n"
    assert parse_spec(text + SEARCH).search and parse_spec(text + "params: {opt: {lr: 1}}")
    with pytest.raises(SpecError, match=r"entrypoint: uses \S+, but params has no opt.lr"):
        parse_spec(text + "params: {opt: 1}")
