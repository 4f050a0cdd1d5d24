"""What is typed is what runs, or it is refused by its cause."""

import json
import shlex
import subprocess

import pytest
import yaml

from surefoot.jobs.parsing import MAX_SPEC_BYTES, SpecError, dump_spec, parse_spec, revalidate
from surefoot_dashboard.exports import spec_yaml


def parse(text, overrides=()):
    return parse_spec(f"entrypoint: train.py\n{text}", overrides)


def refusal(text, overrides=()):
    with pytest.raises(SpecError) as error:
        parse_spec(text, overrides)
    return str(error.value)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("style", ["", "|\n  ", ">\n  ", ">-\n  ", "\n  "])
@pytest.mark.parametrize("indent", ["  ", "    "])
def test_lines_that_end_in_a_backslash_are_one_command(style, indent, newline):
    lines = ["python train.py \\", "--lr 0.1\\", "--name 'a b' \\ ", "--last"]
    text = f"entrypoint: {style}" + f"\n{indent}".join(lines) + "\nseed: 1\n"
    command = parse_spec(text.replace("\n", newline)).command
    assert command.for_python == ["train.py", "--lr", "0.1", "--name", "a b", "--last"]


@pytest.mark.parametrize(
    "arguments",
    [
        "--a 1 \\\n  --b 2",
        r"--data 'data\train\a.csv' my\ file",
        r"""--sep '|' --if "a > b && c" \; \& --tag a#b""",
        r"""--json '{"a": [1, 2]}' "say \"hi\"" '' x=1""",
        "--text 'two\nlines' --name é",
    ],
)
def test_arguments_are_those_that_a_shell_passes(arguments):
    printed = subprocess.check_output(["sh", "-c", f"printf '%s\\0' {arguments}"], text=True)
    spec = parse_spec(json.dumps({"entrypoint": f"train.py {arguments}"}))
    assert spec.command.arguments == printed.split("\0")[:-1]


@pytest.mark.parametrize(
    ("typed", "for_python", "name"),
    [
        ("python -u train.py -u", "train.py -u", "train"),
        ("python3 -m pkg.train --m 1", "-m pkg.train --m 1", "train"),
        ("python -u -m pkg", "-m pkg", "pkg"),
        ("python -um pkg.fit", "-m pkg.fit", "fit"),
    ],
)
def test_pythons_own_options(typed, for_python, name):
    spec = parse_spec(f"entrypoint: {typed}")
    assert (spec.command.for_python, spec.name) == (shlex.split(for_python), name)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        (r"train.py --data data\train\a.csv", r"backslash in data\train\a.csv; use forward"),
        (r'"train.py --data data\train"', "control character '\\t'"),
        ("train.py > log.txt", "no shell, so >"),
        ("train.py 2>&1", "no shell, so >"),
        ("train.py | tee log.txt", "no shell, so |"),
        ("train.py && python test.py", "no shell, so &"),
        ("train.py; echo done", "no shell, so ;"),
        ("train.py --out $(pwd)", "no shell, so $("),
        ("|\n  python prepare.py\n  python train.py", "second command"),
        ("|\n  train.py --a 1 # why\n", "comment"),
        ("CUDA_VISIBLE_DEVICES=0 python train.py", "put it under env"),
        ("python -O train.py", "only -m, -u and -B"),
        ("python -m pkg/train.py", "-m takes a module's name"),
        ("train.py --lr\xa00.1", "no-break space"),
        ("train.py \u2013lr 0.1", "en dash"),
        ("train.py --name \u201ca b\u201d", "quotation mark"),
    ],
)
def test_what_a_shell_would_read_otherwise_is_refused(typed, message):
    found = refusal(f"entrypoint: {typed}")
    assert found.startswith("entrypoint: ") and message in found


@pytest.mark.parametrize("entrypoint", ["train.py > log.txt", r"train.py --data data\train"])
def test_a_stored_spec_opens_although_a_new_one_is_refused(entrypoint):
    assert revalidate({"entrypoint": entrypoint}).command.for_python == shlex.split(entrypoint)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ('{"dims": [64 128]}', "line 3: Expecting ',' delimiter"),
        ('{"lr": 1} // tuned', "line 3: JSON has no comments"),
        ('{"lr": 1,}', "line 3: "),
        ("{'lr': 1}", "line 3: Expecting property name"),
        ('{"amp": False}', "line 3: Expecting value"),
        ('{"amp":\xa0false}', "no-break space"),
    ],
)
def test_json_is_never_read_again_as_yaml(params, message):
    assert message in refusal(f'{{\n"entrypoint": "train.py",\n"params": {params}\n}}')


def test_numbers_in_json_keep_their_spelling_where_text_is_meant():
    spec = parse_spec(
        '{"entrypoint": "a.py", "name": 1.50, "env": {"PYTHON": 3.10, "N": 1e3},'
        ' "params": {"x": 3.10, "n": 2, "e": 1E3}}'
    )
    assert (spec.name, spec.env) == ("1.50", {"PYTHON": "3.10", "N": "1e3"})
    assert [repr(value) for value in spec.params.values()] == ["3.1", "2", "1000.0"]


@pytest.mark.parametrize(
    "text",
    [
        "params: {amp: false\xa0}",
        "params:\n  amp: false\xa0\n",
        "params:\n  amp: \xa0false\n",
        "params:\n  amp: false\xa0# off\n",
        "params:\n  amp\xa0: false\n",
        "params:\n  n: 10\xa0000\n",
        "env:\n  AMP: 0\xa0\n",
    ],
)
def test_a_pasted_space_is_named(text):
    assert "no-break space" in refusal(f"entrypoint: train.py\n{text}")


def test_a_pasted_space_is_named_in_an_override_and_kept_within_a_text():
    assert "zero width space" in refusal("entrypoint: a.py", ["params.amp=false\u200b"])
    assert parse("params: {a: two\xa0words, b: 'x\xa0'}").params == {
        "a": "two\xa0words",
        "b": "x\xa0",
    }


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("[64,128,256]", [64, 128, 256]),
        ("[0,1,2]", [0, 1, 2]),
        ("[0.9,0.999]", [0.9, 0.999]),
        ("[[1,128], [2,256]]", [[1, 128], [2, 256]]),
        ("['1,000', a b]", ["1,000", "a b"]),
    ],
)
def test_plain_lists_need_no_spaces(typed, value):
    assert parse(f"params: {{x: {typed}}}").params == {"x": value}


@pytest.mark.parametrize(
    ("typed", "message"), [("[64 128]", "put commas between"), ("[1,000]", "ambiguous")]
)
def test_lists_that_would_be_misread(typed, message):
    assert message in refusal(f"entrypoint: a.py\nparams: {{x: {typed}}}")
    assert message in refusal("entrypoint: a.py", [f"params.x={typed}"])


def test_an_override_sets_the_key_that_is_there():
    spec = parse(
        "params: {opt.lr: 0, net: {a.b: {c: 0}}}",
        ["params.opt.lr=1", "params.net.a.b.c=2", "params.new.key=3"],
    )
    assert spec.params == {"opt.lr": 1, "net": {"a.b": {"c": 2}}, "new": {"key": 3}}


def test_overrides_as_a_dict_are_taken_as_they_are():
    spec = parse("workers: 2", {"params.id": "007", "params.on": "no", "workers.max": 4})
    assert (spec.params, str(spec.workers)) == ({"id": "007", "on": "no"}, "2..4")


@pytest.mark.parametrize("letter", ["a", "é", "🙂"])
def test_the_limit_is_in_bytes_and_what_is_accepted_can_be_sent_again(letter):
    def text(count):
        return f"entrypoint: a.py\nparams: {{x: {letter * count}}}"

    room = MAX_SPEC_BYTES - len(dump_spec(parse_spec(text(1))).encode())
    most = 1 + room // len(letter.encode())
    spec = parse_spec(text(most))
    assert parse_spec(text(most).encode()) == spec
    assert parse_spec(dump_spec(spec).encode()) == parse_spec(spec_yaml(spec).encode()) == spec
    assert "larger than 128 KiB" in refusal(text(most + 1))


def test_endless_brackets_are_refused_without_reading_them_all(monkeypatch):
    seen, real = [], yaml.scanner.Scanner.fetch_more_tokens
    monkeypatch.setattr(
        yaml.scanner.Scanner, "fetch_more_tokens", lambda self: seen.append(real(self))
    )
    assert "nested too deeply" in refusal("params: " + "[" * 120_000)
    assert len(seen) < 100
