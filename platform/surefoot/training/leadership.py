"""`is_main = run.is_leader`, kept for later. The leader can change, so it must ask each time."""

import dis
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from types import CodeType, FrameType

from surefoot.training.comm.rounds import caller


class StillLeader:
    """True or false as `run.is_leader` is, wherever it is tested."""

    def __init__(self, ask: Callable[[str], bool]) -> None:
        self._ask = ask

    def __bool__(self) -> bool:
        return self._ask(caller())

    def __eq__(self, other: object) -> bool:
        return bool(self) == other

    def __hash__(self) -> int:
        return id(self)

    def __int__(self) -> int:
        return int(bool(self))

    def __repr__(self) -> str:
        return repr(bool(self))


def is_assigned(frame: FrameType) -> bool:
    """Whether the attribute that the frame is reading goes straight into a variable."""
    return any(frame.f_lasti in offsets for offsets in _assigned_attributes(frame.f_code))


@cache
def _assigned_attributes(code: CodeType) -> list[range]:
    pairs = list(pairwise(dis.get_instructions(code)))
    return [
        range(load.offset, following.offset)
        for (load, following), (_, after) in pairwise(pairs)
        if load.argval == "is_leader"
        and (following.opname.startswith("STORE_") or after.opname == "STORE_ATTR")
    ]
