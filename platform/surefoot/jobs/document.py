"""YAML or JSON text as plain data, read the way people mean it.

PyYAML alone reads `1e-3` as text, `010` as 8, `12:30` as 750 and a repeated key as its last value.
So it only finds the structure here, and this module gives each unquoted scalar its type.
"""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

import yaml

from surefoot.jobs.values import MAX_DEPTH

Path = tuple[str, ...]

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


class DocumentError(ValueError):
    def __init__(self, path: Path, message: str) -> None:
        super().__init__(message)
        self.path = path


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


def load(text: str, is_text: Callable[[Path], bool], limit: int, at: Path = ()) -> Any:
    """Scalars at paths for which `is_text` holds are kept as they were typed.

    `limit` bounds the size of the result, in which aliases are written out.
    """
    try:
        try:
            # JSON is not quite YAML: it may be indented with tabs, and it escapes emoji in halves.
            if text.lstrip().startswith("{"):
                return json.loads(text, object_pairs_hook=_unique, parse_int=typed)
        except json.JSONDecodeError as error:
            if text.startswith(("//", "/*"), error.pos):  # YAML would read it as part of a value
                raise DocumentError(at, f"line {error.lineno}: JSON has no comments") from None
        node = yaml.compose(text, Loader=_Untyped)
        return None if node is None else _Reader(is_text, limit).read(node, at)
    except RecursionError:
        raise DocumentError(at, "is nested too deeply") from None
    except yaml.MarkedYAMLError as error:
        raise DocumentError(at, _explain(error, text)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise DocumentError(at, f"line {line} holds a control character") from None
    except DocumentError:
        raise
    except (ValueError, OverflowError) as error:  # an escape such as "\UFFFFFFFF"
        raise DocumentError(at, f"is not valid YAML: {error}") from None


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    if found := re.search(r"^ *\xa0|:\xa0", text, re.MULTILINE):  # as pasted from a web page
        line = text.count("\n", 0, found.start()) + 1
        return f"line {line}: found a no-break space; YAML takes only plain spaces here"
    problem = ", ".join(filter(None, [error.context, error.problem]))
    if "'\\t'" in problem:
        problem = "found a tab; YAML takes only spaces here"
    return f"line {error.problem_mark.line + 1}: {problem}" if error.problem_mark else problem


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


class _Reader:
    def __init__(self, is_text: Callable[[Path], bool], limit: int) -> None:
        self._is_text = is_text
        self._room = limit

    def read(self, node: yaml.Node, path: Path, depth: int = 0) -> Any:
        self._spend(node)
        if depth > MAX_DEPTH:
            raise DocumentError(path[:2], f"is nested more than {MAX_DEPTH} levels deep")
        if node.tag.removeprefix(_CORE) not in (_UNTAGGED, "str", "int", "float", "bool", "null"):
            raise DocumentError(path, f"has the tag {node.tag}, which a spec cannot use")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.read(n, (*path, str(i)), depth + 1) for i, n in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        if node.tag == f"{_CORE}str" or (node.style and node.tag == _UNTAGGED):
            return node.value
        if self._is_text(path):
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
                raise DocumentError(path, f"line {line}: a key must be text")
            if key.value == "<<" and not key.style:
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise DocumentError(path, f"line {line}: only mappings can be merged")
                    merged = self.read(source, path, depth) | merged
            elif key.value in own:
                raise DocumentError((*path, key.value), f"is given twice, again on line {line}")
            elif node.flow_style and not key.style and _lacks_value(value):
                # {lr:0.1} and {lr: 0,1} would both pass as a key without a value.
                raise DocumentError(
                    (*path, key.value),
                    f"line {line}: has no value; put a space after each colon, "
                    "and write decimals with a point",
                )
            else:
                own[key.value] = self.read(value, (*path, key.value), depth)
        return merged | own

    def _spend(self, node: yaml.Node) -> None:
        self._room -= 1 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if self._room < 0:
            raise DocumentError((), "is too large once its aliases are written out")


def _lacks_value(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and not node.value
