"""What the supervisor knows of one generation of a job's group."""

from dataclasses import dataclass, field


@dataclass
class Generation:
    number: int
    began: float
    arrived: set[str] = field(default_factory=set)
    stepped: bool = False
    broken: bool = False  # it lost a member, or a connection
    park_sent: bool = False
    parked: dict[str, int] = field(default_factory=dict)  # the step that each waits before
    save_sent: float | None = None
    saved: bool | None = None
    check_sent: float | None = None
    stalled: bool = False  # its links were checked because nothing moved, and not after an error
    blocked: set[str] = field(default_factory=set)  # in a transfer, by their own answer
    reached: dict[str, frozenset[str]] = field(default_factory=dict)
