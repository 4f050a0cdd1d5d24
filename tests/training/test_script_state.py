"""Schedules, carried state, several loops and the code between them survive any upset."""

import pytest
import torch

from tests.support.cases import REGRESSION, assert_close, check, join, reference, script
from tests.support.jobs import Job, run


def test_a_schedule_and_an_average_interrupted_at_every_step(tmp_path):
    setup = """
    from torch.optim import lr_scheduler as rates, swa_utils
    opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    parts = [rates.LinearLR(opt, 0.1, total_iters=3), rates.CosineAnnealingLR(opt, 7)]
    schedule = rates.SequentialLR(opt, parts, [3])
    ema = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8))
    seen = []

    def update():
        seen.append(opt.param_groups[0]["lr"])
        opt.step(); schedule.step(); ema.update_parameters(model); opt.zero_grad()

    result = lambda: (seen, ema.state_dict())
    """
    train = """
    run.track(model=model, opt=opt, schedule=schedule, ema=ema)
    run.state["seen"] = seen
    for step in run.steps(data, batch_size=8, micro_batch_size=4, epochs=2, shuffle=False):
        step.backward(loss_fn); update()
    """
    plain = "for batch in batches(x, y, size=8, epochs=2): loss_fn(batch).backward(); update()"
    with Job(tmp_path, script(REGRESSION, setup, train), 2, range(1, 10)) as job:
        for step in range(1, 10):
            leader = job.run_to(step).workers[0]
            if step % 2:
                job.kill(leader)
            else:
                job.stop()
                job.resume(2)
        job.succeed()
    assert_close(job.load(), reference(REGRESSION, setup, plain))


@pytest.mark.parametrize("cell", ["GRU", "LSTM"])
def test_carried_state_follows_its_rows(tmp_path, cell):
    setup = f"""
    x, y = torch.randn(31, 3, 2), torch.randn(31, 3, 4)
    model = nn.{cell}(2, 4, batch_first=True)
    opt = torch.optim.Adam(model.parameters(), lr=0.05)
    losses = []
    result = lambda: (model.state_dict(), losses)
    """
    train = """
    def loss_fn(batch, state):
        outputs, state = model(batch[0], state)
        return {"loss": F.mse_loss(outputs, batch[1]), "carry": state}

    run.track(model=model, opt=opt)
    run.state["losses"] = losses
    data, cut = TensorDataset(x, y), dict(batch_size=6, micro_batch_size=2, contiguous=True)
    for step in run.steps(data, epochs=2, **cut):
        opt.zero_grad(); losses.append(step.backward(loss_fn, carry=True).item()); opt.step()
    losses.append(run.evaluate(data, loss_fn, carry=True, **cut)["loss"])
    """
    plain = """
    inputs, targets = x[:30].unflatten(0, (6, 5)), y[:30].unflatten(0, (6, 5))
    for epoch in range(3):
        state = None
        for t in range(5):
            outputs, state = model(inputs[:, t], state)
            state = tuple(s.detach() for s in state) if type(state) is tuple else state.detach()
            losses.append((loss := F.mse_loss(outputs, targets[:, t])).item())
            if epoch < 2:
                opt.zero_grad(); loss.backward(); opt.step()
    losses[10:] = [sum(losses[10:]) / 5]
    """
    check(tmp_path, setup, train, plain, steps=10)


@pytest.mark.parametrize("workers", [1, 2, 3, 4])
def test_evaluation_never_pads_and_restores_modes(tmp_path, workers):
    train = """
    model = nn.Sequential(nn.Dropout(0.9), nn.Dropout(0.9).eval())
    run.track(model=model)
    data = TensorDataset(torch.ones(7), torch.tensor([1, 1, 1, 0, 1, 1, 1.0]))
    score = lambda b: {"accuracy": (model(b[0]) == b[1]).double().mean()}
    found = run.evaluate(data, score, micro_batch_size=2)
    result = lambda: (found, [part.training for part in model])
    """
    found, modes = run(tmp_path, script(train), workers).load()
    assert found == {"accuracy": pytest.approx(6 / 7, abs=1e-15)}
    assert modes == [True, False]


def test_early_stopping_stops_everyone_on_one_step(tmp_path):
    setup = "opt = torch.optim.SGD(model.parameters(), lr=0.02)\nscores = []"
    train = """
    run.track(model=model, opt=opt)
    run.state["scores"] = scores
    for step in run.steps(data, batch_size=8, micro_batch_size=2, shuffle=False):
        opt.zero_grad(); step.backward(loss_fn); opt.step()
        scores.append(run.evaluate(data, lambda b: {"s": loss_fn(b)}, micro_batch_size=7)["s"])
        if step.index > 6 and scores[-1] > scores[-2] - 0.01:
            break
    """
    plain = """
    for index, batch in enumerate(batches(x, y, size=8, epochs=99)):
        opt.zero_grad(); loss_fn(batch).backward(); opt.step()
        scores.append(loss_fn((x, y)).item())
        if index > 6 and scores[-1] > scores[-2] - 0.01:
            break
    """
    steps = reference(REGRESSION, setup, plain, "result = lambda: index + 1")
    check(tmp_path, join(REGRESSION, setup), train, plain, steps=steps)


def test_a_loop_per_epoch_with_a_late_joiner_and_a_lost_leader(tmp_path):
    train = """
    opt = torch.optim.SGD(model.parameters(), lr=0.4)
    run.track(model=model, opt=opt)
    data = TensorDataset(x, y, torch.arange(40.0))
    for epoch in range(6):
        for step in run.steps(data, batch_size=20, micro_batch_size=5, epochs=1):
            assert step.epoch == epoch
            opt.zero_grad()
            step.backward(lambda b: {"loss": loss_fn(b), "ids": b[2].square().mean()})
            opt.step()
            step.log(ids=step.metrics["ids"])
        score = run.evaluate(data, lambda b: {"loss": loss_fn(b)}, micro_batch_size=8)["loss"]
        if score < run.state.get("best", math.inf):
            run.state["best"] = score
            if run.is_leader:
                torch.save((epoch, model.state_dict()), run.output_dir / "best.pt")
        run.log(score=score)
    """
    text = script(REGRESSION, train)
    calm = run(tmp_path, text, exact=True)
    with Job(tmp_path, text, 1, [7, 9], exact=True) as job:
        job.run_to(7)
        job.resize(2)
        job.kill(job.run_to(9).workers[0])
        assert job.succeed().digest == calm.report.digest
    assert_close(job.load("best.pt"), calm.load("best.pt"), 0)
    assert job.metric("score") == calm.metric("score")
    assert len(set(job.metric("ids").values())) == 12


def test_numbers_that_only_the_leader_draws_change_nothing(tmp_path):
    train = """
    model.insert(2, nn.Dropout(0.5))
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    run.track(model=model, opt=opt)
    for phase in range(2):
        for step in run.steps(data, batch_size=8, micro_batch_size=2, epochs=1):
            if run.is_leader:
                DRAW
            opt.zero_grad(); step.backward(loss_fn); opt.step()
            with torch.no_grad():
                model[0].bias += torch.randn(8, device=device) * random.random() * np.random.rand()
        if run.is_leader:
            DRAW
    """
    drawing = train.replace(
        "DRAW", "torch.rand(9, device=device), random.random(), np.random.rand()"
    )
    job = check(tmp_path, REGRESSION, drawing, steps=10)
    quiet = run(tmp_path, script(REGRESSION, train.replace("DRAW", "pass")), exact=True)
    assert quiet.report.digest == job.report.digest


def test_a_file_that_the_leader_wrote_is_there_for_all_after_the_loop(tmp_path):
    train = """
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    run.track(model=model, opt=opt)
    for phase in range(2):
        for step in run.steps(data, batch_size=8, micro_batch_size=2, epochs=1, shuffle=False):
            opt.zero_grad(); step.backward(loss_fn); opt.step()
            if step.index == 2 and run.is_leader:
                torch.save(model.state_dict(), run.output_dir / "best.pt")
        if phase == 0:
            model.load_state_dict(torch.load(run.output_dir / "best.pt"))
    """
    plain = """
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches(x, y, size=8)[:3] + batches(x, y, size=8):
        opt.zero_grad(); loss_fn(batch).backward(); opt.step()
    """
    check(tmp_path, REGRESSION, train, plain, steps=10)


def test_a_worker_that_leaves_never_runs_the_code_after_the_loop(tmp_path):
    train = """
    run.track(model=model)
    try:
        for step in run.steps(data, batch_size=8, micro_batch_size=2, epochs=1):
            step.backward(loss_fn)
    finally:
        print("reached", step.index)
    """
    with Job(tmp_path, script(REGRESSION, train), 3, [1, 3]) as job:
        job.run_to(1)
        job.resize(2)
        job.run_to(3)
        job.stop()
        job.resume(1)
        job.succeed()
    assert [line for line in job.lines() if "reached" in line] == ["reached 4"]
    assert torch.isfinite(job.load()["0.weight"]).all()


def test_several_workers_resume_from_the_end_of_a_loop(tmp_path):
    train = """
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    run.track(model=model, opt=opt)
    for phase in range(2):
        for step in run.steps(data, batch_size=8, micro_batch_size=2, epochs=1):
            opt.zero_grad(); step.backward(loss_fn); opt.step()
        model[0].bias.data /= 2
    """
    text = script(REGRESSION, train)
    with Job(tmp_path, text, 2, [7, 8], exact=True, patience=30) as job:
        job.run_to(7)
        job.kill(*job.until(lambda _: job.events("checkpoint")).workers)
        job.until(lambda _: job.events("resumed"))
        job.run_to(8)
        job.resize(3)  # this one replays the first loop
        assert job.succeed().digest == run(tmp_path, text, exact=True).report.digest
    assert [event.step for event in job.events("resumed")] == [5]


def test_evaluations_in_one_step_draw_different_numbers(tmp_path):
    """In the function, in the dataset and in the script afterwards. The first draws as if alone."""
    train = """
    class Noisy:
        __len__ = lambda self: 4
        __getitem__ = lambda self, index: torch.rand(())

    def draw():
        means = run.evaluate(
            Noisy(), lambda b: {"data": b.mean(), "fn": random.random()}, micro_batch_size=2
        )
        return means["data"], means["fn"], random.random()

    run.track(model=model)
    drawn = run.state["drawn"] = []
    for phase in range(2):
        for step in run.steps(data, batch_size=8, micro_batch_size=2, max_steps=3):
            step.backward(loss_fn)
            if step.index == 4:
                drawn.append([draw() for _ in range(run.params["times"])])
        drawn.append([draw() for _ in range(run.params["times"])])
    result = lambda: drawn
    """
    once = run(tmp_path, script(REGRESSION, train), params={"times": 1}).load()
    thrice = check(tmp_path, REGRESSION, train, steps=6, params={"times": 3}).load()
    assert [draws[0][:2] for draws in thrice] == [draws[0][:2] for draws in once]
    assert all(len(set(column)) == 3 for draws in thrice for column in zip(*draws, strict=True))
    # What a lone evaluation draws is part of exact mode's digest.
    assert once[1][0][1] == pytest.approx(0.7535437795084333, rel=1e-12)
