"""What a supervisor and its workers tell each other. Each direction keeps its order."""

import pickle
import zlib
from dataclasses import dataclass, field
from typing import Literal

from surefoot.checkpoints.catalog import Artifacts, Manifest
from surefoot.protocol import centre
from surefoot.protocol.reports import Record, Request

Activity = Literal["script", "data", "compute", "waiting", "communication", "parked"]
Blame = Literal["script", "node", "storage", "unshared", "gpu", "memory"]


# From a worker.


@dataclass(frozen=True)
class Hello:
    pid: int
    gpu: str | None = None
    logical: bool = False  # that GPU has no device behind it
    host: str = ""


@dataclass(frozen=True)
class Beat:
    ticks: int = 0  # rises with each micro-batch and each finished transfer
    rounds: int = 0
    generation: int = 0
    activity: Activity = "script"
    in_step: bool = False
    step: int | None = None
    total_steps: int | None = None
    micro_batches: int | None = None
    stack: str = ""  # the script's, while `ticks` stands still
    moving: bool = False  # that stack has changed since the last beat
    seconds: dict[str, float] = field(default_factory=dict)
    usage: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Records:
    items: tuple[Record, ...]


@dataclass(frozen=True)
class Restored:
    """The founder has chosen what to start from."""

    step: int
    checkpoint: str | None
    invalid: tuple[str, ...] = ()  # newer checkpoints that could not be used


@dataclass(frozen=True)
class Ready:
    """The script has caught up, and waits to be admitted."""


@dataclass(frozen=True)
class Parked:
    """Waiting at a step boundary for the next generation."""

    generation: int
    step: int


@dataclass(frozen=True)
class Arrived:
    """Out of the old group, and waiting for `Connect`."""

    generation: int


@dataclass(frozen=True)
class Admitted:
    """Holds the state now."""


@dataclass(frozen=True)
class Stepped:
    """The first step of this generation is finished."""

    generation: int
    step: int
    gap: float | None = None  # seconds since this worker finished the step before


@dataclass(frozen=True)
class Stateless:
    """The members of this generation do not hold the whole state between them."""

    generation: int
    why: str = ""  # if they hold some


@dataclass(frozen=True)
class Holding:
    """What this worker holds of a sharded job's state. It is sent whenever it changes."""

    shards: int
    bytes: int
    total_shards: int
    total_bytes: int  # of one copy
    short: int  # shards with fewer copies than the spec asks for
    least: int | None  # workers like this one that have room for all. None if no number has.
    room: int  # bytes that it has for shards
    placed: bool  # or the job must not train before it has that many workers


@dataclass(frozen=True)
class Broken:
    generation: int
    reason: str


@dataclass(frozen=True)
class Reached:
    check: int  # its number
    peers: frozenset[str]
    blocked: bool = False  # its script is still in the transfer that was aborted


@dataclass(frozen=True)
class Notice:
    """The process was asked to end, and would like to leave in good order."""


@dataclass(frozen=True)
class Saved:
    """This worker's files of a checkpoint are written, all but the manifest."""

    manifest: Manifest
    seconds: float
    asked: int | None = None  # answers the `Save` of this generation
    writers: int = 1  # it is committed once so many have said this


@dataclass(frozen=True)
class Best:
    """The metric of `keep_best` is the best that this worker knows of, after this many steps."""

    step: int
    value: float


@dataclass(frozen=True)
class NotSaved:
    reason: str
    asked: int | None = None
    name: str = ""  # of the checkpoint, if some of its files may be left


@dataclass(frozen=True)
class NothingToSave:
    """Answers a `Save`, in a loop that has not begun to train."""

    generation: int


@dataclass(frozen=True)
class Trace:
    """A checksum of each piece of state after this many steps, under `surefoot verify`."""

    step: int
    checksums: dict[str, int]
    site: str  # of the loop in the script, with the calls that led there
    line: str
    call: int
    cut_short: bool = False  # the loop has ended here, and would have gone on


@dataclass(frozen=True)
class Results:
    """Under `surefoot verify`: a checksum of each variable, or files that the job lacks."""

    checksums: dict[str, int] = field(default_factory=dict)
    step: int | None = None  # at whose first `backward`; None at the script's end
    not_kept: tuple[str, ...] = ()


@dataclass(frozen=True)
class Finished:
    step: int
    digest: str | None
    planned_steps: int | None = None  # if the script left its last loop before them


@dataclass(frozen=True)
class Exiting:
    """The script has called `os._exit`."""

    code: int


@dataclass(frozen=True)
class Failed:
    summary: str
    traceback: str
    # "script" ends the job, unless the worker was only joining it. "node" blames the machine.
    # "storage" cannot be read just now, which is nobody's fault.
    # "unshared": its node does not see the job's files, which ends only a job that has not begun.
    # "memory": it has passed the job's `memory_limit`.
    # "gpu": torch cannot use the one that it was given.
    blame: Blame = "script"
    joining: bool = False


# From the supervisor.


@dataclass(frozen=True)
class Begin:
    """Run the script. The founder starts it afresh or from a checkpoint; the others copy."""

    founder: bool
    generation: int  # higher than that of any worker before a founder
    node: str = ""


@dataclass(frozen=True)
class Joiners:
    """To the leader: whether workers are replaying the script, and so read its checkpoints."""

    replaying: bool


@dataclass(frozen=True)
class Regroup:
    """Leave the present group at once for this one. The first member leads."""

    generation: int
    members: tuple[str, ...]
    beat_every: float = 0.0  # seconds, at the most often: a large group beats more slowly
    leaving: tuple[str, ...] = ()  # members that are to hand their shards over


@dataclass(frozen=True)
class Connect:
    generation: int


@dataclass(frozen=True)
class Park:
    """Agree on a step boundary, and wait there."""

    generation: int


@dataclass(frozen=True)
class Save:
    generation: int
    reason: str


@dataclass(frozen=True)
class CheckLinks:
    """Try a group of two with each of the others."""

    number: int  # the generation that failed; or below 0, if the members train on meanwhile
    members: tuple[str, ...]


@dataclass(frozen=True)
class TakeStack:
    request: Request


@dataclass(frozen=True)
class TakeProfile:
    request: Request


@dataclass(frozen=True)
class Leave:
    pass


# Passed on from one worker to others.


@dataclass(frozen=True)
class Keys:
    """Addresses that the members of a group need to find each other."""

    topic: str
    to: tuple[str, ...]
    items: dict[str, bytes]


@dataclass(frozen=True)
class KeyBatch:
    """The `Keys` of several members, the receiver's too. They differ in little but their ports."""

    topic: str
    compressed: bytes

    @classmethod
    def of(cls, topic: str, items: dict[str, bytes]) -> "KeyBatch":
        return cls(topic, zlib.compress(pickle.dumps(items)))

    @property
    def items(self) -> dict[str, bytes]:
        return pickle.loads(zlib.decompress(self.compressed))


@dataclass(frozen=True)
class Entry:
    """The recorded result of a loop, an evaluation or a `run.once`, for joiners to replay."""

    call: int
    data: bytes
    files: str = ""  # the stamp of the output files that the script had by then


@dataclass(frozen=True)
class Cursor:
    """Where the live loop is in a stream, so that joiners can read ahead to it."""

    call: int
    place: tuple[int, int, int]  # the arguments of `Source.batch`
    bookmarks: dict[str, tuple[int, int, bytes, int, int]]  # and of `Source.seek`


@dataclass(frozen=True)
class Published:
    stamp: str  # a later one sorts higher
    artifacts: Artifacts


# For `kind: torchrun`: each order, and then its answer.

# The variable that names a folder which a rank shares with its worker, and the files in it.
RANK_FOLDER, RANK_LINES, PROFILE_REQUEST = "SUREFOOT_RANK_FOLDER", "lines", "profile-request"


@dataclass(frozen=True)
class Prepare:
    """Fill the script's folders, and find a free port."""

    generation: int


@dataclass(frozen=True)
class Prepared:
    generation: int
    address: str
    port: int


@dataclass(frozen=True)
class Spawn:
    """Run the script with these variables."""

    generation: int
    env: dict[str, str]
    step: int = 0  # of the first `run.log` that names none


@dataclass(frozen=True)
class Logged:
    """The steps of what the script has logged since the last such message."""

    generation: int
    first: int
    last: int


@dataclass(frozen=True)
class Still:
    generation: int
    stacks: str | None  # None once it has moved again


@dataclass(frozen=True)
class Profiled:
    """Passed on to rank 0's worker, which publishes it."""

    path: str
    data: bytes


@dataclass(frozen=True)
class Terminate:
    """Send the script SIGTERM, and SIGKILL after `grace` seconds."""

    generation: int
    grace: float


@dataclass(frozen=True)
class Exited:
    """The script has ended, and so have its child processes."""

    generation: int
    status: int  # negative for a signal
    halted: bool = False  # it was still running when `Terminate` came
    killed: bool = False  # and when the grace ran out
    time: float = 0.0  # when it began to fail, in seconds since the epoch
    error: str = ""  # the line that names its exception, unless that only followed from `Terminate`
    output: str = ""  # that traceback, or else its last lines


@dataclass(frozen=True)
class Collect:
    """Publish the script's folders."""

    generation: int


@dataclass(frozen=True)
class Collected:
    generation: int
    problem: str | None = None


Message = (
    Hello
    | Beat
    | Records
    | Restored
    | Ready
    | Parked
    | Arrived
    | Admitted
    | Stepped
    | Stateless
    | Holding
    | Broken
    | Reached
    | Notice
    | Saved
    | Best
    | NotSaved
    | NothingToSave
    | Trace
    | Results
    | Finished
    | Exiting
    | Failed
    | Begin
    | Joiners
    | Regroup
    | Connect
    | Park
    | Save
    | CheckLinks
    | TakeStack
    | TakeProfile
    | Leave
    | Keys
    | KeyBatch
    | Entry
    | Cursor
    | Published
    | Prepare
    | Prepared
    | Spawn
    | Logged
    | Still
    | Profiled
    | Terminate
    | Exited
    | Collect
    | Collected
    | centre.Message
)
