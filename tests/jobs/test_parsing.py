import json

import pytest
import yaml

from surefoot.jobs.parsing import MAX_SPEC_BYTES, SpecError, dump_spec, parse_spec

FULL = """\
name: fashion
entrypoint: train.py --width 256 --title 'two words'   # a comment
workers: {min: 1, max: 4}
resources: {gpu: 1, cpu: 2.5, accelerator: H100, labels: {ray.io/zone: 1}}
params: {lr: 1e-3, tiny: 1.0e-30, note: "naïve 🙂", layers: [1, 2], id: "12"}
env: {PYTHON: 3.10}
secrets: [HF_TOKEN]
pip: [transformers>=4]
start_from: {job: fashion, only: [model]}
timeout: 48h
seed: 7
exact: true
priority: -1
checkpoint: {every: 90s, keep: 2}
heartbeat_timeout: 10s
"""


def parse(text, *overrides):
    return parse_spec(f"entrypoint: train.py\n{text}", overrides)


def test_every_field():
    spec = parse_spec(FULL)
    assert spec.command.for_python == ["train.py", "--width", "256", "--title", "two words"]
    assert (spec.workers.min, spec.workers.max, spec.resources.threads) == (1, 4, 2)
    assert spec.resources.labels == {"ray.io/zone": "1"}
    assert (spec.timeout, spec.checkpoint.every, spec.checkpoint.keep) == (48 * 3600, 90, 2)
    assert (spec.start_from.job, spec.start_from.only) == ("fashion", ["model"])
    assert (spec.seed, spec.exact, spec.priority) == (7, True, -1)


def test_defaults_also_fill_empty_sections():
    spec = parse("params:\nenv:\nworkers:\ncheckpoint:\nname:\npip:\nresources:\n")
    assert spec == parse("")
    assert (spec.name, spec.kind, str(spec.workers), spec.timeout) == (
        "train",
        "surefoot",
        "1",
        None,
    )
    assert (spec.resources.gpu, spec.resources.cpu, spec.resources.threads) == (None, None, 1)
    assert (spec.checkpoint.every, spec.heartbeat_timeout, spec.step_timeout) == (60, 10, 300)


@pytest.mark.parametrize(
    "text", [FULL, "entrypoint: a.py", "entrypoint: a.py\ncheckpoint: {every_steps: 5}"]
)
def test_a_dumped_spec_parses_back_to_itself(text):
    spec = parse_spec(text)
    assert parse_spec(dump_spec(spec)) == spec
    assert parse_spec(yaml.safe_dump(spec.model_dump(mode="json"))) == spec
    assert parse_spec(json.dumps(spec.model_dump(mode="json"), indent="\t")) == spec


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_encodings_and_windows_line_endings(encoding):
    text = "\ufeff" * (encoding == "utf-16-be") + FULL.replace("\n", "\r\n")
    assert parse_spec(text.encode(encoding)) == parse_spec(FULL)


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("1e-3", 0.001),
        ("3E+4", 30000.0),
        (".5", 0.5),
        ("1_000", 1000),
        ("0x10", 16),
        ("-0", 0),
        ("no", False),
        ("On", True),
        ("'no'", "no"),
        ("'1e-3'", "1e-3"),
        ("!!str 5", "5"),
        ("~", None),
        ("010", "010"),
        ("2024_01_15", "2024_01_15"),
        ("2024-01-15", "2024-01-15"),
        ("12:30", "12:30"),
        ("1.2.3", "1.2.3"),
        ("{on: 1, 2: x}", {"on": 1, "2": "x"}),
    ],
)
def test_params_mean_what_was_typed(typed, value):
    found = parse(f"params:\n  x: {typed}").params["x"]
    assert (found, type(found)) == (value, type(value))


def test_text_fields_keep_their_spelling():
    spec = parse("name: 007\nenv:\n  A: 3.10\n  B: no\n  C: 1e3\n  D:\n  ON: 010")
    assert spec.name == "007"
    assert spec.env == {"A": "3.10", "B": "no", "C": "1e3", "D": "", "ON": "010"}
    assert parse_spec('{"entrypoint": "a.py", "env": {"N": 4}}').env == {"N": "4"}


@pytest.mark.parametrize(
    ("typed", "expected"),
    [("2", "2"), ("1..4", "1..4"), ("1:4", "1..4"), ("{min: 3}", "3"), ("{max: 3}", "1..3")],
)
def test_worker_shorthands(typed, expected):
    assert str(parse(f"workers: {typed}").workers) == expected


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [("90", 90), ("1h30m", 5400), ("1.5 hours", 5400), ("2d", 172800), ("never", None)],
)
def test_durations(typed, seconds):
    assert parse(f"timeout: {typed}").timeout == seconds


def test_every_steps_alone_turns_the_timer_off():
    assert parse("checkpoint: {every_steps: 500}").checkpoint.every is None
    assert parse("checkpoint: {every_steps: 500, every: 5m}").checkpoint.every == 300


def test_anchors_and_merges():
    spec = parse("params:\n  a: &base {lr: 1, wd: 2}\n  b: {<<: *base, lr: 3}")
    assert spec.params["b"] == {"lr": 3, "wd": 2}


def test_entrypoint_as_typed_in_a_shell():
    spec = parse_spec("entrypoint: |\n  python3 ./src/train.py \\\n    --x 1\n")
    assert spec.command.for_python == ["src/train.py", "--x", "1"]


def test_overrides():
    spec = parse(
        "workers: 2..3\nparams: {opt: {lr: 1, wd: 2}}",
        *("workers.max=8", "params.opt.lr=3e-4", "params.dims=[1, 2]", "params.note=a: b=c"),
        *("env.V=3.10", "name=1e5", "resources.labels.ray.io/zone=b", "timeout=1h"),
    )
    assert spec.params == {"opt": {"lr": 3e-4, "wd": 2}, "dims": [1, 2], "note": "a: b=c"}
    assert (str(spec.workers), spec.env, spec.name) == ("2..8", {"V": "3.10"}, "1e5")
    assert (spec.resources.labels, spec.timeout) == ({"ray.io/zone": "b"}, 3600)


BOMB = "params:\n  a0: &a0 [x, x]\n" + "".join(
    f"  a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
MISTAKES = [
    ("worker: 2", "worker: unknown key; did you mean workers?"),
    ("resources: {gpus: 1}", "resources.gpus: unknown key; did you mean gpu?"),
    ("gpus: 1", "did you mean resources.gpu?"),
    ("lr: 1", "go under params"),
    ("workers: 4..1", "workers: min (4) is more than max (1)"),
    ("workers: yes", "workers.min: must be a number"),
    ("workers: 1.5", "workers.min"),
    ("resources: {gpu: 0.5}", "resources.gpu"),
    ("resources: {cpu: .nan}", "resources.cpu"),
    ("timeout: 12:30", "timeout: '12:30' is not a duration"),
    ("heartbeat_timeout: 0", "heartbeat_timeout: must be greater than 0"),
    (f"seed: {'9' * 5000}", "seed"),
    (f"params: {{n: {2**70}}}", "params: n does not fit"),
    ("params: {clip: .inf}", "params: clip is not finite"),
    ("params: {lr: 0,1}", "decimals with a point"),
    ("params: {lr:0.1}", "space after each colon"),
    ('params: {a: "\\0"}', "params: holds a NUL"),
    ('params: {"\\ud800": 1}', "params"),
    ('"\\ud800": 1', "spec"),
    ("name: a\0b", "line 2 holds a control character"),
    ('name: "a\\nb"', "name: must be one line"),
    ("seed: 1\nseed: 2", "seed: is given twice, again on line 3"),
    ("params:\n\tlr: 1", "line 3: found a tab"),
    ("seed:\xa01\nexact: true", "line 2: found a no-break space"),
    ("env: [A=1]", "env: must be a mapping"),
    ("env: {A: 1}\nsecrets: [A]", "secrets: A is also under env"),
    ("params: {a: !!python/object/apply:os.getcwd []}", "params.a: has the tag"),
    ("params: &p {a: *p}", "nested"),
    (f"params: {'[' * 5000}", "nested"),
    (BOMB, "aliases"),
    ("#" * MAX_SPEC_BYTES, "larger than 128 KiB"),
    ("---\nseed: 1", "single document"),
]


@pytest.mark.parametrize(("text", "message"), MISTAKES, ids=[m for _, m in MISTAKES])
def test_mistakes_are_named(text, message):
    with pytest.raises(SpecError) as error:
        parse(text)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "entrypoint: is required"),
        ("- a", "spec: must be a mapping"),
        ("entrypoint: ../a.py", "inside the uploaded code"),
        ("entrypoint: /a.py", "inside the uploaded code"),
        ("entrypoint: src\\a.py", "forward slashes"),
        ("entrypoint: bash run.sh", "must start with a .py script"),
        ("entrypoint: a.py 'open", "entrypoint: No closing quotation"),
        ('{"entrypoint": "a.py", "seed": 1, "seed": 2}', "seed: is given twice"),
        ('{"entrypoint": "a.py", "params": {"x": NaN}}', "x is not finite"),
        (b"entrypoint: caf\xe9.py", "save the file as UTF-8"),
    ],
)
def test_bad_documents(text, message):
    with pytest.raises(SpecError) as error:
        parse_spec(text)
    assert message in str(error.value)


def test_all_problems_come_at_once():
    with pytest.raises(SpecError) as error:
        parse("seed: x\nexact: maybe", "priorty=1")
    assert [field for field, _ in error.value.problems] == ["seed", "exact", "priorty"]


@pytest.mark.parametrize("override", ["lr", "=1", "a..b=1", "seed.x=1"])
def test_bad_overrides(override):
    with pytest.raises(SpecError):
        parse("seed: 1", override)
