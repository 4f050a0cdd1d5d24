"""What failures cost a job, and when to stop retrying. Pure."""

from dataclasses import dataclass

from surefoot.supervision.actions import Cause, Outcome, Tell

_TRIES_AT_ONE_STEP = 3
_TRIES_PER_CHECKPOINT = 10


@dataclass
class Setbacks:
    step: int | None = None  # finished, as far as the supervisor has heard
    has_stepped: bool = False
    _pace: int = 0  # the most steps that have passed between two heartbeats
    _since: float | None = None  # when the failure that is being recovered from struck
    _redone: int = 0
    _checkpoint: int = -1
    _crash_step: int = 0
    _crashes_here: int = 0
    _crashes: int = 0

    @property
    def recovering(self) -> bool:
        return self._since is not None

    def reach(self, step: int) -> None:
        if self.step is not None and step > self.step:
            self._pace = max(self._pace, step - self.step)
        self.step = max(step, self.step or 0)

    def restore(self, step: int) -> None:
        self._redone += max(0, (self.step or 0) - step)
        self.step, self._checkpoint = step, max(step, self._checkpoint)

    def checkpoint(self, step: int) -> None:
        if step > self._checkpoint:
            self._checkpoint, self._crashes, self._crashes_here = step, 0, 0

    def strike(self, since: float) -> None:
        self._since = since if self._since is None else min(since, self._since)

    def recover(self, now: float) -> Tell | None:
        """A step has been finished."""
        self.has_stepped = True
        if self._since is None:
            return None
        seconds, redone = now - self._since, self._redone
        self._since, self._redone = None, 0
        message = f"Training went on after {seconds:.2f} s, with {redone} finished steps to redo."
        return Tell("recovered", message, data={"seconds": seconds, "steps_redone": redone})

    def lose_all(self, cause: Cause, why: str) -> Outcome | None:
        """No worker holds the state any more. Faults of the machines use up no tries."""
        if cause not in ("crashed", "memory", "stuck"):
            return None
        step = self.step or 0
        same_place = abs(step - self._crash_step) <= 2 * self._pace
        self._crashes_here = self._crashes_here + 1 if same_place else 1
        self._crashes, self._crash_step = self._crashes + 1, step
        if self._crashes_here >= _TRIES_AT_ONE_STEP:
            count = f"{self._crashes_here} times at about step {step}"
        elif self._crashes >= _TRIES_PER_CHECKPOINT:
            count = f"{self._crashes} times without reaching a new checkpoint"
        else:
            return None
        lead = "Out of memory: all" if cause == "memory" else "All"
        reason = f"{lead} workers were lost {count}. The last time, {why.splitlines()[0]}"
        return Outcome("failed", reason, error=f"{reason}\n{why.partition(chr(10))[2]}")
