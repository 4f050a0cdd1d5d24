"""What failures cost a job, and when to stop retrying. Pure."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from surefoot.supervision.actions import JOBS_FAULT, Cause, Emit, Outcome

TRIES_AT_ONE_STEP = 3
TRIES_PER_CHECKPOINT = 10
TRIES_TO_START = 6  # a busy machine can kill a sound process as it starts
# A fault that follows a job from node to node, always at one step, is the job's. Kubernetes ends a
# whole pod when one of its workers passes the memory limit.
TRIES_ON_FAULTY_NODES = 10


@dataclass
class _Streak:
    count: int = 0
    step: int = 0
    time: float = -math.inf


@dataclass
class FailurePolicy:
    step: int | None = None  # finished, as far as the supervisor has heard
    has_stepped: bool = False
    _steps_per_beat: int = 0  # the most steps that have passed between two heartbeats
    _since: float | None = None  # when the failure that is being recovered from struck
    _lost: list[str] = field(default_factory=list)
    _redone: int = 0
    _checkpoint: int = -1
    _crashes: int = 0  # since that checkpoint
    _streaks: defaultdict[str, _Streak] = field(default_factory=lambda: defaultdict(_Streak))

    @property
    def recovering(self) -> bool:
        return self._since is not None

    @property
    def on_last_try(self) -> bool:
        return self._streaks["crash"].count == TRIES_AT_ONE_STEP - 1

    def reach(self, step: int) -> None:
        if self.step is not None and step > self.step:
            self._steps_per_beat = max(self._steps_per_beat, step - self.step)
        self.step = max(step, self.step or 0)

    def restore(self, step: int) -> None:
        self._redone += max(0, (self.step or 0) - step)
        self.step, self._checkpoint = step, max(step, self._checkpoint)

    def checkpoint(self, step: int) -> None:
        if step > self._checkpoint:
            self._checkpoint, self._crashes = step, 0
            self._streaks.pop("crash", None)

    def interrupt(self, since: float, worker: str | None = None) -> None:
        self._since = since if self._since is None else min(since, self._since)
        if worker is not None:
            self._lost.append(worker)

    def recover(self, now: float, gap: float | None) -> Emit | None:
        """A step has been finished, or the script. `gap` is since the step before, on a worker."""
        self.has_stepped = True
        for kind in ("start", "refused"):
            self._streaks.pop(kind, None)
        if self._since is None:
            return None
        seconds, redone, lost = now - self._since, self._redone, self._lost
        # A worker that falls silent may train on. And a gap may hold more, such as an evaluation.
        seconds = seconds if gap is None else min(seconds, gap)
        self._since, self._redone, self._lost = None, 0, []
        what = f"the loss of {listed(lost)}" if lost else "it was interrupted"
        steps = f"{redone} finished step{'' if redone == 1 else 's'}"
        message = f"Training went on {seconds:.2f} s after {what}, with {steps} to redo."
        return Emit("recovered", message, data={"seconds": seconds, "steps_redone": redone})

    def repeats(self, kind: str, began: float, now: float) -> int:
        """How many times in a row this has happened at about this step.

        Gives 0 for one that `began` before the last was counted: the two are one incident.
        """
        streak, step = self._streaks[kind], self.step or 0
        if began < streak.time:
            return 0
        same_place = abs(step - streak.step) <= 2 * self._steps_per_beat
        self._streaks[kind] = _Streak(streak.count + 1 if same_place else 1, step, now)
        return self._streaks[kind].count

    def fail_to_start(self, started: float, now: float, cause: Cause, why: str) -> Outcome | None:
        """A worker was lost before it could train, and no other trains either."""
        # A GPU that torch cannot use, time after time, points at the job's torch or at all nodes.
        counts = cause in (*JOBS_FAULT, "faulty")
        if counts and self.repeats("start", started, now) >= TRIES_TO_START:
            return _give_up(cause, f"workers failed to start {TRIES_TO_START} times", why)
        return None

    def count_stuck(self, since: float, now: float, why: str) -> Outcome | None:
        """A sample that hangs its worker would otherwise hang each of them in turn."""
        if self.repeats("stuck", since, now) >= TRIES_AT_ONE_STEP:
            what = f"a worker was stuck {TRIES_AT_ONE_STEP} times at about step {self.step or 0}"
            return _give_up("stuck", what, why)
        return None

    def lose_all(self, now: float, cause: Cause, why: str) -> Outcome | None:
        """No worker holds the state any more. Faults of the machines use up no tries."""
        place = f"times at about step {self.step or 0}"
        of_a_node = cause in ("faulty", "node")
        if of_a_node and self.repeats("node", now, now) >= TRIES_ON_FAULTY_NODES:
            return _give_up(cause, f"all workers were lost {TRIES_ON_FAULTY_NODES} {place}", why)
        if cause not in JOBS_FAULT:
            return None
        self._crashes += 1
        if self.repeats("crash", now, now) >= TRIES_AT_ONE_STEP:
            return _give_up(cause, f"all workers were lost {TRIES_AT_ONE_STEP} {place}", why)
        if self._crashes >= TRIES_PER_CHECKPOINT:
            count = f"{self._crashes} times without reaching a new checkpoint"
            return _give_up(cause, f"all workers were lost {count}", why)
        return None


def listed(names: list[str]) -> str:
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(names[:8]) + more


def _give_up(cause: Cause, what: str, why: str) -> Outcome:
    summary, _, details = why.partition("\n")
    what = f"Out of memory: {what}" if cause == "memory" else what[0].upper() + what[1:]
    reason = f"{what}. The last time, {summary}"
    return Outcome("failed", reason, error=f"{details.rstrip()}\n{reason}".lstrip("\n"))
