"""Changes to a spec by a dotted key, as `--set` makes them."""

from collections.abc import Mapping, Sequence
from typing import Any

from surefoot.jobs import document
from surefoot.jobs.spec import Workers
from surefoot.jobs.values import keys_for

# Texts of the form key=value, which are read as in a spec; or keys with their values.
Overrides = Sequence[str] | Mapping[str, Any]

_SHORTHANDS = {"start_from": "job", "sync": "method"}
_FREE_KEYS = (("env",), ("resources", "labels"))  # which may hold dots


def apply(overrides: Overrides, data: dict[str, Any]) -> None:
    if isinstance(overrides, Mapping):
        for key, value in overrides.items():
            _set(data, _path(str(key), key), value)
        return
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = override.partition("=")
        path = _path(key if equals else "", override)
        _set(data, path, _value(path, text))


def _path(key: str, given: str) -> document.Path:
    path = tuple(key.strip().split("."))
    if not all(path):
        raise document.DocumentError(("--set",), f"{given[:80]!r} is not of the form key=value")
    for free in _FREE_KEYS:
        if path[: len(free)] == free and len(path) > len(free):
            return (*free, ".".join(path[len(free) :]))
    return path


def _value(path: document.Path, text: str) -> Any:
    if document.is_text(path) and path[0] in ("env", "name", "entrypoint"):
        return text
    if text.startswith(("[", "{", '"', "'")):
        return document.load(text, at=path)
    document.refuse_invisible(text, path)
    value = document.typed(text.strip())
    is_word = isinstance(value, str) or (document.is_text(path) and value is not None)
    return text if is_word else value


def _set(data: dict[str, Any], path: document.Path, value: Any) -> None:
    if path[0] == "workers" and "workers" in data:
        data["workers"] = Workers.spelled_out(data["workers"])
    if path[0] in _SHORTHANDS and isinstance(data.get(path[0]), str):
        data[path[0]] = {_SHORTHANDS[path[0]]: data[path[0]]}
    *sections, last = keys_for(data, path)
    for depth, name in enumerate(sections, start=1):
        section = {} if data.get(name) is None else data[name]
        if not isinstance(section, dict):
            raise document.DocumentError(path, f"{'.'.join(sections[:depth])} is not a mapping")
        data[name] = dict(section)  # a copy, since it may be the caller's
        data = data[name]
    data[last] = value
