"""A torchrun job's step, and what its restarts cost, as far as the script's logs tell. Pure."""

from surefoot.protocol import messages as m
from surefoot.protocol.reports import Launch
from surefoot.supervision.actions import Emit


class Restarts:
    def __init__(self, launch: Launch) -> None:
        self.step = launch.step or None  # the highest that this run of the script has logged
        self._logged_in = 0  # a generation
        # Since when it has not trained, why, and whether a failure was the cause.
        self._stopped = launch.lost and (-launch.lost[0], "its supervisor was lost", True)

    def stop(self, since: float, why: str, *, failure: bool) -> None:
        if self._stopped is None:
            self._stopped = since, why, failure
        elif failure and not self._stopped[2]:
            self._stopped = self._stopped[0], why, True

    def spawned(self, now: float, workers: int) -> list[Emit]:
        """A script that has logged a step is waited for until it logs the next."""
        if self.step is not None:
            return []
        return self._report(now, workers, "The script was started again", None)

    def logged(self, now: float, workers: int, logged: m.Logged) -> list[Emit]:
        first_run = self.step is None
        before, again = self.step or 0, logged.generation == self._logged_in
        self.step, self._logged_in = max(logged.last, before * again), logged.generation
        if again:
            return []
        redone = before - logged.first + 1
        if redone <= 0 or first_run:
            return self._report(now, workers, "Training went on", None)
        text = f"The script went back from step {before} to step {logged.first}."
        rollback = Emit("rollback", text, data={"steps": redone})
        return [rollback, *self._report(now, workers, "Training went on", redone)]

    def finished(self, now: float, workers: int) -> list[Emit]:
        return self._report(now, workers, "The script finished", None)

    def _report(self, now: float, workers: int, what: str, redone: int | None) -> list[Emit]:
        if self._stopped is None:
            return []
        (since, why, failure), self._stopped = self._stopped, None
        cost = "Whatever it had not saved is done again"
        if redone:
            cost = f"It redoes at least {redone} step{'s' * (redone > 1)}"
        text = f"{what} {now - since:.2f} s after {why}. {cost}."
        data = {"seconds": now - since, "steps_redone": redone}
        if failure:
            return [Emit("recovered", text, data=data)]
        return [Emit("resized", text, data=data | {"workers": workers})]
