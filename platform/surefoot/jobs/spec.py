"""What a job asks for. `surefoot.jobs.parsing` reads one from YAML or JSON."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from surefoot import credentials
from surefoot.jobs.entrypoint import Entrypoint
from surefoot.jobs.methods import Scaling, Shard, Sync, conflict
from surefoot.jobs.search import Goal, Search, with_values
from surefoot.jobs.section import Section
from surefoot.jobs.values import (
    AnyCase,
    Bytes,
    Line,
    NotBool,
    OffIsNone,
    OneOrMore,
    Params,
    Seconds,
    SecondsOrOff,
    Text,
    Variable,
    any_case,
)

MAX_WORKERS = 100_000

WorkerCount = Annotated[int, Field(ge=1, le=MAX_WORKERS), NotBool]
Priority = Annotated[int, Field(ge=-1_000_000, le=1_000_000), NotBool]


class Workers(Section):
    """Also written as one number, or as a range such as `1..4`."""

    min: WorkerCount = 1
    max: WorkerCount = 1

    @staticmethod
    def spelled_out(value: Any) -> Any:
        if isinstance(value, str):
            found = re.fullmatch(r"([0-9]{1,9})(?: *(?:\.\.|-|:) *([0-9]{1,9}))?", value.strip())
            if found:
                return {"min": int(found[1]), "max": int(found[2] or found[1])}
        elif isinstance(value, int | float):
            return {"min": value, "max": value}
        return value

    @model_validator(mode="before")
    @classmethod
    def _from_shorthand(cls, value: Any) -> Any:
        value = cls.spelled_out(value)
        if not isinstance(value, dict | Workers):
            raise ValueError("write a number, a range such as 1..4, or {min: 1, max: 4}")
        if isinstance(value, dict) and "min" in value:
            return {"max": value["min"], **value}
        return value

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is more than max ({self.max})")
        return self

    def __str__(self) -> str:
        return str(self.min) if self.min == self.max else f"{self.min}..{self.max}"


class Resources(Section):
    """What each worker holds. The server fills in `gpu` and `cpu` where they are left out."""

    gpu: Annotated[int, Field(ge=0, le=64), NotBool] | None = None
    cpu: Annotated[float, Field(ge=0.01, le=4096), NotBool] | None = None
    accelerator: Line | None = None
    labels: dict[Line, Text] = Field(default={})

    @property
    def threads(self) -> int:
        return max(1, math.floor(self.cpu or 1))


class StartFrom(Section):
    """Without `only`: all state and the data position. Also written as just the job."""

    job: Line
    only: Annotated[OneOrMore[Line], Field(min_length=1)] | None = None
    step: Annotated[int, Field(ge=0, le=2**53), NotBool] | Literal["best"] | None = None
    settings: Annotated[Literal["new", "saved"] | None, AnyCase] = None

    @field_validator("step", mode="wrap")
    @classmethod
    def _one_message(cls, value: Any, validate: Any) -> Any:
        try:
            return validate(any_case(value))
        except ValueError:
            raise ValueError("write a checkpoint's step, such as 2000, or best") from None

    @model_validator(mode="before")
    @classmethod
    def _from_shorthand(cls, value: Any) -> Any:
        return {"job": value} if isinstance(value, str) else value


class KeepBest(Section):
    metric: Annotated[Line, Field(max_length=256)]
    goal: Goal

    @model_validator(mode="before")
    @classmethod
    def _is_a_section(cls, value: Any) -> Any:
        if not isinstance(value, dict | KeepBest):
            raise ValueError("write a metric and a goal, such as {metric: loss, goal: minimize}")
        return value

    def prefers(self, value: float, best: float | None) -> bool:
        better = best is None or (value < best if self.goal == "minimize" else value > best)
        return better and math.isfinite(value)


class CheckpointPolicy(Section):
    every: SecondsOrOff = 60.0
    every_steps: Annotated[int, Field(ge=1, le=2**53), NotBool] | None = None
    keep: Annotated[int, Field(ge=1, le=1_000_000), NotBool] = 3
    keep_best: KeepBest | None = None

    @model_validator(mode="before")
    @classmethod
    def _steps_replace_the_timer(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("every_steps") is not None:
            return {"every": None, **value}
        return value


class TrainerSettings(Section):
    """`devices` is how many the script's recipe was written for."""

    devices: Annotated[int, Field(ge=1, le=MAX_WORKERS), NotBool] = 1


class JobSpec(Section):
    """Durations are in seconds."""

    entrypoint: Text
    name: Annotated[Line, Field(max_length=200)] = Field(
        default_factory=lambda valid: _default_name(valid.get("entrypoint", "job"))
    )
    kind: Literal["surefoot", "trainer", "torchrun"] = "surefoot"
    trainer: TrainerSettings | None = None
    workers: Workers = Workers()
    workers_per_node: WorkerCount | None = None
    resources: Resources = Resources()
    params: Params = Field(default={})
    env: dict[Variable, Text] = Field(default={})
    secrets: OneOrMore[Variable] = Field(default=[])
    pip: OneOrMore[Line] = Field(default=[])
    start_from: StartFrom | None = None
    timeout: SecondsOrOff = None
    seed: Annotated[int, Field(ge=0, le=2**63 - 1), NotBool] = 0
    exact: bool = False
    priority: Priority = 0
    checkpoint: CheckpointPolicy = CheckpointPolicy()
    heartbeat_timeout: Seconds = 10.0
    step_timeout: Seconds = 300.0
    scaling: Scaling | None = None
    sync: Sync = Sync()
    compress: Annotated[Literal["bf16"] | None, AnyCase, OffIsNone] = None
    shard: Annotated[Shard | None, OffIsNone] = None
    memory_limit: Annotated[Bytes | None, OffIsNone] = None
    balance: bool = True
    search: Search | None = None

    @property
    def command(self) -> Entrypoint:
        return Entrypoint.parse(self.entrypoint)

    @property
    def credentials(self) -> list[str]:
        """The credentials that the spec itself holds: under `env`, or in a URL."""
        elsewhere = self.model_dump_json(include={"entrypoint", "pip", "params"})
        return credentials.in_environment(self.env) + credentials.in_variable("", elsewhere)

    @model_validator(mode="before")
    @classmethod
    def _empty_sections_take_defaults(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {k: v for k, v in value.items() if v is not None or k not in cls.model_fields}

    @field_validator("entrypoint")
    @classmethod
    def _names_a_script(cls, entrypoint: str) -> str:
        Entrypoint.parse(entrypoint)
        return entrypoint.strip()

    @field_validator("secrets")
    @classmethod
    def _not_also_in_env(cls, names: list[str], info: Any) -> list[str]:
        if both := sorted(set(names) & set(info.data.get("env", ()))):
            raise ValueError(f"{', '.join(both)} is also under env; keep one of the two")
        return list(dict.fromkeys(names))

    @field_validator(
        "trainer",
        "workers_per_node",
        "start_from",
        "exact",
        "scaling",
        "sync",
        "compress",
        "shard",
        "memory_limit",
        "search",
    )
    @classmethod
    def _fits_the_keys_above(cls, value: Any, info: Any) -> Any:
        if why := conflict(info.field_name, value, info.data):
            raise ValueError(why)
        return value

    @field_validator("checkpoint")
    @classmethod
    def _best_needs_the_library(cls, policy: CheckpointPolicy, info: Any) -> CheckpointPolicy:
        if why := conflict("keep_best", policy.keep_best, info.data):
            raise ValueError(f"keep_best {why}")
        return policy

    @field_validator("search")
    @classmethod
    def _reaches_the_params(cls, search: Search | None, info: Any) -> Search | None:
        if search:  # a list of choices is nested one level deeper than any of them
            with_values(info.data.get("params", {}), search.model_dump()["params"])
        return search


def _default_name(entrypoint: str) -> str:
    name = Entrypoint.parse(entrypoint).name
    return "".join(filter(str.isprintable, name))[:200].strip() or "job"
