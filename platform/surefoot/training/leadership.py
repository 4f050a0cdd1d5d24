"""`is_main = run.is_leader`, kept for later. The leader can change, so it must ask each time."""

import dis
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from types import CodeType, FrameType

from surefoot.training.comm.rounds import caller

_TESTS = (
    "POP_",
    "JUMP_IF_",
    "UNARY_NOT",
    "TO_BOOL",
    "COPY",
)  # instructions, by how their names begin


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

    def __float__(self) -> float:
        return float(bool(self))

    def __deepcopy__(self, _: object) -> "StillLeader":
        return self

    def __repr__(self) -> str:
        return repr(bool(self))


def may_be_kept(frame: FrameType) -> bool:
    """Whether the frame does anything but test the attribute that it is reading."""
    return any(frame.f_lasti in offsets for offsets in _untested(frame.f_code))


@cache
def _untested(code: CodeType) -> list[range]:
    listed = [it for it in dis.get_instructions(code) if it.opname != "EXTENDED_ARG"]
    return [
        range(load.offset, following.offset)
        for (load, following), (_, after) in pairwise(pairwise(listed))
        if load.argval == "is_leader"
        and not (following.opname.startswith(_TESTS) or after.opname == "IS_OP")
    ]
