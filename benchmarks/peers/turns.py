"""Times steps with all systems started at once, and all but one of them frozen.

A machine's speed drifts by more than the systems differ. In short turns the drift falls on all.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from itertools import pairwise
from statistics import fmean

from benchmarks.peers.runs import Run, Step
from benchmarks.peers.trials import WARM_UP, Figures

_SAME_WORK_STEP = 4  # whose loss all systems must agree on
# Not timed: the step that was frozen, and the time in which overdue timers fire and caches refill.
_THAWING = 0.25  # seconds
# Nor are the steps in which Surefoot probes the loss. A million steps have only ten of them.
_PROBED = {4**power for power in range(1, 11)}


def take_turns(
    start: Callable[[str], AbstractContextManager[Run]],
    systems: Sequence[str],
    rounds: int,
    seconds: float,
) -> dict[str, list[Figures]]:
    """The figures of each system's turns."""
    runs: dict[str, Run] = {}
    figures = defaultdict(list)
    with ExitStack() as stack:
        # Surefoot comes last, as its controller would not sit out the others' long starts.
        for system in sorted(systems, key=lambda system: system.startswith("surefoot")):
            runs[system] = run = stack.enter_context(start(system))
            run.reach(WARM_UP)
            run.freeze()
            stack.callback(run.thaw)
        for first in range(rounds):
            for turn in range(len(systems)):
                system = systems[(first + turn) % len(systems)]
                figures[system].append(_turn(runs[system], seconds))
    return figures


def _turn(run: Run, seconds: float) -> Figures:
    thawed = time.monotonic() + _THAWING

    def steps_by_worker() -> list[list[Step]]:
        fresh = [step for step in run.steps if step.ended > thawed]
        return [[step for step in fresh if step.pid == pid] for pid in {step.pid for step in fresh}]

    def times() -> list[float]:
        return [
            after.ended - before.ended
            for steps in steps_by_worker()
            for before, after in pairwise(steps)
            if after.part == 1  # after a freeze, torchft may step without one of its replicas
            and after.index not in _PROBED
        ]

    run.thaw()
    run.until(steps_by_worker)
    run.go_on_for(seconds)
    run.until(times)  # one step may outlast the turn
    run.freeze()
    return {
        "step": fmean(times()),  # not the median, which would hide what is done now and then
        "loss": fmean(step.loss for step in run.steps if step.index == _SAME_WORK_STEP),
    }
