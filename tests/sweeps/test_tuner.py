import itertools
import math
import statistics

import pytest

from surefoot.jobs.search import Search, canonical
from surefoot.sweeps.standing import has_room, standing
from surefoot.sweeps.trials import MAX_CURVE, Trial, best_of, extended
from surefoot.sweeps.tuner import suggest, why_poor

LR = {"lr": {"min": 1e-6, "max": 1.0, "log": True}}


def search_for(params=LR, goal="minimize", **options):
    return Search(metric="loss", goal=goal, params=params, **options)


def play(search, objective=lambda params: 0, seed=0):
    trials = []
    while has_room(search, trials):
        params = suggest(search, seed, trials)
        value = objective(params)
        state = "failed" if value is None else "succeeded"
        trials.append(Trial(len(trials), "job", params, state, value=value))
    return trials


def test_a_grid_holds_each_combination_once():
    params = {
        "layers": [[8], [8, 8]],
        "flag": [True, 1],
        "dropout": {"min": 0, "max": 0.35, "step": 0.1},
        "depth": {"min": 2, "max": 6, "step": 4},
    }
    tried = [list(trial.params.values()) for trial in play(search_for(params, method="grid"))]
    expected = itertools.product([[8], [8, 8]], [True, 1], [0.0, 0.1, 0.2, 0.3], [2, 6])
    assert sorted(map(canonical, tried)) == sorted(map(canonical, expected))


@pytest.mark.parametrize("method", ["random", "tpe"])
def test_no_trial_is_repeated_and_a_small_space_ends_the_search(method):
    params = {"a": ["x", None], "n": {"min": 1, "max": 6, "log": True}}
    trials = play(search_for(params, method=method, trials=50), lambda params: params["n"])
    assert len({canonical(trial.params) for trial in trials}) == len(trials) == 12
    assert {type(trial.params["n"]) for trial in trials} == {int}


def test_the_seed_fixes_the_trials():
    search = search_for(method="random", trials=30)
    first, again, other = ([t.params["lr"] for t in play(search, seed=s)] for s in (1, 1, 2))
    assert first == again and not set(first) & set(other)
    assert min(first) < 1e-5 and max(first) > 0.1


@pytest.mark.parametrize(("goal", "sign"), [("minimize", 1), ("maximize", -1)])
def test_tpe_closes_in_on_the_best_value(goal, sign):
    def distance(params):
        return abs(math.log10(params["lr"]) + 5)

    search = search_for(goal=goal, trials=30)
    runs = [play(search, lambda params: sign * distance(params), seed) for seed in range(3)]
    # At random the median would be 2.
    assert statistics.median(distance(trial.params) for run in runs for trial in run[15:]) < 0.7


@pytest.mark.parametrize("diverged", [None, math.nan])
def test_tpe_learns_to_keep_away_from_what_diverges(diverged):
    def objective(params):  # the higher the better, up to a cliff
        return diverged if params["lr"] > 1e-4 else -params["lr"]

    late = play(search_for(trials=40), objective)[20:]
    assert sum(trial.params["lr"] > 1e-2 for trial in late) <= 2  # at random, a third


def test_trials_of_every_state_can_be_told():
    states = ["queued", "running", "paused", "succeeded", "failed", "cancelled", "stopped"] * 2
    trials = [
        Trial(at, "job", {"lr": 10 ** -(at / 3)}, state, value=math.inf if at > 6 else 1)
        for at, state in enumerate(states)
    ]
    assert 1e-6 <= suggest(search_for(), 2**63 - 1, trials)["lr"] <= 1


def trial(number, *values, state="running", total_steps=1000):
    curve = tuple((100 * at, value) for at, value in enumerate(values, start=1))
    last = {"step": curve[-1][0], "value": values[-1]} if values else {}
    return Trial(number, "job", {}, state, total_steps=total_steps, curve=curve, **last)


PEERS = [trial(1, 3, 2, 1), trial(2, 4, 3, state="stopped"), trial(3, 5, 4, state="succeeded")]


@pytest.mark.parametrize(
    ("judged", "rule", "poor"),
    [
        (trial(0, 4.1), True, True),
        (trial(0, 3.9), True, False),
        (trial(0, 2.5, 9), True, False),  # one spike is forgiven
        (trial(0, math.nan), True, True),
        (trial(0, 9, 9, 9), True, False),  # only one other got as far
        (trial(0, 9, 9, 9), {"min_trials": 1}, True),
        (trial(0, 4.1), {"keep": 0.75}, False),
        (trial(0, 9), {"after_steps": 101}, False),
        (trial(0, 9, total_steps=2000), True, False),  # still in its first tenth
        (trial(0, 9, total_steps=105), True, False),  # nearly done
        (trial(0, 9, total_steps=None), True, True),
        (trial(0), True, False),
        (trial(0, 9), False, False),
    ],
)
def test_which_trials_are_poor(judged, rule, poor):
    assert bool(why_poor(search_for(early_stopping=rule), judged, [judged, *PEERS])) == poor


def test_when_maximizing_it_is_the_low_ones_that_are_poor():
    search = search_for(goal="maximize", early_stopping={"keep": 0.25})
    assert why_poor(search, trial(0, 4.6), PEERS) is None
    assert why_poor(search, trial(0, 4.4), PEERS) == (
        "Stopped early: by step 100 its best loss, 4.4, was not within the best 25% of 3 other "
        "trials"
    )


def test_the_best_trial_is_one_that_succeeded_if_any_has():
    unfinished = [trial(0, 1), trial(1, -math.inf, state="succeeded"), trial(2, 2)]
    assert best_of(search_for(), unfinished).number == 0
    assert best_of(search_for(goal="maximize"), unfinished).number == 2
    assert best_of(search_for(), [*unfinished, trial(3, 7, state="succeeded")]).number == 3


def test_a_sweep_gives_up_only_when_nothing_works():
    search, failed = search_for(trials=6), [trial(at, state="failed") for at in range(5)]
    assert standing(search, failed[:4]).state == "running"
    assert standing(search, failed).state == "failed"
    assert standing(search, [*failed, Trial(5, "job", {}, "running", step=3)]).state == "running"
    assert standing(search, [*failed, trial(5, 1, state="succeeded")]).state == "succeeded"
    assert standing(search, [*failed, trial(5, math.nan, state="succeeded")]).state == "failed"


def test_a_long_curve_stays_short_and_even_and_keeps_its_end():
    curve = ()
    for start in range(0, 100_000, 500):
        curve = extended(curve, [(step, step / 2) for step in range(start, start + 500)])
    assert MAX_CURVE // 2 <= len(curve) <= MAX_CURVE and curve[-1] == (99_999, 49_999.5)
    assert max(b[0] - a[0] for a, b in itertools.pairwise(curve)) <= 512
    assert extended(curve, [(99_999, 1.0)])[-1] == (99_999, 1.0)
