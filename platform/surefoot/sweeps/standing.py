"""A sweep's state and its reason, given its trials."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from surefoot.jobs.search import Search
from surefoot.sweeps.trials import Trial, best_of

SweepState = Literal["running", "succeeded", "failed", "cancelled"]

# So many may fail before any has a value. A broken script should not be run a thousand times.
MAX_EARLY_FAILURES = 5


class Standing(NamedTuple):
    state: SweepState
    reason: str


def standing(search: Search, trials: Sequence[Trial]) -> Standing:
    ended = [trial for trial in trials if trial.ended]
    failed = [trial for trial in ended if trial.state == "failed"]
    last_failure = f". Trial {failed[-1].number} failed: {failed[-1].reason}" if failed else ""
    if all(trial.value is None for trial in trials):
        if silent := [trial for trial in ended if trial.state == "succeeded"]:
            return Standing(
                "failed",
                f"Trial {silent[0].number} succeeded without logging {search.metric}. "
                "Set search.metric to a name that the script gives to log()",
            )
        # One that is training has got past whatever the others died of, such as lack of memory.
        one_trains = any(trial.step and not trial.ended for trial in trials)
        if len(failed) >= MAX_EARLY_FAILURES and not one_trains:
            why = f"{len(failed)} trials failed before any had logged {search.metric}"
            return Standing("failed", why + last_failure)
    if len(ended) < search.total_trials:
        paused = sum(trial.state == "paused" for trial in trials)
        reason = f"Trials ended: {len(ended)} of {search.total_trials}"
        return Standing("running", reason + (f". Paused: {paused}" if paused else ""))
    best = best_of(search, trials)
    if best is None or best.state != "succeeded":
        return Standing("failed", f"No trial succeeded with a finite {search.metric}{last_failure}")
    return Standing(
        "succeeded",
        f"Trial {best.number} is the best of {len(trials)}, with {search.metric} {best.value:.5g}",
    )


def has_room(search: Search, trials: Sequence[Trial]) -> bool:
    """A paused trial keeps its place, so pausing them all holds the sweep."""
    under_way = sum(not trial.ended for trial in trials)
    return len(trials) < search.total_trials and under_way < search.parallel
