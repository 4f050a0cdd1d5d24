"""`run.output_dir` through the leader's death and faults of the storage."""

import json
import shutil

import pytest

from surefoot.checkpoints import catalog
from tests.support.cases import REGRESSION, script
from tests.support.jobs import Job, run

# Hooks such as BEFORE are replaced with a fault.
TRAIN = """
run.track(model=model)
for step in run.steps(data, batch_size=8, micro_batch_size=2, max_steps=6):
    step.backward(lambda batch: (IN_LOSS, loss_fn(batch))[1])
    if step.index in (1, 3):
        run.state["best"] = step.index
        if run.is_leader:
            BEFORE
            (run.output_dir / "best.pt").write_text(str(step.index) * 1000)
            with open(run.output_dir / "log", "a") as log:
                log.write(f"{step.index} ")
            AFTER
result = lambda: run.state["best"]
"""
# Each access to a blob hangs while MARKS/hang is there, and a read fails once after MARKS/fail.
STORAGE = """
import pathlib, time
from surefoot.storage import Storage
marks, create, open_ = pathlib.Path(os.environ["MARKS"]), Storage.create, Storage.open

def wait(path):
    while path.startswith("blobs/") and (marks / "hang").exists():
        once("hanging")
        time.sleep(0.01)

def open_blob(storage, path):
    wait(path)
    file = open_(storage, path)
    if (marks / "fail").exists() and once("failed"):
        file.close()  # so that it opens, and cannot be read
    return file

Storage.create = lambda storage, path: wait(path) or create(storage, path)
Storage.open = open_blob
"""


def text(*setup, **hooks):
    train = TRAIN
    for name in ("IN_LOSS", "BEFORE", "AFTER"):
        train = train.replace(name, hooks.get(name.lower(), "None"))
    return script(*setup, REGRESSION, train)


def assert_whole(job):
    assert job.load() == 3
    assert (job.artifact("best.pt"), job.artifact("log")) == (b"3" * 1000, b"1 3 ")


@pytest.mark.parametrize("where", ["in_loss", "before", "after"])
def test_the_files_agree_with_the_state_wherever_the_leader_dies(tmp_path, where):
    job = run(tmp_path, text(**{where: "step.index == 3 and run.is_leader and die_once()"}), 2)
    assert len(job.events("worker_lost")) == 1 and not job.events("resumed")
    assert_whole(job)


def test_training_goes_on_while_the_storage_hangs_and_the_leader_dies(tmp_path):
    with Job(tmp_path, text(STORAGE), 2, [1, 3, 5], checkpoint={"every_steps": 2}) as job:
        job.run_to(1)
        (job.marks / "hang").touch()
        for step in (3, 5):
            job.kill(next(worker for worker in job.run_to(step).workers if worker.leader))
        assert (job.marks / "hanging").exists() and not catalog.list_artifacts(job.storage)
        (job.marks / "hang").unlink()
        job.succeed()
    assert not job.events("resumed")
    assert_whole(job)


def test_a_joiner_whose_read_fails_damages_no_file_when_it_leads(tmp_path):
    with Job(tmp_path, text(STORAGE), 1, [2, 3]) as job:
        (first,) = job.run_to(2).workers
        job.until(lambda _: catalog.list_artifacts(job.storage))
        (job.marks / "fail").touch()
        job.resize(2)
        job.run_to(3)
        job.kill(first)
        job.succeed()
    assert (job.marks / "failed").exists()
    assert_whole(job)


def test_a_resumed_job_does_not_go_on_without_its_files(tmp_path):
    with Job(tmp_path, text(), 1, [2]) as job:
        job.run_to(2)
        job.stop()
        blob = job.storage.local_path / catalog.list_artifacts(job.storage)["log"].location
        blob.rename(tmp_path / "away")
        blob.mkdir()  # which is there, and cannot be read
        job.resume(1)
        job.until(lambda _: job.events("worker_lost"))
        blob.rmdir()
        (tmp_path / "away").rename(blob)
        job.succeed()
    assert "The storage cannot be read" in job.events("worker_lost")[0].message
    assert job.events("worker_lost")[0].data["cause"] == "storage" and not job.report.avoid
    assert_whole(job)


def test_files_written_while_the_mount_is_lost_are_stored_once_it_is_back(tmp_path):
    mounted, away = tmp_path / "storage", tmp_path / "away"
    with Job(tmp_path, text(), 1, [3, 5]) as job:
        job.run_to(3)
        job.until(lambda _: catalog.list_artifacts(job.storage))
        mounted.rename(away)
        job.run_to(5)
        job.until(lambda _: job.events("storage_failed") or len(job.storage.names("blobs")) == 2)
        shutil.rmtree(mounted, ignore_errors=True)
        away.rename(mounted)
        job.succeed()
    assert_whole(job)


def test_a_checkpoint_whose_output_file_is_damaged_is_passed_over(tmp_path):
    with Job(tmp_path, text(), 1, [5], checkpoint={"every_steps": 2, "keep": 5}) as job:
        job.run_to(5)
        job.until(lambda _: len(catalog.list_checkpoints(job.storage)) == 2)
        job.stop()
        job.storage.write(catalog.list_artifacts(job.storage)["best.pt"].location, b"x" * 1000)
        job.resume(1)
        job.succeed()
    assert [event.step for event in job.events("resumed")] == [2]
    assert "best.pt does not match its checksum" in job.events("checkpoint_invalid")[0].message
    assert_whole(job)


def test_a_file_that_every_worker_writes_survives_its_leader(tmp_path):
    train = """
    run.track(model=model)
    for step in run.steps(data, batch_size=8, micro_batch_size=2, max_steps=6):
        step.backward(loss_fn)
        if step.index in (0, 4):
            (run.output_dir / "last").write_text(str(step.index))
        if step.index == 4 and run._session.group.rank == 0:
            die_once()
    """
    job = run(tmp_path, script(REGRESSION, train), 2, checkpoint={"every_steps": 2})
    assert job.events("worker_lost") and job.artifact("last") == b"4"


@pytest.mark.parametrize("spec", [{"exact": True}, {"sync": "local_sgd"}], ids=str)
def test_workers_need_not_all_ask_who_leads_in_a_step(tmp_path, spec):
    """As when a script prints every few seconds, by each worker's own clock."""
    train = """
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    run.track(model=model, opt=opt)
    for step in run.steps(data, batch_size=6, micro_batch_size=2, max_steps=7):
        opt.zero_grad(); step.backward(loss_fn); opt.step()
        if ASKING >> run._session.group.rank & 1 and run.is_leader:
            print("led", step.index)
    """
    spec = {**spec, "workers": 3}
    asking = run(tmp_path, script(REGRESSION, train.replace("ASKING", "(step.index + 7)")), **spec)
    quiet = run(tmp_path, script(REGRESSION, train.replace("ASKING", "0")), **spec)
    assert asking.lines() == [f"led {step}" for step in (0, 2, 4, 6)]
    assert asking.report.digest == quiet.report.digest


def test_a_worker_does_not_wait_for_the_leader_while_it_holds_a_cache(tmp_path):
    train = """
    run.track(model=model)
    for step in run.steps(data, batch_size=8, micro_batch_size=2, max_steps=1):
        step.backward(loss_fn)
        while run._session.group.rank == 0 and not os.path.exists(os.environ["MARKS"] + "/in"): pass
        with run.cache("shared"):
            once("in")
            print(run.is_leader)
    """
    assert sorted(run(tmp_path, script(REGRESSION, train), 2, patience=30).lines()) == [
        "False",
        "True",
    ]


def test_only_the_new_rows_of_a_log_travel_and_a_checkpoint_sees_every_change(tmp_path):
    train = """
    import json
    from surefoot.training.comm.transport import Transport
    sent, send_to_all = [0], Transport.send_to_all
    Transport.send_to_all = lambda *it: sent.append(it[1].nbytes) or send_to_all(*it)
    run.track(model=model)
    for step in run.steps(data, batch_size=8, micro_batch_size=2, max_steps=9):
        step.backward(loss_fn)
        if run.is_leader:
            with open(run.output_dir / "log", "r+b" if step.index else "wb") as log:
                if step.index == 5:
                    log.seek(SIZE // 2)
                    log.write(b"!")
                log.seek(0, os.SEEK_END)
                log.write(b"row" if step.index else bytes(SIZE))
            if step.index == 4:
                print(json.dumps(sum(sent)))
            if step.index == 7:
                die_once()
    """
    size = 9 << 20  # more than one chunk
    spec = {"checkpoint": {"every_steps": 6}}
    job = run(tmp_path, script(f"SIZE = {size}", REGRESSION, train), 3, **spec)
    assert size < json.loads(job.lines()[0]) < size + 10_000
    expected = bytearray(size) + b"row" * 8
    expected[size // 2] = ord("!")
    assert job.events("worker_lost") and job.artifact("log") == expected


def test_copies_of_replaced_and_deleted_files_leave_the_disk(tmp_path):
    train = """
    run.track(model=model)
    for step in run.steps(data, batch_size=8, micro_batch_size=2, max_steps=12):
        step.backward(loss_fn)
        if run.is_leader:
            import shutil
            shutil.rmtree(run.output_dir / f"step{step.index - 1}", ignore_errors=True)
            (run.output_dir / f"step{step.index}").mkdir()
            (run.output_dir / f"step{step.index}" / "weights").write_text(str(step.index))
        if step.index == 10 and run._session.group.rank == 1:
            print(len(os.listdir(run.output_dir.with_name("blobs"))))
    print(*os.listdir(run.output_dir))
    """
    with Job(tmp_path, script(REGRESSION, train), 1, [3]) as job:
        job.run_to(3)
        job.until(lambda _: catalog.list_artifacts(job.storage))
        job.resize(2)
        job.succeed()
    assert sorted(job.lines()) == ["1", "step11", "step11"]
    assert catalog.list_artifacts(job.storage).keys() == {"step11/weights", "model.pt"}
