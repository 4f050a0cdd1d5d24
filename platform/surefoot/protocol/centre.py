"""What a supervisor, its workers and the centre's servers tell each other in an asynchronous job.

Tensors go straight from worker to server. A push is first staged on every server that holds a part
of it. The supervisor then accepts it, and tells the servers, who apply all pushes in that order.
"""

from dataclasses import dataclass
from typing import Any

from surefoot.protocol.ledger import Lease, Push, Standing

PREFIX = "centre"  # of a server's name; a worker's begins with "w"
MOST_SERVERS = 8
TOKEN_BYTES = 16  # with which each connection to a server begins


# What a worker asks, each in an `Ask`.


@dataclass(frozen=True)
class Open:
    """Answered with None once the centre holds this loop's model, or with a `Layout` to fill."""

    call: int
    first_step: int
    sizes: dict[str, int]  # of the model's tensors
    standing: Standing
    filled: int = -1  # the number of the layout that this worker has filled


@dataclass(frozen=True)
class Commit:
    """Answered with `Pushed`, or with None if it must be staged again, on a later layout."""

    push: Push
    name: str
    layout: int


@dataclass(frozen=True)
class Release:
    """This worker is on its way to meet the others. Answered with the number of the last `Meet`."""

    length: int | None
    urgent: bool  # so the others are to come after their present step
    stop: bool


@dataclass(frozen=True)
class Look:
    """Answered with the `Standing` and the `Layout`."""

    keep: bool  # others are pushing, so the servers must keep a copy of this version


@dataclass(frozen=True)
class Ask:
    number: int
    what: Open | Lease | Commit | Release | Look


@dataclass(frozen=True)
class Unreachable:
    server: str
    layout: int


# From the supervisor.


@dataclass(frozen=True)
class Answer:
    number: int
    value: Any


@dataclass(frozen=True)
class Meet:
    """End the present step, push, and meet the others."""

    number: int


@dataclass(frozen=True)
class Layout:
    """To workers and servers, once all servers hold what it says."""

    number: int
    holders: dict[str, list[str]]  # by tensor; the first is the one to pull from
    addresses: dict[str, tuple[str, int]]
    token: bytes


@dataclass(frozen=True)
class Configure:
    """To a server: copy these tensors from others, and answer with `Configured`."""

    number: int
    version: int
    fresh: bool  # a new loop, so nothing that it holds counts
    sources: dict[tuple[str, int], list[str]]
    token: bytes


@dataclass(frozen=True)
class Apply:
    name: str  # of the push: its worker's, a space, and more
    version: int  # that it makes; 0 to throw away all whose names begin with `name`
    staleness: int
    workers: int


@dataclass(frozen=True)
class Keep:
    tensors: list[str]


# From a server.


@dataclass(frozen=True)
class Serving:
    address: tuple[str, int]


@dataclass(frozen=True)
class Configured:
    number: int
    whole: bool = True  # or it could not get all that it was to copy


Message = (
    Ask | Unreachable | Answer | Meet | Layout | Configure | Apply | Keep | Serving | Configured
)
