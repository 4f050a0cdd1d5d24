"""From the text of a job spec to a `JobSpec`, or to an error that names each bad field."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import ValidationError

from surefoot.credentials import MASK, passwords_in
from surefoot.jobs import arguments, document, entrypoint
from surefoot.jobs.document import MAX_SPEC_BYTES
from surefoot.jobs.methods import Scaling, Sync
from surefoot.jobs.overrides import Overrides, apply
from surefoot.jobs.search import EarlyStopping, Range, Search, with_values
from surefoot.jobs.section import Section
from surefoot.jobs.spec import (
    CheckpointPolicy,
    JobSpec,
    KeepBest,
    Resources,
    StartFrom,
    TrainerSettings,
    Workers,
)
from surefoot.text import valid_unicode

_MAX_PROBLEMS = 20
_SECTIONS: dict[document.Path, type[Section]] = {
    (): JobSpec,
    ("trainer",): TrainerSettings,
    ("workers",): Workers,
    ("resources",): Resources,
    ("start_from",): StartFrom,
    ("checkpoint",): CheckpointPolicy,
    ("checkpoint", "keep_best"): KeepBest,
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
        self.problems = [Problem(*map(valid_unicode, problem)) for problem in problems]
        self.lines: dict[str, int] = {}  # by field: where in the spec's text, counted from 1

    def __str__(self) -> str:
        return "\n".join(f"{field}: {message}" for field, message in self.problems)


def parse_spec(text: str | bytes, overrides: Overrides = ()) -> JobSpec:
    """Read YAML or JSON."""
    _check_size(text)
    try:
        data = document.load(text)
    except document.DocumentError as error:
        refusal = SpecError(Problem(field := _field(error.path), str(error)))
        refusal.lines = {field: error.line} if error.line else {}
        raise refusal from None
    if not isinstance(data, dict | None):
        raise SpecError(Problem("spec", "must be a mapping, such as `entrypoint: train.py`"))
    return validate_spec(data or {}, overrides)


def validate_spec(data: Mapping[str, Any], overrides: Overrides = ()) -> JobSpec:
    """For a new job. Overrides come before defaults, some of which depend on what else is given."""
    data = dict(data)
    try:
        apply(overrides, data)
    except document.DocumentError as error:
        raise SpecError(Problem(_field(error.path), str(error))) from None
    spec = revalidate(data)
    try:
        entrypoint.check(spec.entrypoint)
        _check_references(spec)
    except ValueError as error:
        raise SpecError(Problem("entrypoint", str(error))) from None
    _refuse_masks(spec)
    return spec


def _check_references(spec: JobSpec) -> None:
    searched = spec.search.model_dump()["params"] if spec.search else {}
    known = with_values(spec.params, searched)
    for name in arguments.params_in(spec.command.arguments):
        try:
            arguments.value_of(known, name)
        except KeyError:
            raise ValueError(f"uses ${{params.{name}}}, but params has no {name}") from None


def revalidate(data: Mapping[str, Any]) -> JobSpec:
    """For a spec that the server has changed, without the rules on how a new one is typed."""
    try:
        spec = JobSpec.model_validate(data)
    except ValidationError as error:
        raise SpecError(*describe(error.errors())) from None
    _check_size(dump_spec(spec), " once its defaults are written out")
    return spec


def _check_size(text: str | bytes, when: str = "") -> None:
    if len(text if isinstance(text, bytes) else valid_unicode(text).encode()) > MAX_SPEC_BYTES:
        raise SpecError(Problem("spec", f"is larger than {MAX_SPEC_BYTES // 1024} KiB{when}"))


def _refuse_masks(spec: JobSpec) -> None:
    """A spec that the server has shown may lack its credentials."""
    fields = [f"env.{name}" for name, value in spec.env.items() if value == MASK]
    for name, value in spec.model_dump(mode="json").items():
        fields += [name] * (MASK in passwords_in(json.dumps(value)))
    if fields:
        message = f"holds {MASK} in place of a value that was hidden; put the value back"
        raise SpecError(*(Problem(field, message) for field in fields[:_MAX_PROBLEMS]))


def dump_spec(spec: JobSpec) -> str:
    """Text that `parse_spec` reads back as the same spec."""
    return json.dumps(spec.model_dump(mode="json"), ensure_ascii=False, separators=(",", ":"))


def describe(errors: Sequence[Mapping[str, Any]]) -> list[Problem]:
    """Pydantic's errors about a spec or a part of one, in words for its author."""
    problems = []
    for error in [e for e in errors if e["type"] != "default_factory_not_called"][:_MAX_PROBLEMS]:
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
