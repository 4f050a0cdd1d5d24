"""Code between loops sees in a replay what it saw the first time."""

import pytest
import torch

from surefoot.checkpoints import catalog
from tests.support.cases import REGRESSION, assert_close, ends_as_calm, failure, script, upset
from tests.support.jobs import Job, run

FIT = """
def fit(model, opt, data, steps):
    for step in run.steps(data, batch_size=8, micro_batch_size=4, max_steps=steps):
        opt.zero_grad(); step.backward(lambda b: F.mse_loss(model(b[0]), b[1])); opt.step()
"""
ROUNDS = """
import collections
Rollout = collections.namedtuple("Rollout", "seen wanted")
policy = nn.Linear(4, 1)
opt = torch.optim.Adam(policy.parameters(), 0.05)
run.track(policy=policy, opt=opt)
rewards, earlier, played = [], [], 0

@torch.no_grad()
def play():
    global played
    played += 1
    with open(os.environ["MARKS"] + "/played", "a") as file:
        file.write("x")
    seen = torch.randn(64, 4, device=device)
    return Rollout(seen, policy(seen).tanh() + 1)

for number in range(run.params["rounds"]):
    rollout = PLAY
    rewards.append(rollout.wanted.mean().item())
    earlier.append(rollout.wanted[:2].cpu() * 2)
    fit(policy, opt, TensorDataset(rollout.seen.cpu(), rollout.wanted.cpu()), 2)
result = lambda: (rewards, earlier, played)
"""


def test_a_teacher_labels_and_a_fold_is_scored_with_trained_weights(tmp_path):
    train = """
    scores = []
    for fold in range(2):
        teacher = nn.Linear(4, 1)
        opt = torch.optim.Adam(teacher.parameters(), 0.2)
        run.track(**{f"teacher{fold}": teacher, f"opt{fold}": opt})
        fit(teacher, opt, data, 3)
        scores.append(f"{F.mse_loss(teacher(x.to(device)), y.to(device)).item():.9f}")
    spread = opt.state[teacher.bias]["exp_avg_sq"] + teacher.bias.grad
    soft = (teacher(x.to(device)) + spread / 100).detach().cpu()
    sure = soft.flatten().abs() > 0.4
    opt = torch.optim.Adam(model.parameters(), 0.05)
    run.track(model=model, opt=opt)
    fit(model, opt, TensorDataset(x[sure], soft[sure]), 8)
    result = lambda: ([float(score) for score in scores], model.state_dict())
    """
    ends_as_calm(tmp_path, script(REGRESSION, FIT, train), 7, 9, 12)


@pytest.mark.parametrize("play", ["play()", "run.once(play)"])
@pytest.mark.slow
def test_rollouts_are_right_after_their_weights_have_been_dropped(tmp_path, play):
    text = script(FIT, ROUNDS.replace("PLAY", play))
    calm = run(tmp_path, text, exact=True, params={"rounds": 26})
    job = upset(tmp_path, text, 41, 45, 49, params={"rounds": 26})
    assert_close(job.load(), calm.load(), 0)
    assert job.report.digest == calm.report.digest and job.load()[2] == 26
    assert ((job.marks / "played").stat().st_size == 26) == ("once" in play)
    folders = {name.split("/")[1] for name in newest(job).files if name.startswith("recorded/")}
    assert sum("weights" in name for name in folders) == 17  # the first, and the newest 16


def newest(job):
    return catalog.list_checkpoints(job.storage)[0]


@pytest.mark.slow
def test_a_path_that_depends_on_the_weights_is_taken_again(tmp_path):
    train = """
    opt = torch.optim.SGD(model.parameters(), 0.1)
    run.track(model=model, opt=opt)
    start = model[2].bias.item()
    for epoch in range(50):
        fit(model, opt, TensorDataset(x, y + 5), 1)
        if model[2].bias.item() > start + 1:
            break
    assert 0 < epoch < 10, epoch
    for step in run.steps(data, batch_size=4, micro_batch_size=2, max_steps=16):
        opt.zero_grad(); step.backward(loss_fn); opt.step()
    """
    ends_as_calm(tmp_path, script(REGRESSION, FIT, train), 11, 13, 15)


@pytest.mark.slow
def test_weights_too_large_to_hold_come_from_the_storage(tmp_path):
    train = """
    from surefoot.training.state import journal, records
    journal.HELD_BYTES = records.HELD_BYTES = 0
    opt = torch.optim.SGD(model.parameters(), 0.1)
    run.track(model=model, opt=opt)
    fit(model, opt, data, 2)
    label = str(model(x.to(device)).sum().item())
    fit(model, opt, data, 8)
    result = lambda: float(label)
    """
    text = script(REGRESSION, FIT, train)
    ends_as_calm(tmp_path, text, 5, 7, 9, checkpoint={"every_steps": 1, "keep": 1})


def test_once_gives_all_workers_one_result_though_its_leader_dies(tmp_path):
    train = """
    def unrepeatable():
        die_once()
        return {"shift": torch.tensor(int.from_bytes(os.urandom(4)) / 2**32), "pad": np.ones(200)}

    drawn = run.once(unrepeatable)
    opt = torch.optim.SGD(model.parameters(), 0.1)
    run.track(model=model, opt=opt)
    data = TensorDataset(x, y + drawn["shift"])
    for step in run.steps(data, batch_size=8, micro_batch_size=2, epochs=2):
        opt.zero_grad(); step.backward(loss_fn)
        opt.param_groups[0]["lr"] = run.once(lambda: os.urandom(1)[0] / 9999); opt.step()
        step.log(shift=drawn["shift"])
    """
    with Job(tmp_path, script(REGRESSION, train), 2, [5]) as job:
        job.run_to(5)
        job.stop()
        job.resume(2)
        job.succeed()
    assert len(set(job.metric("shift").values())) == 1 and len(job.events("worker_lost")) == 1


def test_a_result_that_cannot_be_saved_is_refused(tmp_path):
    job = failure(tmp_path, "run.once(lambda: [open(os.devnull)])", workers=1)
    assert "holds a TextIOWrapper, which Surefoot cannot save" in job.report.reason


TUNE = """
opt = torch.optim.SGD(model.parameters(), run.params.get("lr", 0.0))
tokens = run.once(lambda: torch.ones(500))
run.track(model=model, opt=opt)
fit(model, opt, data, run.params.get("steps", 3))
"""


def test_a_fork_gets_what_the_script_did_after_its_last_loop(tmp_path):
    tail = "with torch.no_grad():\n    model[2].bias.fill_(7)\nmodel.eval()"
    text = script(REGRESSION, FIT.replace("; opt.step()", ""), TUNE, "assert model.training")
    source = run(
        tmp_path, script(REGRESSION, FIT, TUNE, tail), params={"lr": 0.1}, checkpoint={"keep": 1}
    )
    for start in ({"job": "it"}, {"job": "it", "only": ["model"]}):
        fork = run(tmp_path, text, 2, source=source, start_from=start, params={"steps": 5})
        assert torch.equal(fork.load()["2.bias"], source.load()["2.bias"])


def test_a_fork_keeps_its_own_settings_between_loops(tmp_path):
    train = """
    opt = torch.optim.SGD(model.parameters(), 0.1)
    run.track(model=model, opt=opt)
    fit(model, opt, data, 2)
    steps, score = run.params["steps"], model(x.to(device)).sum().item()
    fit(model, opt, data, steps)
    result = lambda: (steps, score, model.state_dict())
    """
    text = script(REGRESSION, FIT, train)
    source = run(tmp_path, text, exact=True, params={"steps": 2})
    spec = {"exact": True, "params": {"steps": 5}}
    fork = run(tmp_path, text, 2, source=source, start_from={"job": "it"}, **spec)
    assert_close(fork.load(), run(tmp_path, text, **spec).load(), 0)


@pytest.mark.slow
def test_a_fork_that_the_final_weights_do_not_fit_takes_those_of_the_loops_end(tmp_path):
    plain = script(REGRESSION, FIT, TUNE)
    source = run(
        tmp_path, script(REGRESSION, FIT, TUNE, "model.append(nn.Linear(1, 1))"), params={"lr": 0.1}
    )
    fork = run(tmp_path, plain, source=source, start_from={"job": "it", "only": ["model"]})
    assert "those of the last loop's end" in fork.events("warning")[0].message
    assert torch.equal(fork.load()["0.weight"], source.load()["0.weight"])


@pytest.mark.slow
def test_a_large_value_that_a_replay_cannot_make_again_is_named(tmp_path):
    train = """
    from surefoot.training.variables import script_variables
    script_variables.REPLAYED_BYTES = 0
    opt = torch.optim.SGD(model.parameters(), 0.1)
    run.track(model=model, opt=opt)
    fit(model, opt, data, 2)
    soft = model(x.to(device)).detach()
    fit(model, opt, data, 4)
    """
    with Job(tmp_path, script(REGRESSION, FIT, train), 1, [4]) as job:
        job.run_to(4)
        job.stop()
        lost = next(file for name, file in newest(job).files.items() if "-weights-" in name)
        job.storage.remove(lost.location("", ""))
        job.resume(1)
        assert "soft came out differently in a replay" in job.fail().reason
    assert "replayed without what call 0 recorded" in job.events("warning")[0].message
