"""From the text of a job spec to a `JobSpec`, or to an error that names each bad field."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import ValidationError

from surefoot.jobs import document
from surefoot.jobs.methods import Scaling, Sync
from surefoot.jobs.search import EarlyStopping, Range, Search
from surefoot.jobs.section import Section
from surefoot.jobs.spec import CheckpointPolicy, JobSpec, Resources, StartFrom, Workers

MAX_SPEC_BYTES = 128 * 1024
_MOST_PROBLEMS = 20
_SHORTHANDS = {"start_from": "job", "sync": "method"}
_SECTIONS: dict[document.Path, type[Section]] = {
    (): JobSpec,
    ("workers",): Workers,
    ("resources",): Resources,
    ("start_from",): StartFrom,
    ("checkpoint",): CheckpointPolicy,
    ("scaling",): Scaling,
    ("sync",): Sync,
    ("search",): Search,
    ("search", "early_stopping"): EarlyStopping,
}
_NOT_KEYS = ("[key]", "[choices]", "[range]")  # what pydantic adds to the path of an error


class Problem(NamedTuple):
    field: str  # such as "workers.min"; "spec" for the text as a whole
    message: str


class SpecError(ValueError):
    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        # What is quoted from the input may hold half a surrogate pair, which cannot be sent on.
        self.problems = [
            Problem(*(part.encode(errors="replace").decode() for part in problem))
            for problem in problems
        ]

    def __str__(self) -> str:
        return "\n".join(f"{field}: {message}" for field, message in self.problems)


def parse_spec(text: str | bytes, overrides: Sequence[str] = ()) -> JobSpec:
    """Read YAML or JSON. Each override is `key=value` or `section.key=value`."""
    if len(text) > MAX_SPEC_BYTES:
        raise SpecError(Problem("spec", f"is larger than {MAX_SPEC_BYTES // 1024} KiB"))
    try:
        if isinstance(text, bytes):
            text = text.decode(json.detect_encoding(text))
        data = document.load(text.removeprefix("\ufeff"), _is_text, 2 * MAX_SPEC_BYTES)
        if not isinstance(data, dict | None):
            raise SpecError(Problem("spec", "must be a mapping, such as `entrypoint: train.py`"))
    except UnicodeDecodeError as error:
        message = f"byte {error.start} is not valid {error.encoding}; save the file as UTF-8"
        raise SpecError(Problem("spec", message)) from None
    except document.DocumentError as error:
        raise SpecError(Problem(_field(error.path), str(error))) from None
    return validate_spec(data or {}, overrides)


def validate_spec(data: Mapping[str, Any], overrides: Sequence[str] = ()) -> JobSpec:
    """Overrides come before defaults, some of which depend on what else is given."""
    data = dict(data)
    try:
        for override in overrides:
            _apply(override, data)
        return JobSpec.model_validate(data)
    except document.DocumentError as error:
        raise SpecError(Problem(_field(error.path), str(error))) from None
    except ValidationError as error:
        raise SpecError(*describe(error.errors())) from None


def dump_spec(spec: JobSpec) -> str:
    """Text that `parse_spec` reads back as the same spec."""
    return json.dumps(spec.model_dump(mode="json"), ensure_ascii=False, separators=(",", ":"))


def describe(errors: Sequence[Mapping[str, Any]]) -> list[Problem]:
    """Pydantic's errors about a spec or a part of one, in words for its author."""
    problems = []
    for error in [e for e in errors if e["type"] != "default_factory_not_called"][:_MOST_PROBLEMS]:
        path = tuple(str(part) for part in error["loc"] if part not in _NOT_KEYS)
        message = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
        if error["type"] == "extra_forbidden":
            message = _unknown_key(path)
        elif error["type"] == "missing":
            message = "is required"
        elif error["type"] in ("model_type", "model_attributes_type", "dict_type"):
            message = "must be a mapping of keys to values"
        problems.append(Problem(_field(path), message))
    return problems


def _unknown_key(path: document.Path) -> str:
    section, key = _SECTIONS.get(path[:-1], Range), path[-1][:100]
    if nearest := section.nearest_key(key):
        return f"unknown key; did you mean {nearest}?"
    if section is Range:
        return "unknown key; write a list, or a range with min, max, log, step and type"
    for place, other in _SECTIONS.items():
        for name in (key, key.removesuffix("s")):
            if name in other.model_fields:
                return f"unknown key; did you mean {'.'.join((*place, name))}?"
    hint = "" if path[:-1] else "; a script's own settings go under params"
    return f"unknown key; the known ones are {', '.join(section.model_fields)}{hint}"


def _field(path: document.Path) -> str:
    return ".".join(path)[:200] or "spec"


def _is_text(path: document.Path) -> bool:
    """Where `3.10`, `007` and `no` are text, whatever they look like."""
    match path:
        case ("name" | "entrypoint" | "secrets" | "pip" | "start_from", *_):
            return True
        case ("search", "metric"):
            return True
        case ("env", _) | ("resources", "accelerator") | ("resources", "labels", _):
            return True
    return False


def _apply(override: str, data: dict[str, Any]) -> None:
    key, equals, text = override.partition("=")
    path = tuple(key.strip().split("."))
    if not equals or not all(path):
        raise SpecError(Problem("--set", f"{override[:80]!r} is not of the form key=value"))
    for free in (("env",), ("resources", "labels")):  # whose keys may hold dots
        if path[: len(free)] == free and len(path) > len(free):
            path = (*free, ".".join(path[len(free) :]))

    value: Any
    if _is_text(path) and path[0] in ("env", "name", "entrypoint"):
        value = text
    elif text.startswith(("[", "{", '"', "'")):
        value = document.load(text, _is_text, MAX_SPEC_BYTES, at=path)
    elif _is_text(path) and document.typed(text) is not None:
        value = text
    else:
        value = document.typed(text)

    if path[0] == "workers" and "workers" in data:
        data["workers"] = Workers.spelled_out(data["workers"])
    if path[0] in _SHORTHANDS and isinstance(data.get(path[0]), str):
        data[path[0]] = {_SHORTHANDS[path[0]]: data[path[0]]}
    for depth, name in enumerate(path[:-1], start=1):
        section = {} if data.get(name) is None else data[name]
        if not isinstance(section, dict):
            raise SpecError(Problem(_field(path), f"{_field(path[:depth])} is not a mapping"))
        data[name] = dict(section)  # a copy, since it may be the caller's
        data = data[name]
    data[path[-1]] = value
