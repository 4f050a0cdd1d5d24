"""The sections of a job spec that say how it trains: a larger batch, periodic syncs, shards."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from surefoot.jobs.section import Section
from surefoot.jobs.values import AnyCase, NotBool, any_case

MAX_FACTOR = 4096
Factor = Annotated[int, Field(ge=1, le=MAX_FACTOR), NotBool]


class Scaling(Section):
    """Multiplies the script's batch by `factor`, and adjusts the learning rate by `rule`."""

    rule: Annotated[Literal["none", "linear", "sqrt", "adascale"], AnyCase] = "adascale"
    factor: Factor | Literal["auto"]
    max_factor: Factor = 16  # the cap of `auto`
    warmup: Annotated[int, Field(ge=0, le=2**53), NotBool] = 100  # steps, for `linear`

    @field_validator("factor", mode="wrap")
    @classmethod
    def _one_message(cls, factor: Any, check: Any) -> Any:
        try:
            return check(any_case(factor))
        except ValueError:
            raise ValueError(f"write auto, or a whole number from 1 to {MAX_FACTOR}") from None


Method = Literal[
    "allreduce",
    "local_sgd",
    "diloco",
    "easgd",
    "async_sgd",
    "downpour",
    "async_easgd",
    "async_diloco",
]
# Their defaults. Stale pushes act as momentum, and with DiLoCo's 0.9 on top, training diverges.
_ASYNCHRONOUS: dict[str, dict[str, float]] = {
    "async_sgd": {"every": 1},
    "downpour": {"every": 1},
    "async_easgd": {"every": 10},
    "async_diloco": {"every": 50, "outer_momentum": 0.5},
}


class Sync(Section):
    """How replicas are synchronised. Also written as just the method."""

    method: Annotated[Method, AnyCase] = "allreduce"
    every: Annotated[int, Field(ge=1, le=1_000_000), NotBool] = 1
    outer_lr: Annotated[float, Field(gt=0), NotBool] = 0.7  # for either diloco
    outer_momentum: Annotated[float, Field(ge=0, lt=1), NotBool] = 0.9  # likewise
    beta: Annotated[float, Field(gt=0, le=1), NotBool] = 0.9  # for either easgd
    rate: Annotated[float, Field(gt=0), NotBool] | None = None  # of downpour's Adagrad
    staleness: Annotated[int, Field(ge=0, le=2**53), NotBool] | None = None  # in pushes

    @property
    def periodic(self) -> bool:
        """Each worker has a replica of its own. That is so for the asynchronous methods too."""
        return self.method != "allreduce"

    @property
    def asynchronous(self) -> bool:
        return self.method in _ASYNCHRONOUS

    def most_stale(self, workers: int) -> int:
        """A worker that is ten times slower sees at most 10 pushes of each other's, twice over."""
        return 25 * workers if self.staleness is None else self.staleness

    @model_validator(mode="before")
    @classmethod
    def _from_shorthand(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = {"method": value}
        if (
            isinstance(value, dict)
            and (method := any_case(value.get("method", "allreduce"))) != "allreduce"
        ):
            return _ASYNCHRONOUS.get(str(method), {"every": 10}) | value
        return value

    @model_validator(mode="after")
    def _settings_fit_the_method(self) -> Self:
        if not self.periodic and self.every != 1:
            raise ValueError("allreduce runs at every step; choose local_sgd, diloco or easgd")
        if self.staleness is not None and not self.asynchronous:
            raise ValueError(f"staleness is for {', '.join(_ASYNCHRONOUS)}")
        if self.rate is not None and self.method != "downpour":
            raise ValueError("rate is for downpour")
        return self


class Shard(Section):
    """What is split among the workers. Also written as just the level."""

    level: Annotated[Literal["optimizer", "full"], AnyCase]
    copies: Annotated[int, Field(ge=1, le=8), NotBool] = 2

    @model_validator(mode="before")
    @classmethod
    def _from_shorthand(cls, value: Any) -> Any:
        if not isinstance(value, str | dict | Shard):
            raise ValueError("write optimizer or full, or {level: full, copies: 2}")
        return {"level": value} if isinstance(value, str) else value

    @field_validator("level", mode="before")
    @classmethod
    def _either_spelling(cls, level: Any) -> Any:
        return "optimizer" if any_case(level) == "optimiser" else level


def conflict(key: str, value: Any, spec: Mapping[str, Any]) -> str | None:
    """Why this key conflicts with the rest of the spec, if it does."""
    if not (value.periodic if key == "sync" else value):
        return None
    kind = spec.get("kind")
    if key == "trainer":
        return None if kind in (None, "trainer") else "is for kind: trainer"
    if key == "workers_per_node":
        return _uneven(value, spec["workers"], kind) if "workers" in spec else None
    if key == "start_from" and kind == "trainer":
        whole = value.only is None
        return f"with kind: trainer, write {{job: {value.job}, only: model}}" if whole else None
    if kind == "torchrun" and key != "search":
        return "needs the Surefoot library, so it cannot be used with kind: torchrun"
    if key == "shard":
        return _against_sharding(value, spec)
    if kind == "trainer" and key in ("scaling", "sync"):
        return "changes the script's arithmetic, so it cannot be used with kind: trainer"
    if key in ("sync", "compress") and spec.get("exact"):
        return "makes the result depend on the number of workers, so it cannot be used with exact"
    if key == "sync" and spec.get("scaling"):
        return "never computes the whole batch's gradient, so it cannot be used with scaling"
    return None


def _against_sharding(shard: Shard, spec: Mapping[str, Any]) -> str | None:
    sync, scaling = spec.get("sync"), spec.get("scaling")
    if sync and sync.periodic:
        return f"keeps one model on all workers, so it cannot be used with sync: {sync.method}"
    if scaling and (scaling.rule == "adascale" or scaling.factor == "auto"):
        return (
            "does not measure the gradient noise, which adascale and factor: auto need; give "
            "scaling a fixed factor and the rule linear, sqrt or none"
        )
    if shard.level == "full" and spec.get("kind") == "trainer":
        return "full cannot be used with kind: trainer; write shard: optimizer"
    if shard.level == "full" and spec.get("compress"):
        return "full sends gradients in their own type, so it cannot be used with compress"
    return None


def _uneven(per_node: int, workers: Any, kind: str | None) -> str | None:
    if kind not in (None, "torchrun"):
        return "is for kind: torchrun; other kinds train on any spread of workers"
    if workers.min % per_node or workers.max % per_node:
        return f"is {per_node}, so workers must be multiples of that, and not {workers}"
    return None
