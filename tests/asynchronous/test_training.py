"""What an asynchronous job computes."""

import pytest
from pydantic import ValidationError

from surefoot.jobs.methods import Sync
from surefoot.jobs.spec import JobSpec
from tests.support.cases import REGRESSION, assert_close, reference, script
from tests.support.counting import LOOP, MODEL, assert_counted_once, counting
from tests.support.jobs import Job, run
from tests.support.local import locally, refusal

METHODS = ["async_sgd", "downpour", "async_easgd", "async_diloco"]
OPTIMISER = """
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 0.05, total_steps=12)
"""
TRAIN = """
run.track(model=model, opt=opt, schedule=schedule)
for step in run.steps(data, batch_size=12, micro_batch_size=6, shuffle=False, epochs=3):
    opt.zero_grad(); step.backward(loss_fn); opt.step(); schedule.step()
"""
PLAIN = """
for batch in batches(x, y, size=12, epochs=3):
    opt.zero_grad(); loss_fn(batch).backward(); opt.step(); schedule.step()
"""


def test_async_sgd_on_one_worker_is_the_plain_loop(tmp_path):
    expected = reference(REGRESSION, OPTIMISER, PLAIN)
    assert_close(locally(REGRESSION, OPTIMISER, TRAIN, sync=Sync(method="async_sgd")), expected)
    job = run(tmp_path, script(REGRESSION, OPTIMISER, TRAIN), sync="async_sgd")
    assert_close(job.load(), expected)


@pytest.mark.parametrize("method", ["diloco", "easgd"])
def test_on_one_worker_a_method_is_its_periodic_namesake(tmp_path, method):
    settings, parts = {"every": 3, "outer_momentum": 0.9}, (REGRESSION, OPTIMISER, TRAIN)
    job = run(tmp_path, script(*parts), sync={"method": f"async_{method}", **settings})
    assert_close(job.load(), locally(*parts, sync=Sync(method=method, **settings)))


@pytest.mark.parametrize("method", METHODS)
def test_each_method_learns_and_leaves_every_worker_with_the_centre(tmp_path, method):
    after = """
    said = f"{first} {score()} {model[0].weight.sum()} {opt.param_groups[0]['lr']}"
    (marks / str(os.getpid())).write_text(said)
    """
    text = counting("first = score()", after=after)
    job = run(tmp_path, text, 3, sync={"method": method, "every": 2})
    assert_counted_once(job)
    (said,) = set(told := [path.read_text() for path in job.marks.iterdir()])
    first, last, _, rate = map(float, said.split())
    assert len(told) == 3 and last < 0.9 * first and rate == pytest.approx(0.005)
    assert list(job.metric("loss")) == list(range(60))
    assert job.metric("sys/staleness") and not job.events("warning"), job.story()


@pytest.mark.parametrize("method", METHODS)
def test_equal_replicas_with_no_gradient_stay_as_they_are(tmp_path, method):
    still = TRAIN.replace("step.backward(loss_fn)", "step.backward(lambda b: 0 * loss_fn(b))")
    text = script(REGRESSION, OPTIMISER.replace("AdamW", "Adam"), still)
    job = run(tmp_path, text, 2, sync={"method": method, "every": 1})
    assert_close(job.load(), reference(REGRESSION), 0)


DATA = {
    "a stream": """
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(samples)
        samples, data = list(data), Stream()
    """,
    "a sampler": "sampler = torch.utils.data.RandomSampler(data)",
}


@pytest.mark.parametrize("kind", DATA)
def test_each_sample_counts_once_from_other_kinds_of_data(tmp_path, kind):
    text = counting(DATA[kind])
    if kind == "a sampler":
        text = text.replace("epochs=6", "epochs=6, sampler=sampler")
    with Job(tmp_path, text, 2, [25], sync={"method": "async_sgd", "every": 3}) as job:
        job.kill(job.run_to(25).workers[0])
        job.succeed()
    assert_counted_once(job)


def test_a_loop_for_each_epoch_with_an_evaluation_between_them(tmp_path):
    loop = LOOP.replace("epochs=6", "epochs=1").replace("\n", "\n    ")
    text = script(MODEL, f"for _ in range(6):{loop}run.log(score=score())")
    with Job(tmp_path, text, 2, [25], sync="async_diloco") as job:
        job.kill(job.run_to(25).workers[0])
        job.succeed()
    assert_counted_once(job)
    assert len(job.metric("score")) == 6


def test_a_break_on_one_worker_ends_the_loop_for_all(tmp_path):
    text = counting(in_step="if step.index == 12: break").replace("epochs=6", "epochs=10**6")
    job = run(tmp_path, text, 2, sync="async_sgd")
    assert job.load()["seen"].sum() == 4 * job.report.step == 4 * job.load()["scheduled"]


def test_evaluation_inside_a_loop_is_refused_by_name():
    said = refusal(MODEL, LOOP + "    score()", sync=Sync(method="downpour"))
    assert "run.evaluate" in said and "between" in said


@pytest.mark.parametrize("more", [{"exact": True}, {"shard": "optimizer"}])
def test_what_cannot_be_combined_is_refused_at_submission(more):
    with pytest.raises(ValidationError, match=next(iter(more))):
        JobSpec.model_validate({"entrypoint": "train.py", "sync": "async_sgd", **more})


def test_a_sum_over_the_steps_is_not_partial_in_silence(tmp_path):
    body = "part = 1; part += 1; total += part; parts.append(part)"
    job = run(tmp_path, counting("total, parts = 0, []", body), 2, sync="async_sgd")
    assert [it.message.partition(" adds to ")[2][:17] for it in job.events("warning")] == [
        "parts, total, but"
    ]


@pytest.mark.parametrize("method", ["downpour", "async_diloco"])
def test_a_scaler_a_frozen_layer_compression_and_the_best_checkpoint(tmp_path, method):
    before = """
    model[0].requires_grad_(False)
    frozen, scaler = model[0].weight.clone(), torch.amp.GradScaler(device.type)
    run.track(scaler=scaler)
    first = score()
    """
    after = "run.log(score=score()); assert score() < first and model[0].weight.equal(frozen)"
    text = counting(before, after=after).replace("(model))", "(model, scaler=scaler))")
    text = text.replace("opt.step()", "scaler.step(opt); scaler.update()")
    best = {"keep_best": {"metric": "score", "goal": "minimize"}}
    sync = {"method": method, "every": 2}
    job = run(tmp_path, text, 2, sync=sync, compress="bf16", checkpoint=best)
    assert_counted_once(job)
    assert job.storage.read("best.json")


def test_a_worker_ten_times_slower_takes_part_by_default(tmp_path):
    pace = "time.sleep(0.1 if slow else 0.01); step.log(slow=float(slow))"
    text = counting("slow = once('slow')", pace).replace("epochs=6", "epochs=12")
    job = run(tmp_path, text, 3, sync={"method": "async_sgd", "every": 4})
    assert_counted_once(job, 12)
    assert any(job.metric("slow").values()) and not job.events("warning"), job.story()
