"""Optuna's samplers and pruner.

The store is the only memory: each question goes to a new study that is first told the trials so
far. So any server can take the next step, and a restart changes nothing.
"""

import math
import warnings
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.samplers import BaseSampler, GridSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState, create_trial

from surefoot.jobs.search import Range, Search, canonical
from surefoot.sweeps.trials import Trial

optuna.logging.set_verbosity(optuna.logging.WARNING)
warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)

_MAX_REDRAWS = 5000
_NEARLY_DONE = 0.9  # to stop a trial after this would save little, and lose its files


def suggest(search: Search, seed: int, trials: Sequence[Trial]) -> dict[str, Any]:
    """The next trial's params. They differ from all before, which would only repeat a result."""
    space = {name: _distribution(dimension) for name, dimension in search.params.items()}
    own_seed = (seed * 1_000_003 + len(trials)) % 2**32
    study = optuna.create_study(
        direction=search.goal, sampler=_sampler(search, seed % 2**32, own_seed)
    )
    study.add_trials([_as_optuna_trial(search, space, trial) for trial in trials])
    tried = {canonical(trial.params) for trial in trials}
    for redraw in range(_MAX_REDRAWS):
        asked = study.ask(space).params
        params = {name: _value(search.params[name], asked[name]) for name in space}
        if canonical(params) not in tried:
            break
        if redraw == 0:
            study.sampler = RandomSampler(own_seed)
    return params


def why_poor(search: Search, trial: Trial, trials: Sequence[Trial]) -> str | None:
    """Why to stop a trial early, if so. It is compared with all that got as far, ended or not."""
    rule, total = search.early_stopping, trial.total_steps
    if rule is None or not trial.curve or (total and trial.step >= _NEARLY_DONE * total):
        return None
    step = trial.curve[-1][0]
    if step < ((total or 0) // 10 if rule.after_steps is None else rule.after_steps):
        return None
    others = [_value_at(other, step) for other in trials if other.number != trial.number]
    others = list(filter(math.isfinite, others))
    if len(others) < rule.min_trials:
        return None
    pick = min if search.goal == "minimize" else max
    best = pick((value for _, value in trial.curve if not math.isnan(value)), default=math.nan)

    pruner = optuna.pruners.PercentilePruner(100 * rule.keep, n_startup_trials=0)
    study = optuna.create_study(direction=search.goal, sampler=RandomSampler(0), pruner=pruner)
    study.add_trials([create_trial(value=v, intermediate_values={0: v}) for v in others])
    candidate = study.ask()
    candidate.report(best, 0)
    if not candidate.should_prune():
        return None
    return (
        f"Stopped early: by step {step} its best {search.metric}, {best:.5g}, was not within the "
        f"best {rule.keep:.0%} of {len(others)} other trials"
    )


def _value_at(trial: Trial, step: int) -> float:
    at = bisect_right(trial.curve, step, key=lambda point: point[0])
    return trial.curve[at - 1][1] if at and trial.curve[-1][0] >= step else math.nan


def _sampler(search: Search, seed: int, own_seed: int) -> BaseSampler:
    if search.method == "random":
        return RandomSampler(own_seed)
    if search.method == "tpe":
        at_random = max(5, min(10, search.total_trials // 4))
        # `constant_liar` keeps trials that run at once from getting similar params.
        return TPESampler(seed=own_seed, n_startup_trials=at_random, constant_liar=True)
    grid = {}
    for name, dimension in search.params.items():
        if isinstance(dimension, Range):
            values = map(dimension.nth, range(int(dimension.size)))
            grid[name] = [_internal(dimension, value) for value in values]
        else:
            grid[name] = list(range(len(dimension)))
    return GridSampler(grid, seed)


def _as_optuna_trial(
    search: Search, space: Mapping[str, BaseDistribution], trial: Trial
) -> FrozenTrial:
    params = {name: _internal(search.params[name], trial.params[name]) for name in space}
    known: dict[str, Any] = {"params": params, "distributions": dict(space)}
    if not trial.ended:
        return create_trial(state=TrialState.RUNNING, **known)
    if trial.state == "cancelled":
        return create_trial(state=TrialState.FAIL, **known)
    if trial.state == "succeeded" and trial.score is not None:
        return create_trial(value=trial.score, **known)
    # Optuna forgets failed trials, and would go on trying rates that diverge. It ranks pruned ones
    # below all that completed, and those without a value last.
    reached = {}
    if trial.state == "stopped" and trial.score is not None:
        reached[trial.step] = trial.score
    return create_trial(state=TrialState.PRUNED, intermediate_values=reached, **known)


# Optuna sees choices and stepped ranges by position: a choice may be a list or a mapping, and
# steps of 0.1 do not add up in floats.


def _distribution(dimension: Range | list[Any]) -> BaseDistribution:
    if not isinstance(dimension, Range):
        return CategoricalDistribution(range(len(dimension)))
    if dimension.step:
        return IntDistribution(0, int(dimension.size) - 1)
    if dimension.type == "int":
        return IntDistribution(int(dimension.min), int(dimension.max), log=dimension.log)
    return FloatDistribution(dimension.min, dimension.max, log=dimension.log)


def _value(dimension: Range | list[Any], internal: Any) -> Any:
    if not isinstance(dimension, Range):
        return dimension[internal]
    return dimension.nth(internal) if dimension.step else internal


def _internal(dimension: Range | list[Any], value: Any) -> Any:
    if not isinstance(dimension, Range):
        return list(map(canonical, dimension)).index(canonical(value))
    if dimension.step:
        return min(round((value - dimension.min) / dimension.step), int(dimension.size) - 1)
    return value
