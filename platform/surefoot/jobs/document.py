"""YAML or JSON text as plain data, read the way people mean it.

PyYAML alone reads `1e-3` as text, `010` as 8, `12:30` as 750 and a repeated key as its last value.
So it only finds the structure here, and this module gives each unquoted scalar its type.
"""

import json
import re
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import yaml

from surefoot.jobs.values import INVISIBLE, MAX_DEPTH, name_of

Path = tuple[str, ...]

MAX_SPEC_BYTES = 128 * 1024

_NULLS = {"", "~", "null", "Null", "NULL"}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WHOLE = r"(?:0|[1-9][0-9]{0,2}(?:_[0-9]{3})+|[1-9][0-9]*)"
_INTEGER = re.compile(rf"[-+]?(?:{_WHOLE}|0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+)")
_FLOAT = re.compile(
    rf"[-+]?(?:{_WHOLE}(?:\.(?:[0-9]+(?:_[0-9]+)*)?)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
)
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|nan)", re.IGNORECASE)
_CORE = "tag:yaml.org,2002:"
_UNTAGGED = "?"
# YAML also takes braces, but nobody who writes YAML starts with a quoted key or such a comment.
_JSON = re.compile(r'\s*(?:\{\s*)?/[/*]|\s*\{\s*"')
# Where it changes the meaning. Between two words it is part of a text.
_STRAY = re.compile(
    rf"(?:^|(?<=[:\s]))[{INVISIBLE}]|[{INVISIBLE}](?=$|[#\s])|(?<=[0-9])[{INVISIBLE}](?=[0-9])"
)


class DocumentError(ValueError):
    def __init__(self, path: Path, message: str, line: int | None = None) -> None:
        named = line is None or f"line {line}" in message
        super().__init__(message if named else f"line {line}: {message}")
        self.path, self.line = path, line


def typed(text: str) -> Any:
    """The value of an unquoted scalar. Dates, times and digits after a leading zero stay text."""
    if text in _NULLS:
        return None
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text, 0) if len(text) < 100 else text
    if _FLOAT.fullmatch(text):
        return float(text)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return text


def is_text(path: Path) -> bool:
    """Whether the field is always a string, even if it reads `3.10`, `007` or `no`."""
    match path:
        case ("start_from", "step"):
            return False
        case ("name" | "entrypoint" | "secrets" | "pip" | "start_from", *_):
            return True
        case ("search", "metric") | ("checkpoint", "keep_best", "metric"):
            return True
        case ("env", _) | ("resources", "accelerator") | ("resources", "labels", _):
            return True
    return False


def refuse_invisible(text: str, path: Path, line: int | None = None) -> None:
    if found := _STRAY.search(text):
        message = f"found {name_of(found[0])}; remove it, or put the value in quotes"
        raise DocumentError(path, message, line)


def load(source: str | bytes, at: Path = ()) -> Any:
    """Parse YAML or JSON. `at` is the path of the spec's field that the text is for."""
    text = _text(source)
    try:
        # JSON is not quite YAML: it may be indented with tabs, and has surrogate escapes.
        if _JSON.match(text):
            data = json.loads(
                text, object_pairs_hook=_unique, parse_int=_Number, parse_float=_Number
            )
            return _with_numbers(data, at)
        node = yaml.compose(text, Loader=_Untyped)
        return None if node is None else _Reader(text).read(node, at)
    except json.JSONDecodeError as error:
        raise DocumentError(at, _explain_json(error), error.lineno) from None
    except RecursionError:
        raise DocumentError(at, "is nested too deeply") from None
    except yaml.MarkedYAMLError as error:
        raise DocumentError(at, *_explain(error, text)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        message = f"line {line} holds a control character; remove it, or save the file as UTF-8"
        raise DocumentError(at, message, line) from None
    except DocumentError:
        raise
    except (ValueError, OverflowError) as error:  # an escape such as "\UFFFFFFFF"
        raise DocumentError(at, f"is not valid YAML: {error}") from None


def lines_of(source: str | bytes, fields: Iterable[str]) -> dict[str, int]:
    """Where fields such as `workers.min` stand; for a missing one, where its section does."""
    try:
        text = _text(source)
        root = yaml.compose(text.replace("\t", " ") if _JSON.match(text) else text, _Untyped)
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError):
        return {}
    return {field: line for field in fields if (line := _line_of(root, field))}


def _line_of(node: yaml.Node | None, field: str) -> int | None:
    entries: list[tuple[str, yaml.Node, yaml.Node]] = []
    if isinstance(node, yaml.MappingNode):
        entries = [(k.value, k, v) for k, v in node.value if isinstance(k, yaml.ScalarNode)]
    elif isinstance(node, yaml.SequenceNode):
        entries = [(str(at), item, item) for at, item in enumerate(node.value)]
    within = [entry for entry in entries if f"{field}.".startswith(f"{entry[0]}.")]
    if not field or not within:
        return None
    name, key, value = max(within, key=lambda entry: len(entry[0]))  # a key may hold dots
    return _line_of(value, field[len(name) + 1 :]) or key.start_mark.line + 1


def _text(source: str | bytes) -> str:
    return (source if isinstance(source, str) else _decoded(source)).removeprefix("\ufeff")


class _Decoder(yaml.reader.Reader):
    def check_printable(self, data: str) -> None:
        """JSON allows more, and YAML is checked as it is read."""


def _decoded(data: bytes) -> str:
    try:
        return _Decoder(data).buffer.removesuffix("\0")
    except yaml.reader.ReaderError as error:
        message = f"byte {error.position} is not valid {error.encoding}; save the file as UTF-8"
        raise DocumentError((), message) from None


class _Number(str):
    """A JSON number, kept as the text that was typed."""


def _with_numbers(value: Any, path: Path) -> Any:
    if len(path) > 2 * MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        return {key: _with_numbers(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item, (*path, str(index))) for index, item in enumerate(value)]
    if isinstance(value, _Number):
        return str(value) if is_text(path) else typed(str(value))
    return value


def _explain_json(error: json.JSONDecodeError) -> str:
    if error.doc.startswith(("//", "/*", "#"), error.pos):
        return f"JSON has no comments ({error.msg}, at column {error.colno})"
    there = error.doc[error.pos : error.pos + 1]
    found = "" if there.isascii() else f", where it has {name_of(there)}"
    return f"{error.msg}, at column {error.colno} of the JSON{found}"


def _explain(error: yaml.MarkedYAMLError, text: str) -> tuple[str, int | None]:
    if found := re.search(r"^ *\xa0|:\xa0", text, re.MULTILINE):  # as pasted from a web page
        line = text.count("\n", 0, found.start()) + 1
        return "found a no-break space; YAML takes only plain spaces here", line
    problem = ", ".join(filter(None, [error.context, error.problem]))
    if "'\\t'" in problem:
        problem = "found a tab; YAML takes only spaces here"
    return problem, error.problem_mark.line + 1 if error.problem_mark else None


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise DocumentError((key,), "is given twice")
        result[key] = value
    return result


class _Untyped(yaml.BaseLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        return _UNTAGGED

    def fetch_flow_collection_start(self, kind: Any) -> None:
        if self.flow_level > 2 * MAX_DEPTH:  # the scanner's time grows with the square of this
            raise RecursionError
        super().fetch_flow_collection_start(kind)


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._room = 2 * MAX_SPEC_BYTES  # for the result, in which aliases are written out

    def read(self, node: yaml.Node, path: Path, depth: int = 0) -> Any:
        self._spend(node)
        if depth > MAX_DEPTH:
            raise DocumentError(path[:2], f"is nested more than {MAX_DEPTH} levels deep")
        if node.tag.removeprefix(_CORE) not in (_UNTAGGED, "str", "int", "float", "bool", "null"):
            raise DocumentError(path, f"has the tag {node.tag}, which a spec cannot use")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            if node.flow_style:
                _refuse_ambiguous(node.value, path)
            return [self.read(n, (*path, str(i)), depth + 1) for i, n in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        if not node.style:
            refuse_invisible(node.value, path, node.start_mark.line + 1)
        if path == ("entrypoint",) and node.style in (None, ">", "'"):
            # Once its lines are folded, a backslash that ended one looks like an escaped space.
            source = self._text[node.start_mark.index : node.end_mark.index]
            if (joined := re.sub(r"[ \t]*\\[ \t]*(?=\r?\n)", "", source)) != source:
                return yaml.load(f"it: {joined}", _Untyped)["it"]
        if node.tag == f"{_CORE}str" or (node.style and node.tag == _UNTAGGED):
            return node.value
        if is_text(path):
            return None if node.value in _NULLS and path[0] != "env" else node.value
        value = typed(node.value)
        return float(value) if node.tag == f"{_CORE}float" and type(value) is int else value

    def _mapping(self, node: yaml.MappingNode, path: Path, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            self._spend(key)
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise DocumentError(path, "a key must be text", line)
            if not key.style:
                refuse_invisible(key.value, path, line)
            if key.value == "<<" and not key.style:
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise DocumentError(path, "only mappings can be merged", line)
                    merged = self.read(source, path, depth) | merged
            elif key.value in own:
                raise DocumentError(
                    (*path, key.value), f"is given twice, again on line {line}", line
                )
            elif node.flow_style and not key.style and _lacks_value(value):
                # {lr:0.1} and {lr: 0,1} would both pass as a key without a value.
                raise DocumentError(
                    (*path, key.value),
                    "has no value; put a space after each colon, and write decimals with a point",
                    line,
                )
            else:
                own[key.value] = self.read(value, (*path, key.value), depth)
        return merged | own

    def _spend(self, node: yaml.Node) -> None:
        self._room -= 1 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if self._room < 0:
            raise DocumentError((), "is too large once its aliases are written out")


def _refuse_ambiguous(items: list[yaml.Node], path: Path) -> None:
    """Refuse a list of numbers with commas missing, or with commas inside a number."""
    plain = [it if isinstance(it, yaml.ScalarNode) and not it.style else None for it in items]
    for item in filter(None, plain):
        words = item.value.split()
        if words[1:] and all(_FLOAT.fullmatch(word) for word in words):
            raise DocumentError(
                path,
                f"put commas between the numbers in {item.value[:40]}, "
                "or quotes around them if they are one text",
                item.start_mark.line + 1,
            )
    pairs = [(left, right) for left, right in pairwise(plain) if left and right]
    gaps = [right.start_mark.index - left.end_mark.index for left, right in pairs]
    spaced = any(
        gap > 1 and left.end_mark.line == right.start_mark.line
        for gap, (left, right) in zip(gaps, pairs, strict=True)
    )
    for gap, (left, right) in zip(gaps, pairs, strict=True):
        both = f"{left.value},{right.value}"
        one_number = re.fullmatch(r"[-+]?[0-9]{1,3},[0-9]{3}(\.[0-9]+)?|-?0,[0-9]+", both)
        if gap == 1 and ((spaced and one_number) or re.fullmatch(r"[-+]?[0-9]+,0[0-9]+", both)):
            raise DocumentError(
                path,
                f"{both[:40]} is ambiguous: it may be one number or two; "
                "write 1000 or 0.5 for one, and put a space after the comma between two",
                left.start_mark.line + 1,
            )


def _lacks_value(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and not node.value
