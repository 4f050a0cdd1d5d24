"""What the scheduler is told, and what it answers. Times are in seconds on any one clock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from surefoot.scheduling.steptime import StepModel

ACCELERATOR_LABEL = "ray.io/accelerator-type"
GROUP_LABEL = "ray.io/node-group"

# CPUs are counted in Ray's own fixed-point unit, so that shares add up without rounding.
CPU = 10_000


class Amount(NamedTuple):
    cpus: float = 0
    gpus: float = 0


NOTHING = Amount()


class Shape(NamedTuple):
    """What one worker holds, and the labels that its node must have.

    With `per_node`, the scheduler's "worker" is that many of the job's, and a node gets only one.
    """

    cpu_units: int
    gpus: int
    labels: tuple[tuple[str, str], ...] = ()
    per_node: int = 0

    @classmethod
    def of(
        cls,
        cpus: float,
        gpus: int = 0,
        labels: Mapping[str, str] | None = None,
        accelerator: str | None = None,
    ) -> "Shape":
        wanted = {**(labels or {}), **({ACCELERATOR_LABEL: accelerator} if accelerator else {})}
        return cls(round(cpus * CPU), gpus, tuple(sorted(wanted.items())))

    def in_groups_of(self, per_node: int) -> "Shape":
        return Shape(self.cpu_units * per_node, self.gpus * per_node, self.labels, per_node)

    @property
    def workers(self) -> int:
        """How many of the job's it stands for."""
        return self.per_node or 1

    @property
    def cpus(self) -> float:
        return self.cpu_units / CPU


@dataclass(frozen=True)
class Node:
    id: str
    cpus: float
    gpus: float = 0
    labels: Mapping[str, str] = field(default_factory=dict)
    draining: bool = False
    foreign: Amount = NOTHING  # held by other users of the Ray cluster
    # Ray shows it as used, but has not for long. It is most likely a worker that just ended, so
    # it is waited for, and no job is disturbed on its account.
    unsettled: Amount = NOTHING


@dataclass(frozen=True)
class NodeGroup:
    """Nodes of one kind that the autoscaler may add. Those that exist carry `GROUP_LABEL`."""

    name: str
    max_nodes: int
    cpus: float
    gpus: int = 0
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    id: str
    name: str
    owner: str
    shape: Shape
    min: int
    max: int
    priority: int = 0
    status: Literal["queued", "started", "stopping"] = "queued"
    queued_at: float = 0  # when its owner submitted or resumed it: its place in the queue
    since: float = 0  # when it last started or, if it is queued, last began to wait
    assigned: Mapping[str, int] = field(default_factory=dict)  # its last `Allocation.nodes`
    held: Mapping[str, int] = field(default_factory=dict)  # its workers, leaving ones included
    training: Mapping[str, int] = field(default_factory=dict)  # those of them that train
    useful: int | None = None  # the most workers that it can keep busy, once that is known
    timing: StepModel | None = None  # fitted to its measured steps, once there are enough
    avoid: Mapping[str, float] = field(default_factory=dict)  # node -> since when
    promised: bool = False  # its last `Allocation.promised`
    grown_at: float = -float("inf")
    shrunk_at: float = -float("inf")  # when it last gave workers to another job


@dataclass(frozen=True)
class Policy:
    # A job that gave up workers does not grow for this long, and one that grew is not shrunk to
    # even out shares. Joining costs a start-up and a copy of the state.
    settle: float = 10
    avoid_patience: float = 10  # then a job that has no other room uses a node that it avoids
    node_patience: float = 300  # how long a queued job counts on new nodes alone


@dataclass(frozen=True)
class ClusterSnapshot:
    now: float
    nodes: Sequence[Node]
    jobs: Sequence[Job]
    groups: Sequence[NodeGroup] = ()
    policy: Policy = Policy()
    lost: Sequence[Node] = ()  # gone or out of reach for less than `node_patience`, at full size


@dataclass(frozen=True)
class Allocation:
    """A queued job that is given nodes starts; otherwise `reason` says what it waits for."""

    nodes: dict[str, int]  # node id -> workers
    reason: str
    satisfied: bool = False  # it has all that it asked for, so the reason need not be shown
    requeue: bool = False  # stop it with a checkpoint, and put it back in the queue
    promised: bool = False  # room is being made for it
    never_fits: bool = False  # the cluster could not hold it, empty and fully grown
    yielded: bool = False  # it gives workers to another job
    demand: int = 0  # workers that the autoscaler should find new nodes for
    keep: frozenset[str] = frozenset()  # idle nodes that it waits to use, which must stay up
