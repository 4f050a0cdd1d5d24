"""A script with a short loop for each epoch: its costs do not grow, and nothing is lost for it."""

import json

import torch

from surefoot.checkpoints import catalog
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.training.state.records import KEPT_LOOPS
from surefoot.training.state.training_state import TrainingState, journal_in
from tests.support.cases import script
from tests.support.jobs import Job, run

LOOPS = 40
TRAIN = f"""
import json, time
model, data = nn.Linear(4, 1), torch.randn(8, 4)
opt = torch.optim.SGD(model.parameters(), 0.01)
run.track(model=model, opt=opt)
run.state["history"] = list(range(1000))
for epoch in range({LOOPS}):
    for step in run.steps(data, batch_size=4, micro_batch_size=2, epochs=1):
        opt.zero_grad(); step.backward(lambda batch: model(batch).square().mean()); opt.step()
        run.state["history"].append(step.index / 7)
    assert run.state["history"] == [*range(1000), *(it / 7 for it in range(2 * epoch + 2))]
    between(epoch)
"""
PLAIN = script("between = lambda epoch: None", TRAIN)
NEVER = {"checkpoint": {"every": "never"}, "exact": True}
FIRST = [2 * loop for loop in range(1, KEPT_LOOPS + 2)]  # the loops that a replay has in full


def saved_steps(job):
    return [event.step for event in job.events("checkpoint")]


def newest(job):
    manifest = catalog.list_checkpoints(job.storage)[0]
    return manifest, Snapshot.read(job.storage, manifest.folder, manifest)


def test_later_loops_share_a_checkpoint_and_a_growing_list_is_recorded_once(tmp_path):
    job = run(tmp_path, PLAIN, **NEVER)
    assert [step for step in saved_steps(job) if step not in FIRST] == [2 * LOOPS]
    manifest, snapshot = newest(job)
    first, *later = map(len, journal_in(snapshot))
    assert not manifest.final and max(later) < 1500 < first / 2


def test_a_journal_of_any_length_comes_back_whole():
    for length in (0, 255, 256, 600):
        journal = [b"%d" % (number * length) for number in range(length)]
        state = TrainingState(torch.device("cpu"), journal=journal)
        assert journal_in(state.capture(copy=True)) == journal


def test_every_steps_and_the_best_are_still_saved(tmp_path):
    logging = "between = lambda epoch: run.log(score=-abs(epoch - 30) if epoch > 28 else -99)"
    policy = {"every_steps": 50, "keep_best": {"metric": "score", "goal": "maximize"}}
    job = run(tmp_path, script(logging, TRAIN), checkpoint=policy)
    assert [step for step in saved_steps(job) if step not in FIRST] == [50, 60, 62, 2 * LOOPS]
    steps = {it.name: it.step for it in catalog.list_checkpoints(job.storage)}
    assert steps[catalog.read_best(job.storage).name] == 62


def test_one_that_no_loop_follows_is_written_by_the_timer(tmp_path):
    waiting = f"""
    def between(epoch):
        while epoch == {LOOPS - 1} and not os.path.exists(os.environ["MARKS"] + "/go"):
            time.sleep(0.01)
    """
    with Job(tmp_path, script(waiting, TRAIN), checkpoint={"every": "1s"}) as job:
        job.until(lambda _: 2 * LOOPS in saved_steps(job))
        (job.marks / "go").touch()
        job.succeed()


def test_a_joiner_gets_a_checkpoint_to_replay_them_from_and_a_resume_replays_them_too(tmp_path):
    # The leader stands between two loops until the joiner has got there by itself.
    meeting = """
    import time
    from surefoot.workers.elastic import checkpointer
    checkpointer._LOOP_ENDS_EVERY = 3600

    def wait_for(mark):
        while not os.path.exists(f"{os.environ['MARKS']}/{mark}"):
            time.sleep(0.01)

    if not once("founder"):  # one that came before the checkpoint would wait for the job's state
        wait_for("saved")

    def between(epoch):
        if epoch == 30:
            once("first") or once("second")
            wait_for("second")
    """
    with Job(tmp_path, script(meeting, TRAIN), 1, [71], **NEVER) as job:
        job.until(lambda _: (job.marks / "first").exists())
        assert 62 not in saved_steps(job)
        job.resize(2)
        job.until(lambda _: 62 in saved_steps(job))
        (job.marks / "saved").touch()
        for worker in job.run_to(71).workers:
            job.kill(worker)
        job.succeed()
    assert job.events("resumed")
    assert job.report.digest == run(tmp_path, PLAIN, **NEVER).report.digest


def test_the_newest_checkpoint_has_the_last_weights_though_their_leader_died(tmp_path):
    dying = f"""
    def between(epoch):
        if epoch == {LOOPS - 1} and run.is_leader:
            die_once()
            print(json.dumps(model.weight.tolist()))
    """
    with Job(tmp_path, script(dying, TRAIN), 2, **NEVER) as job:
        job.succeed()
    manifest, snapshot = newest(job)
    assert manifest.step == 2 * LOOPS and not job.events("resumed")
    assert snapshot.part("object/model")["weight"].tolist() == json.loads(job.lines()[-1])
