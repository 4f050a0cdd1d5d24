"""How a script draws from a loop. Some ways keep a count that a resume would start again."""

import ctypes
import dis
import gc
import inspect
import itertools
from dataclasses import dataclass
from functools import cache
from types import CodeType, FrameType, GeneratorType
from typing import Any

from surefoot.training.errors import TrainingError
from surefoot.training.variables.namespaces import in_library, script_frames

SEVERAL_DATASETS = (
    'For a batch of each of several datasets, write run.steps({"labelled": a, "unlabelled": b}, '
    'batch_size={...}), and step.backward(loss_fn, on="labelled").'
)
_COUNTING = zip, itertools.zip_longest, itertools.islice
_PASSING = map, filter, itertools.chain, itertools.takewhile, itertools.starmap
_WRAPPERS = frozenset({enumerate, GeneratorType, *_COUNTING, *_PASSING})
_LOADS, _STORES = (
    {f"{verb}_{scope}" for scope in ("NAME", "FAST", "GLOBAL", "DEREF")}
    for verb in ("LOAD", "STORE")
)


@dataclass(frozen=True)
class Instruction:
    code: CodeType
    offset: int

    @classmethod
    def of_script(cls) -> "Instruction":
        """Where the script is, past any generators that pass steps on."""
        frames = list(script_frames())
        frame = next((it for it in frames if not _is_generator(it)), frames[-1])
        return cls(frame.f_code, frame.f_lasti)

    @property
    def draws_for(self) -> range | None:
        """The body of the `for` statement that takes its next item here."""
        return next(
            (body for head, body in _for_statements(self.code) if self.offset in head), None
        )

    @property
    def within(self) -> set[range]:
        """The bodies of the `for` statements around it."""
        return {body for _, body in _for_statements(self.code) if self.offset in body}


@cache
def _for_statements(code: CodeType) -> list[tuple[range, range]]:
    return [
        (range(head.offset, first.offset), range(first.offset, head.argval))
        for head, first in itertools.pairwise(dis.get_instructions(code))
        if head.opname == "FOR_ITER"
    ]


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def is_plain_for() -> bool:
    """In `__iter__`: whether a `for` statement asks, with nothing in between."""
    frame = next(script_frames())
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "GET_ITER" and not _is_generator(
        frame
    )


def has_been_left(drawn_at: Instruction, trained: bool) -> bool:
    """Whether the `for` statement that drew from a loop is over, as after a `break`."""
    if (body := drawn_at.draws_for) is None:
        return False
    offsets = [frame.f_lasti for frame in script_frames() if frame.f_code is drawn_at.code]
    side_by_side = drawn_at.offset in offsets and not trained  # as `zip` draws
    return not side_by_side and not any(offset in body for offset in offsets)


def accumulated(drawn_at: Instruction) -> list[str]:
    """The variables that the loop's body adds or appends to, and never sets afresh."""
    offsets = drawn_at.draws_for or ()
    body = [it for it in dis.get_instructions(drawn_at.code) if it.offset in offsets]
    added, assigned = set[str](), set[str]()
    for first, second in itertools.pairwise(body):
        if second.opname in _STORES:
            (added if first.argrepr in ("+=", "-=") else assigned).add(second.argval)
        elif first.opname in _LOADS and second.argval in ("append", "extend"):
            added.add(first.argval)
    return sorted(added - assigned)


def refuse_outer_counts(loop: object, made_at: Instruction, line: str) -> None:
    """At a loop's first step."""
    here = Instruction.of_script()
    if here.within - (made_at.within if made_at.code is here.code else set()):
        raise TrainingError(
            f"The steps of the loop at {line} are taken within another `for` statement, which a "
            "worker that joins or resumes would start again. Write `for step in run.steps(...)`, "
            "and use step.index and step.epoch."
        )
    for wrapper in _wrappers(loop):
        if isinstance(wrapper, _COUNTING) and sum(map(_is_loop, _sources(wrapper))) < 2:
            raise TrainingError(
                f"The loop at {line} is drawn through {type(wrapper).__name__}, whose place a "
                "worker that joins or resumes would lack. To count or limit steps, use step.index "
                f"or max_steps. {SEVERAL_DATASETS}"
            )


def _is_loop(thing: Any) -> bool:
    return isinstance(thing, GeneratorType) and bool(thing.gi_frame and in_library(thing.gi_frame))


def _sources(wrapper: object) -> list[Any]:
    held = gc.get_referents(wrapper)
    return [it for part in held for it in (part if type(part) is tuple else [part])]


def _wrappers(loop: object) -> list[Any]:
    """The iterators through which it is drawn now. No variable need hold them."""
    candidates = [it for it in gc.get_objects() if type(it) in _WRAPPERS]
    passing = {id(it) for it in itertools.takewhile(_is_generator, script_frames())}
    running = (it for it in candidates if type(it) is GeneratorType and it.gi_running)
    chain = {id(loop), *(id(it) for it in running if id(it.gi_frame) in passing)}
    found, others = list[Any](), [it for it in candidates if type(it) is not GeneratorType]
    while more := [
        it for it in others if id(it) not in chain and chain & set(map(id, _sources(it)))
    ]:
        found += more
        chain.update(map(id, more))
    return found


def enumerations(loop: object) -> list[ctypes.c_ssize_t]:
    """The count of each `enumerate` around the loop, while that is asking for a step.

    Python has no way to set one, so this is the first field of the object's memory.
    """
    found = [it for it in _wrappers(loop) if type(it) is enumerate]
    return [ctypes.c_ssize_t.from_address(id(it) + object.__basicsize__) for it in found]
