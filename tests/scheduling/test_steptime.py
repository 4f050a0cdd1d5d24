import math
import random

import pytest

from surefoot.jobs.spec import JobSpec
from surefoot.scheduling.advice import advise
from surefoot.scheduling.steptime import SERIES, Sample, StepModel, Timings
from surefoot.scheduling.stopwatch import FIRST_MEMORY, LEAST_SAMPLES, Stopwatch

TRUE = StepModel(16, micro=0.02, serial=0.01, ring=0.015, crowding=0.002)


def sample(workers, model=TRUE, batch_size=256):
    step = model.predicted(workers)
    sync = step - model.serial - model.compute(workers)
    return Sample(workers, batch_size, step, model.micro, sync)


def fitted(*samples, micro_batches=16):
    timings = Timings()
    for each in samples:
        timings.add(each)
    return timings.fit(micro_batches)


def test_a_step_waits_for_the_busiest_worker():
    model = StepModel(8)
    assert [model.seconds(workers) for workers in range(1, 10)] == [8, 4, 3, 2, 2, 2, 2, 1, 1]
    assert (model.sizes(1, 100), model.sizes(5, 7), model.sizes(9, 12)) == (
        [1, 2, 3, 4, 8],
        [5],
        [9],
    )


@pytest.mark.parametrize("counts", [(1, 2, 4), (2, 8), (3, 5, 16)])
def test_two_counts_that_communicate_give_the_whole_curve(counts):
    model = fitted(*map(sample, counts))
    assert set(model.measured) == set(counts)
    for workers in range(1, 17):
        assert model.seconds(workers) == pytest.approx(TRUE.predicted(workers))


def test_what_has_not_been_seen_is_assumed_to_cost_nothing():
    assert fitted(sample(1)).seconds(16) == pytest.approx(0.01 + 0.02)
    assert fitted(sample(2)).seconds(16) == pytest.approx(0.01 + 0.02 + 0.015 * 30 / 16)
    assert fitted() is None


def test_noise_and_the_odd_evaluation_hardly_move_it():
    rng = random.Random(0)
    samples = []
    for workers in (1, 2, 4, 8):
        for at in range(30):
            factor = 20 if at % 10 == 0 else rng.lognormvariate(0, 0.05)
            true = sample(workers)
            samples.append(true._replace(step_seconds=true.step_seconds * factor))
    for workers in (3, 6, 16):
        assert fitted(*samples).seconds(workers) == pytest.approx(TRUE.predicted(workers), rel=0.1)


def test_timings_at_a_smaller_batch_still_inform_the_model():
    grown = StepModel(32, TRUE.micro, TRUE.serial, TRUE.ring, TRUE.crowding)
    model = fitted(sample(1), sample(2), sample(4), sample(4, grown, 512), micro_batches=32)
    assert set(model.measured) == {4}
    assert [model.seconds(n) for n in (1, 32)] == pytest.approx([grown.seconds(n) for n in (1, 32)])


@pytest.mark.parametrize("value", [math.nan, math.inf, -1, 0, 1e-320, 1e14])
@pytest.mark.parametrize("name", Sample._fields)
def test_no_value_that_a_script_logs_breaks_it(name, value):
    model = fitted(sample(2), sample(4)._replace(**{name: value}))
    assert all(0 < model.seconds(workers) < math.inf for workers in range(1, 17))


def test_the_scheduler_hears_each_sample_once_and_forgets_ever_more_slowly():
    stopwatch, steps = Stopwatch(), iter(range(1000))

    def follow(workers, now, times=LEAST_SAMPLES):
        for _ in range(times):
            step = next(steps)
            latest = {name: [step, v] for name, v in zip(SERIES, sample(workers), strict=True)}
            model = [stopwatch.follow(latest, 16, now) for _ in range(3)][-1]
        return model and set(model.measured)

    assert stopwatch.follow({}, 16, 0) is None
    assert follow(8, 0, LEAST_SAMPLES - 1) is None
    assert (follow(8, 0, 1), follow(4, FIRST_MEMORY - 1)) == ({8}, {4, 8})
    assert follow(4, FIRST_MEMORY + 1) == {4}
    follow(8, 1000)
    assert follow(4, 1001 + FIRST_MEMORY) == {4, 8}
    assert follow(4, 1001 + 2 * FIRST_MEMORY) == {4}


@pytest.mark.parametrize(
    ("model", "noise_scale", "sentence"),
    [
        (
            StepModel(8, ring=0.1),
            1100,
            "8 micro-batches cap this job at 8 workers; the batch could grow 4 times.",
        ),
        (
            StepModel(1),
            300,
            "1 micro-batch caps this job at 1 worker; a larger batch would add little, but a "
            "smaller micro_batch_size would make room for more.",
        ),
        (
            StepModel(16, ring=1, crowding=1),
            None,
            "More than 4 workers, 2.1 times as fast as one, add little, because of communication; "
            "try a periodic sync method.",
        ),
        (
            StepModel(8, ring=1),
            None,
            "Even its cap of 8 workers is only 2.9 times as fast as one, because of communication; "
            "try a periodic sync method.",
        ),
        (
            StepModel(4, serial=96),
            600,
            "More than 1 worker adds little, because 96% of a step is work that each repeats; "
            "the batch could grow 2 times.",
        ),
    ],
)
def test_the_advice_names_the_limit(model, noise_scale, sentence):
    assert advise(model, JobSpec(entrypoint="a.py"), 256, noise_scale) == sentence
