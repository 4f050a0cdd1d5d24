"""A job that goes on from another: changed settings win, and all else carries over."""

import pytest

from surefoot.checkpoints import catalog
from tests.support.cases import REGRESSION, assert_close, join, reference, script
from tests.support.jobs import Job, run

SETUP = join(
    REGRESSION,
    """
    from torch.optim.lr_scheduler import *
    model, rates = model.to(device), []
    opt = torch.optim.AdamW(model.parameters(), lr=p["lr"], weight_decay=p.get("decay", 0.0))
    result = lambda: (model.state_dict(), rates)
    """,
)
LOOP = """
for step in run.steps(data, batch_size=40, micro_batch_size=20, max_steps=p["steps"]):
    opt.zero_grad(); step.backward(loss_fn); opt.step()
    rates.append(opt.param_groups[0]["lr"])
    AFTER
"""


def fork(folder, text, old, new, workers=1, **start):
    source = run(folder, text, params=old)
    return run(folder, text, workers, params=new, source=source, start_from={"job": "it", **start})


def text_of(*parts, after="pass"):
    return script("p = run.params", SETUP, *parts).replace("AFTER", after)


def changes(job):
    return " ".join(event.message for event in job.events("settings_changed"))


def test_a_new_rate_wins_and_the_moments_carry_over(tmp_path):
    old, new = {"lr": 0.01, "steps": 3}, {"lr": 0.002, "steps": 6, "decay": 0.1}
    job = fork(tmp_path, text_of("run.track(model=model, opt=opt)", LOOP), old, new, workers=2)
    plain = """
    for index in range(6):
        if index == 3:
            opt.param_groups[0].update(lr=0.002, weight_decay=0.1)
        opt.zero_grad(); loss_fn((x, y)).backward(); opt.step()
        rates.append(opt.param_groups[0]["lr"])
    """
    assert_close(job.load(), reference(f"p = {old}", SETUP, plain))
    assert "opt.param_groups[0].lr from 0.01 to 0.002" in changes(job)
    assert "weight_decay from 0.0 to 0.1" in changes(job)


SCHEDULES = {
    "cosine": 'CosineAnnealingLR(opt, p["steps"])',
    "one cycle": 'OneCycleLR(opt, p["lr"], total_steps=p["steps"] + 1)',
    "a function": 'LambdaLR(opt, lambda n: 1 - n / p["steps"])',
    "in sequence": """SequentialLR(opt, [
        LinearLR(opt, 0.1, total_iters=2), CosineAnnealingLR(opt, p["steps"] - 2)
    ], [2])""",
    "milestones": 'MultiStepLR(opt, [p["steps"] // 2])',
}


@pytest.mark.parametrize(
    ("name", "lr", "tracked"),
    [*((name, 0.1, True) for name in SCHEDULES), ("cosine", 0.001, True), ("cosine", 0.001, False)],
)
def test_a_longer_schedule_gives_the_rates_that_it_would_have_given(tmp_path, name, lr, tracked):
    schedule, new = f"sched = {SCHEDULES[name]}", {"lr": lr, "steps": 12}
    track = f"run.track(model=model, opt=opt, {'sched=sched' * tracked})"
    job = fork(
        tmp_path, text_of(schedule, track, LOOP, after="sched.step()"), {"lr": 0.1, "steps": 5}, new
    )
    plain = "for _ in range(12): opt.step(); rates.append(opt.param_groups[0]['lr']); sched.step()"
    assert_close(job.load()[1][5:], reference(f"p = {new}", SETUP, schedule, plain)[1][5:])
    assert "the rate of opt" in changes(job)


def test_what_training_has_changed_stays_where_the_script_gives_the_same(tmp_path):
    text = text_of("run.track(model=model, opt=opt)", LOOP, after="opt.param_groups[0]['lr'] /= 2")
    job = fork(tmp_path, text, {"lr": 1.0, "steps": 2}, {"lr": 1.0, "steps": 4})
    assert job.load()[1] == [1, 0.5, 0.25, 0.125] and not changes(job)


def test_the_saved_settings_can_be_chosen(tmp_path):
    text = text_of("run.track(model=model, opt=opt)", LOOP)
    job = fork(tmp_path, text, {"lr": 0.1, "steps": 1}, {"lr": 0.5, "steps": 2}, settings="saved")
    assert job.load()[1] == [0.1, 0.1]


def test_an_optimiser_that_is_taken_alone_gets_the_new_rate_and_schedule(tmp_path):
    parts = f"sched = {SCHEDULES['cosine']}", "run.track(model=model, opt=opt, sched=sched)", LOOP
    old, new = {"lr": 0.1, "steps": 2}, {"lr": 0.1, "steps": 2, "decay": 0.2}
    job = fork(tmp_path, text_of(*parts, after="sched.step()"), old, new, only=["model", "opt"])
    assert_close(job.load()[1], [0.1, 0.05])
    assert "weight_decay from 0.0 to 0.2" in changes(job)


@pytest.mark.parametrize(
    ("between", "new", "expected"),
    [
        ("group['lr'] /= 2", {"lr": 8.0}, [1, 0.5, 0.25, 2, 1]),
        ("group['lr'] = p['later']", {"lr": 8.0}, [1, 3, 3, 3, 3]),
        ("group['lr'] = p['later']", {"later": 1.0}, [1, 3, 3, 1, 1]),
    ],
)
def test_rates_that_are_set_between_loops(tmp_path, between, new, expected):
    loops = f"""
    run.track(model=model, opt=opt)
    group = opt.param_groups[0]
    for epoch, steps in enumerate([1, 1, p["steps"], 1][: p["epochs"]]):
        if epoch:
            {between}
        for step in run.steps(data, batch_size=40, micro_batch_size=40, max_steps=steps):
            opt.zero_grad(); step.backward(loss_fn); opt.step()
            rates.append(group["lr"])
    """
    old = {"lr": 1.0, "later": 3.0, "steps": 1, "epochs": 3}
    job = fork(tmp_path, text_of(loops), old, old | {"steps": 2, "epochs": 4} | new)
    assert job.load()[1] == expected


def test_flags_buffers_objects_and_numbers_are_settings_too(tmp_path):
    setup = """
    class Average:
        def __init__(self): self.decay, self.updates = p["it"], 0
        def state_dict(self): return dict(vars(self))
        def load_state_dict(self, state): vars(self).update(state)
    average, noise = Average(), p["it"]
    run.state["margin"] = p["it"]
    model.register_buffer("heat", torch.tensor(p["it"]))
    model[0].requires_grad_(p["it"] == 1)
    run.track(model=model, opt=opt, average=average)
    numbers = lambda: (noise, run.state["margin"], float(model.heat))
    result = lambda: (vars(average), *numbers(), model[0].bias.requires_grad)
    """
    text = text_of(setup, LOOP, after="average.updates += 1; noise *= 2; run.state['margin'] *= 2")
    job = fork(
        tmp_path, text, {"lr": 0.1, "steps": 2, "it": 1.0}, {"lr": 0.1, "steps": 3, "it": 5.0}
    )
    assert job.load() == ({"decay": 5, "updates": 3}, 10, 10, 5, False)


BEST = """
run.track(model=model, opt=opt)
for epoch in range(8):
    for step in run.steps(data, batch_size=40, micro_batch_size=20, max_steps=2):
        opt.zero_grad(); step.backward(loss_fn); opt.step()
        INSIDE
    BETWEEN
"""


@pytest.mark.parametrize(
    ("inside", "between", "step"),
    [
        ("pass", "run.log(score=SCORE)", 8),
        ("step.index % 2 or step.log(score=SCORE)", "pass", 7),
        ("step.index % 2 or run.is_leader and step.log(score=SCORE)", "pass", 7),
    ],
)
def test_keep_best_keeps_the_weights_that_had_the_best_metric(tmp_path, inside, between, step):
    loops = BEST.replace("INSIDE", inside).replace("BETWEEN", between)
    text = text_of(loops.replace("SCORE", "[5, 3, 4, 1, 2, 6, math.nan, 7][epoch]"))
    policy = {"keep": 1, "keep_best": {"metric": "score", "goal": "min"}}
    with Job(tmp_path, text, 2, [3, 11], params={"lr": 0.1}, checkpoint=policy) as job:
        job.kill(job.run_to(3).workers[0])
        job.run_to(11)
        job.stop()
        job.resume(2)
        job.succeed()
    assert [it.step for it in catalog.list_checkpoints(job.storage)] == [16, step]
    assert catalog.read_best(job.storage).value == 1
    taking = "run.track(model=model)\nrun.evaluate(data, lambda b: None, micro_batch_size=40)"
    start = {"job": "it", "only": ["model"], "step": "best"}
    best = run(tmp_path, text_of(taking), params={"lr": 0.1}, source=job, start_from=start)
    plain = f"for _ in range({step}): opt.zero_grad(); loss_fn((x, y)).backward(); opt.step()"
    assert_close(best.load(), reference("p = {'lr': 0.1}", SETUP, plain))
