"""What the controller and a job's supervisor tell each other.

The controller starts a supervisor with a `Launch`, then calls `sync(Orders) -> Report` over and
over. Both describe a whole state and not a change, so a lost or repeated call does no harm.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from surefoot import credentials
from surefoot.jobs.spec import JobSpec

# Seconds for which workers train on, and keep their place, while their supervisor cannot hear them.
LEASE = 120.0

Stop = Literal["checkpoint", "cancel"]
Phase = Literal["starting", "running", "stopped", "succeeded", "failed"]
WorkerState = Literal["starting", "training", "leaving"]


@dataclass(frozen=True)
class Launch:
    """One attempt at a job. It resumes from the job's newest valid checkpoint, if there is one."""

    job_id: str
    attempt: int  # counts this job's supervisors from 1; one with a used number stops at once
    spec: JobSpec  # with the server's default resources filled in
    storage_url: str
    cache_dir: str  # behind `run.cache` on every node; "~" is expanded there
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    worker_env: dict[str, str] = field(default_factory=dict)  # set before the spec's own `env`
    breakpoints: tuple[int, ...] = ()  # steps to wait before, until `Orders.released` reaches them
    # If the last supervisor was lost: how many seconds ago, and after how many steps.
    lost: tuple[float, int] | None = None
    step: int = 0  # as the last attempt reported it

    def masker(self) -> Callable[[str], str]:
        """Hides every credential that the job's processes are given on this node."""
        inherited = credentials.in_environment({**os.environ, **self.worker_env})
        return credentials.masker([*self.secrets.values(), *self.spec.credentials, *inherited])


@dataclass(frozen=True)
class Request:
    """A user's. Each worker answers with an event of the kind `what`."""

    number: int  # a later one's is higher
    what: Literal["stack", "profile"]
    steps: int = 0  # to profile


@dataclass(frozen=True)
class Orders:
    """What the job should look like now."""

    nodes: dict[
        str, int
    ]  # node id -> workers; the supervisor starts, replaces and retires to match
    acked: int = 0  # records up to this number are in the store, and are not sent again
    # "checkpoint" stops at a step boundary once the state is saved, and trains on if it cannot be.
    # "cancel" tries the same for a few seconds, then stops regardless.
    stop: Stop | None = None
    draining: frozenset[str] = (
        frozenset()
    )  # nodes that were given notice; leave them out of `nodes`
    released: int = -1
    unreachable: frozenset[str] = (
        frozenset()
    )  # nodes that have not answered the controller just now
    least: int = 1  # the job's `workers.min`, which may have changed since its launch
    most: int | None = None  # and its `workers.max`
    requests: tuple[Request, ...] = ()  # the latest, answered or not


@dataclass(frozen=True)
class WorkerInfo:
    id: str  # "w1", "w2", ... in the first attempt, then "w1.2", "w2.2", ...: never reused in a job
    node: str
    state: WorkerState
    pid: int | None = None
    gpu: str | None = None  # its device numbers on the node, such as "0"
    leader: bool = False
    # Totals since it started, under "data", "compute", "waiting" and "communication".
    seconds: dict[str, float] = field(default_factory=dict)
    # The latest "cpu_percent" and "memory_bytes", and on CUDA "gpu_percent" and "gpu_memory_bytes".
    # In a sharded job: "shards", "shard_bytes", and how many of the job's are "short_shards".
    usage: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class LogLine:
    time: float  # seconds since the epoch, as in every record
    worker: str
    text: str  # one line, without its ending, with secrets masked


@dataclass(frozen=True)
class MetricPoint:
    """Replaces an earlier point of the same name and step. The value may be NaN or infinite.

    Surefoot's own series start with "sys/", such as "sys/samples_per_second".
    """

    time: float
    name: str
    step: int
    value: float


@dataclass(frozen=True)
class MediaItem:
    """Text, an image or a histogram, as `surefoot.media` encodes it. Replaced as a point is."""

    time: float
    name: str
    step: int
    kind: str
    data: bytes


@dataclass(frozen=True)
class Event:
    """Something that happened to a job. `message` is a whole sentence.

    | kind | `data` |
    | --- | --- |
    | worker_started, worker_joined | node |
    | worker_left | node, spent, cause: "shrink", "drain", "restart", "stop" or "finished" |
    | worker_lost | node, spent, cause: see `surefoot.supervision.actions.Cause` |
    | worker_stuck | stack |
    | drain | node |
    | partition, partition_healed | nodes |
    | shards_moved | bytes |
    | shards_lost, copies_short, copies_restored | |
    | centre_started, centre_lost, centre_left | server, node, and at its start pid |
    | resized | workers, seconds |
    | recovered | seconds, steps_redone (None if a torchrun script's is unknown) |
    | rollback | steps: how many are undone; to: the step, unless it is a torchrun script's own |
    | stack | request, stack |
    | profile | request, and path if it took one |
    | params_unread | names |
    | resumed | checkpoint |
    | checkpoint | name, bytes, seconds |
    | packages | versions |
    | advice, checkpoint_invalid, settings_changed, storage_failed, storage_recovered, warning | |
    """

    time: float
    kind: str
    message: str
    worker: str | None = None
    step: int | None = None
    data: dict[str, Any] = field(default_factory=dict)


Record = LogLine | MetricPoint | MediaItem | Event


@dataclass(frozen=True)
class Report:
    """How the job stands.

    "stopped", "succeeded" and "failed" are final, and are reported only once every worker is gone
    and `records` holds all that is left. The controller stores them, then ends the supervisor.
    """

    phase: Phase
    reason: str  # one line
    step: int | None = None  # steps finished; None until this attempt knows
    total_steps: int | None = None
    workers: tuple[WorkerInfo, ...] = ()  # all that hold resources, leaving ones included
    useful_workers: int | None = None  # micro-batches in a step: more workers would sit idle
    least_workers: int | None = None  # that have room for a sharded job's state
    avoid: frozenset[str] = frozenset()  # nodes that should get none of this job's new workers
    digest: str | None = None
    error: str | None = None  # of a failed job; the user's traceback first
    records: tuple[Record, ...] = ()  # numbered on from `Orders.acked + 1`, from 1 in each attempt
    more: bool = False  # further records wait: sync again at once
    breakpoint: int | None = None  # the step that every member waits before
    # Records after `Orders.acked` that are gone, because a database stored them and was then
    # restored from a backup. `records` are numbered on from these.
    skipped: int = 0
    # If it stopped for another attempt: the highest number in the storage. The next must be higher.
    last_attempt: int = 0
