"""What the supervisor's pure core asks its shell to do."""

from dataclasses import dataclass, field
from typing import Any, Literal

from surefoot.protocol.messages import Message

# Why a worker was lost. "faulty" is an error that points at its machine, such as a failing GPU.
Cause = Literal[
    "crashed", "memory", "stuck", "node", "faulty", "silent", "unreachable", "refused", "storage"
]
JOBS_FAULT = ("crashed", "memory", "stuck")  # these count against the job


@dataclass(frozen=True)
class Start:
    worker: str
    node: str


@dataclass(frozen=True)
class Send:
    worker: str
    message: Message


@dataclass(frozen=True)
class Kill:
    worker: str


@dataclass(frozen=True)
class Record:
    """A point of a metric."""

    name: str
    step: int
    value: float


@dataclass(frozen=True)
class Emit:
    """An event, which the shell dates."""

    kind: str
    message: str
    worker: str | None = None
    data: dict[str, Any] = field(default_factory=dict)


Action = Start | Send | Kill | Record | Emit


@dataclass(frozen=True)
class Outcome:
    phase: Literal["stopped", "succeeded", "failed"]
    reason: str
    digest: str | None = None
    error: str | None = None
    planned_steps: int | None = None  # of a script that ended before them
