"""`scaling`, `sync`, `compress` and `search`."""

import pytest

from surefoot.client.uploads import read_spec
from surefoot.jobs.parsing import SpecError, dump_spec, parse_spec, validate_spec
from surefoot.jobs.search import with_values


def parse(text, *overrides):
    spec = parse_spec(f"entrypoint: train.py\n{text}", overrides)
    assert parse_spec(dump_spec(spec)) == spec
    return spec


def searching(params="{x: [1, 2]}", more=""):
    return f"search: {{metric: loss, goal: min, params: {params}, {more}}}"


def test_scaling():
    assert parse("").scaling is None
    scaling = parse("scaling: {factor: auto}").scaling
    assert (scaling.rule, scaling.factor, scaling.max_factor) == ("adascale", "auto", 16)
    for rule in ("none", "None", "AdaScale"):
        assert parse(f"scaling: {{rule: {rule}, factor: Auto}}").scaling.rule == rule.lower()
    assert parse("", "scaling.factor=4", "scaling.rule=sqrt").scaling.factor == 4


def test_sync_and_compress():
    plain = parse("compress: BF16")
    assert (plain.sync.periodic, plain.sync.every, plain.compress) == (False, 1, "bf16")
    assert (parse("sync: DiLoCo").sync.every, parse("sync: diloco").sync.outer_lr) == (10, 0.7)
    changed = parse("sync: easgd", "sync.every=50").sync
    assert (changed.method, changed.every, changed.periodic) == ("easgd", 50, True)
    assert parse("exact: true\nsync: AllReduce\nscaling: {factor: 2}").exact
    assert parse("compress: none").compress is parse("compress: off").compress is None


def test_an_override_means_the_same_on_a_dict_as_on_a_file():
    given = {"entrypoint": "train.py", "params": {"opt": {"lr": 1}}}
    changes = ["sync.method=diloco", "workers.min=2", "checkpoint.every_steps=5", "params.opt.lr=2"]
    expected = parse("", *changes)
    assert (expected.sync.every, expected.workers.max, expected.checkpoint.every) == (10, 2, None)
    for spec in (given, validate_spec(given)):
        assert read_spec(spec, None, changes)[0] == expected
    assert given["params"] == {"opt": {"lr": 1}}


@pytest.mark.parametrize("comment", ["// warm", "/* warm */"])
def test_a_comment_in_json_does_not_become_part_of_a_value(comment):
    with pytest.raises(SpecError, match="line 2: JSON has no comments"):
        parse_spec(f'{{"entrypoint": "a.py",\n"params": {{"lr": 0.1 {comment}\n}}}}')


def test_search():
    search = parse(
        """
search:
  metric: 1
  goal: Maximise
  method: TPE
  trials:
  early_stopping: yes
  params:
    lr: {min: 1e-5, max: 1, log: true}
    depth: {min: 2, max: 8}
    dropout: {min: 0, max: 1, step: 0.25}
    decay: {min: 0, max: 5, type: float}
    act: [relu, null, [1, 2]]
""",
        "search.params.depth.max=4",
    ).search
    assert (search.metric, search.goal, search.method) == ("1", "maximize", "tpe")
    assert (search.total_trials, search.parallel, search.early_stopping.keep) == (20, 4, 0.5)
    *ranges, choices = search.params.values()
    assert [found.type for found in ranges] == ["float", "int", "float", "float"]
    assert (ranges[1].size, ranges[2].size, choices) == (3, 5, ["relu", None, [1, 2]])
    assert parse(searching("{a: [1, 2], b: {min: 1, max: 30}}", "method: grid")).search.size == 60
    assert parse(searching(), "search=null").search is None


def test_dotted_names_reach_into_params_and_leave_them_as_they_were():
    params = {"opt": {"lr": 1, "beta": 2}, "a.b": 3}
    assert with_values(params, {"opt.lr": 4, "a.b": 5, "new.deep": 6}) == {
        "opt": {"lr": 4, "beta": 2},
        "a.b": 5,
        "new": {"deep": 6},
    }
    assert params["opt"]["lr"] == 1


@pytest.mark.parametrize(
    ("text", "field", "message"),
    [
        ("scaling: {rule: linear}", "scaling.factor", "is required"),
        ("scaling:\n  rule:\n  factor: 2", "scaling.rule", "'none', 'linear'"),
        ("balance: sometimes", "balance", "boolean"),
        ("scaling: {factor: 1.5}", "scaling.factor", "auto, or a whole number"),
        ("scaling: {factor: true}", "scaling.factor", "auto, or a whole number"),
        ("scaling: {factor: 2, rul: sqrt}", "scaling.rul", "did you mean rule?"),
        ("sync: {every: 5}", "sync", "allreduce runs at every step"),
        ("sync: dilico", "sync.method", "'diloco'"),
        ("sync: {method: easgd, beta: 2}", "sync.beta", "less than or equal to 1"),
        ("sync: local_sgd\nexact: true", "sync", "cannot be used with exact"),
        ("sync: diloco\nscaling: {factor: 2}", "sync", "cannot be used with scaling"),
        ("compress: bf16\nexact: true", "compress", "cannot be used with exact"),
        ("compress: fp16", "compress", "'bf16'"),
        ("kind: torchrun\nscaling: {factor: 2}", "scaling", "kind: torchrun"),
        (
            "kind: torchrun\ncheckpoint: {keep_best: {metric: a, goal: max}}",
            "checkpoint",
            "library",
        ),
        ("checkpoint: {keep_best: loss}", "checkpoint.keep_best", "a metric and a goal"),
        ("start_from: {job: a, step: last}", "start_from.step", "such as 2000, or best"),
        ("search: {metric: accuracy, params: {x: [1]}}", "search.goal", "is required"),
        (searching(more="trails: 5"), "search.trails", "did you mean trials?"),
        (searching(more="trials: 1001"), "search.trials", "less than or equal to 1000"),
        (searching(more="early_stopping: {kep: 0.5}"), "search.early_stopping.kep", "keep?"),
        (searching("{}"), "search.params", "at least 1"),
        (searching("{x: 0.1}"), "search.params.x", "must be a list such as"),
        (searching("{x: []}"), "search.params.x", "at least 1"),
        (searching("{x: [0, 1, 0, 5]}"), "search.params.x", "lists 0 twice"),
        (searching("{x: [0,1, 0,5]}"), "search.params.x", "0,1 is ambiguous"),
        (searching("{x: [1,000, 10,500]}"), "search.params.x", "1,000 is ambiguous"),
        (searching("{x: {values: [1,500, 10,500]}}"), "search.params.x.values", "ambiguous"),
        (searching("{x: [.nan]}"), "search.params.x", "not finite"),
        (searching("{x: {min: 0, max: 1}}"), "search.params.x", "max: 1.0 for any number"),
        (searching("{x: {min: 3, max: 1}}"), "search.params.x", "less than max"),
        (searching("{x: {min: 0, max: 0.1, log: true}}"), "search.params.x", "above 0"),
        (searching("{x: {min: 1, max: 9, log: true, step: 2}}"), "search.params.x", "together"),
        (searching("{x: {min: 1, max: 9, step: 10}}"), "search.params.x", "does not suit"),
        (searching("{x: {min: 1, max: 9.5, type: int}}"), "search.params.x", "must be whole"),
        (searching("{x: {min: 1, max: 9, values: [1]}}"), "search.params.x.values", "a list"),
        (searching("{x: {min: 0, max: 0.5}}", "method: grid"), "search", "needs a step"),
        (searching("{x: {min: 0, max: 99999999999}}", "method: grid"), "search", "the limit is"),
        (searching("{a: [1], a.b: [1]}"), "search", "a.b lies inside a"),
        (searching("{a..b: [1]}"), "search", "not the name of a param"),
        ("params: {a: 1}\n" + searching("{a.b: [1]}"), "search", "a is not a mapping"),
    ],
)
def test_mistakes_are_named(text, field, message):
    with pytest.raises(SpecError) as error:
        parse(text)
    (problem,) = error.value.problems
    assert problem.field == field and message in problem.message
