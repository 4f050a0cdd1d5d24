"""The `search` section of a job spec, which makes it a sweep of many jobs."""

import json
import math
from collections.abc import Mapping
from copy import deepcopy
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from surefoot.jobs.section import Section
from surefoot.jobs.values import MAX_DEPTH, Line, NotBool, any_case, keys_for, plain_data

MAX_TRIALS = 1000
MAX_PARAMS = 64
DEFAULT_TRIALS = 20

Bound = Annotated[float, Field(ge=-1e15, le=1e15), NotBool]
TrialCount = Annotated[int, Field(ge=1, le=MAX_TRIALS), NotBool]


class Range(Section):
    """Numbers from `min` to `max`. They are whole if both ends are written without a point."""

    min: Bound
    max: Bound
    log: bool = False
    step: Annotated[float, Field(ge=1e-15, le=1e15), NotBool] | None = None
    type: Literal["int", "float"] = "float"

    @property
    def size(self) -> float:
        """How many values it holds."""
        if self.step is None and self.type == "float":
            return math.inf
        return int(self._steps) + 1

    @property
    def _steps(self) -> Decimal:
        return (Decimal(str(self.max)) - Decimal(str(self.min))) / Decimal(str(self.step or 1))

    def nth(self, index: int) -> float:
        """In decimal arithmetic, so that the third step of 0.1 is 0.3."""
        value = Decimal(str(self.min)) + index * Decimal(str(self.step or 1))
        return int(value) if self.type == "int" else float(value)

    @model_validator(mode="before")
    @classmethod
    def _type_from_the_ends(cls, value: Any) -> Any:
        if not isinstance(value, dict) or "type" in value:
            return value
        written: list[Any] = [value.get("min"), value.get("max"), value.get("step") or 1]
        if not all(type(number) is int for number in written):
            return value
        if written[1] - written[0] == 1:  # as in a dropout from 0 to 1
            low, high = written[:2]
            raise ValueError(
                f"holds only {low} and {high}; write [{low}, {high}] for those, "
                f"or max: {high}.0 for any number between"
            )
        return {**value, "type": "int"}

    @model_validator(mode="after")
    def _holds_numbers(self) -> Self:
        if self.min >= self.max:
            raise ValueError(f"min ({self.min:g}) must be less than max ({self.max:g})")
        if self.log and self.min <= 0:
            raise ValueError("with log, min must be above 0")
        if self.log and self.step:
            raise ValueError("log and step cannot be used together; list the values")
        if self.type == "int" and any(n % 1 for n in (self.min, self.max, self.step or 1)):
            raise ValueError("with type: int, min, max and step must be whole")
        if self.step and not 1 <= self._steps <= 10**15:
            raise ValueError(f"step ({self.step:g}) does not suit the distance from min to max")
        return self


def _distinct(choices: list[Any]) -> list[Any]:
    seen = set()
    for text in map(canonical, plain_data(choices)):
        if text in seen:
            raise ValueError(f"lists {text[:40]} twice")
        seen.add(text)
    return choices


def canonical(value: Any) -> str:
    """Equal for equal values. Python's own == takes true for 1."""
    return json.dumps(value, sort_keys=True)


def _kind(value: Any) -> str | None:
    if isinstance(value, list | tuple):
        return "[choices]"
    return "[range]" if isinstance(value, dict | Range) else None


Choices = Annotated[list[Any], Field(min_length=1), AfterValidator(_distinct)]
Dimension = Annotated[
    Annotated[Choices, Tag("[choices]")] | Annotated[Range, Tag("[range]")],
    Discriminator(
        _kind,
        custom_error_type="dimension",
        custom_error_message="must be a list such as [64, 128], or a range such as "
        "{min: 1e-5, max: 0.1, log: true}",
    ),
]


def _spelled_out(value: Any) -> Any:
    word = any_case(value)
    return _SPELLINGS.get(word, word) if isinstance(word, str) else value


Goal = Annotated[Literal["minimize", "maximize"], BeforeValidator(_spelled_out)]


class EarlyStopping(Section):
    """Stops a trial whose best value is not within the best `keep` of others' at the same step."""

    after_steps: Annotated[int, Field(ge=0, le=2**53), NotBool] | None = None
    min_trials: TrialCount = 3
    keep: Annotated[float, Field(gt=0, lt=1), NotBool] = 0.5


class Search(Section):
    metric: Annotated[Line, Field(max_length=256)]
    goal: Goal
    params: Annotated[dict[Line, Dimension], Field(min_length=1, max_length=MAX_PARAMS)]
    method: Literal["grid", "random", "tpe"] = "tpe"
    trials: TrialCount | None = None
    parallel: TrialCount = 4
    early_stopping: EarlyStopping | None = None

    @property
    def size(self) -> float:
        """How many different trials there can be."""
        sizes = [len(d) if isinstance(d, list) else d.size for d in self.params.values()]
        return math.prod(map(float, sizes))

    @property
    def total_trials(self) -> int:
        return int(min(self.size, self.trials or (MAX_TRIALS if self.is_grid else DEFAULT_TRIALS)))

    @property
    def is_grid(self) -> bool:
        return self.method == "grid"

    @model_validator(mode="before")
    @classmethod
    def _from_shorthands(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        value = {k: v for k, v in value.items() if v is not None or k not in cls.model_fields}
        if "method" in value:
            value["method"] = _spelled_out(value["method"])
        if isinstance(value.get("early_stopping"), bool):
            value["early_stopping"] = {} if value["early_stopping"] else None
        return value

    @model_validator(mode="after")
    def _can_be_carried_out(self) -> Self:
        for name, dimension in self.params.items():
            if self.is_grid and isinstance(dimension, Range) and dimension.size == math.inf:
                raise ValueError(f"a grid needs a step for the range of {name}, or a list")
            if inner := [other for other in self.params if other.startswith(f"{name}.")]:
                raise ValueError(f"{inner[0]} lies inside {name}; search one of the two")
        if self.is_grid and self.size > MAX_TRIALS:
            raise ValueError(
                f"the grid has {self.size:.6g} points, and the limit is {MAX_TRIALS}; "
                "use fewer values, or method: tpe"
            )
        return self


_SPELLINGS = {"min": "minimize", "minimise": "minimize", "max": "maximize", "maximise": "maximize"}


def with_values(params: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A dotted name reaches into nested params, unless a param has that very name."""
    result = deepcopy(dict(params))
    for name, value in values.items():
        *path, last = keys_for(params, name.split("."))
        if len(path) >= MAX_DEPTH or not all([*path, last]):
            raise ValueError(f"{name[:80]} is not the name of a param")
        section = result
        for part in path:
            section = section.setdefault(part, {})
            if not isinstance(section, dict):
                raise ValueError(f"cannot set {name[:80]}, since the param {part} is not a mapping")
        section[last] = value
    plain_data(result)
    return result
