"""Open logs, the working folder, the files of other workers than the leader, and `run.cache`."""

import pytest

from surefoot.checkpoints import catalog
from surefoot.training.cache import cache_folder
from surefoot.workers import script_folders
from surefoot.workers.script_folders import WorkingFolder
from tests.support.cases import REGRESSION, script, upset
from tests.support.jobs import run

HEAD = REGRESSION + "from pathlib import Path\nrun.track(model=model)\n"
STEPS = "run.steps(data, batch_size=8, micro_batch_size=2, epochs=1)"


def test_a_log_that_is_opened_before_the_loop_has_every_row_once(tmp_path):
    train = f"""
    logs = [open(run.output_dir / "w.csv", "w"), open(run.output_dir / "a.csv", "a")]
    logs.append(open("here.csv", "w"))
    everyones = open(run.output_dir / "all.csv", "w")
    for log in (*logs, everyones):
        print("step", file=log)
    for epoch in range(2):
        for step in {STEPS}:
            step.backward(loss_fn)
            print(step.index, file=everyones)
            if run.is_leader:
                for log in logs:
                    print(step.index, file=log)
    """
    job = upset(tmp_path, script(HEAD, train), 2, 6, 8)
    for name in ("w.csv", "a.csv", "here.csv", "all.csv"):
        assert job.artifact(name).decode().split() == ["step", *map(str, range(10))], name


def test_a_log_that_only_the_leader_opens_and_a_kept_answer_outlive_that_leader(tmp_path):
    train = f"""
    is_main, late = run.is_leader, None
    early = open(run.output_dir / "early", "w") if is_main else None
    for epoch in range(2):
        for step in {STEPS}:
            step.backward(loss_fn)
            if is_main and step.index > 2:
                late = late or open(run.output_dir / "late", "w")
                print(step.index, file=late)
            if early:
                print(step.index, file=early)
    if is_main:
        Path("done").write_text(f"{{is_main}}")
    """
    job = upset(tmp_path, script(HEAD, train), 2, 4, 8)
    rows = [job.artifact(name).decode().split() for name in ("early", "late", "done")]
    assert rows == [list("0123456789"), list("3456789"), ["True"]]


def test_a_fork_goes_on_with_a_log_and_writes_its_own_settings(tmp_path):
    train = """
    (run.output_dir / "settings").write_text(str(run.params))
    log = open(run.output_dir / "log", "w")
    if run.is_leader:
        print("begins")
    for step in run.steps(data, batch_size=8, micro_batch_size=2, max_steps=run.params["steps"]):
        print(step.index, file=log)
    """
    source = run(tmp_path, text := script(HEAD, train), params={"steps": 2})
    fork = run(tmp_path, text, 2, source=source, start_from={"job": "it"}, params={"steps": 4})
    assert (fork.artifact("log"), fork.artifact("settings")) == (b"0\n1\n2\n3\n", b"{'steps': 4}")


def test_what_changes_in_the_working_folder_is_kept_and_restored(tmp_path):
    train = f"""
    os.mkdir("results")
    Path(".env").write_text("x"); Path("token.pem").write_text("x")
    for epoch in range(3):
        for step in {STEPS}:
            step.backward(loss_fn)
            if step.index == 3 and run.is_leader:
                Path("results/best").write_text("3")
        os.mkdir(f"epoch{{epoch}}")
        if run.is_leader:
            Path(f"epoch{{epoch}}/done").write_text("done")
        assert Path(f"epoch{{epoch}}/done").exists()
    if run.is_leader:
        Path("notes.txt").write_text("best at " + Path("results/best").read_text())
        Path("model.pt").write_text("the working folder's")
    """
    job = upset(
        tmp_path, script(HEAD, train), 2, 7, 12, files={"notes.txt": "old", "other.txt": ""}
    )
    done = {f"epoch{epoch}/done" for epoch in range(3)}
    others = {"model.pt", "working-folder/model.pt", "notes.txt", "results/best"}
    assert catalog.list_artifacts(job.storage).keys() == done | others
    assert job.artifact("notes.txt") == b"best at 3" and job.load()


def test_a_file_that_each_worker_maps_for_itself_is_not_replaced_by_the_leaders(tmp_path):
    train = f"""
    mine = np.memmap("mine", "int64", "w+", shape=4)
    for epoch in range(2):
        for step in {STEPS}:
            if step.index == 0:
                mine[:] = os.getpid(); mine.flush()
            step.backward(loss_fn)
            assert mine[0] == os.getpid()
    """
    run(tmp_path, script(HEAD, train), 2)


def test_a_download_in_the_set_up_and_what_is_past_the_limit_are_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(script_folders, "SETUP_LIMIT", (100, 10))
    monkeypatch.setattr(script_folders, "LIMIT", (3, 1000))
    warnings, working = [], tmp_path / "code"
    (working / "data").mkdir(parents=True)
    (working / "frames").mkdir()
    folders = WorkingFolder(working, warnings.append)
    (working / "data" / "corpus").write_bytes(bytes(50))
    (working / "settings").write_bytes(bytes(5))
    folders.end_setup()
    (working / "data" / "model").write_bytes(bytes(50))
    assert folders.scan().keys() == {"./settings", "./data/model"} and not warnings
    for number in range(3):
        (working / "frames" / str(number)).touch()
    assert folders.scan().keys() == {"./settings", "./data/model"}
    assert [text.split(":")[0] for text in warnings] == ["frames in the working folder is not kept"]


def test_the_files_of_every_worker_are_published(tmp_path):
    train = f"""
    for epoch in range(2):
        for step in {STEPS}:
            step.backward(loss_fn)
            with open(run.output_dir / f"trace-{{os.getpid()}}", "a") as trace:
                print(step.index, file=trace)
            (run.output_dir / "shared").write_text(str(run.is_leader))
    """
    job = run(tmp_path, script(HEAD, train), 3)
    traces = [name for name in catalog.list_artifacts(job.storage) if name.startswith("trace")]
    assert [job.artifact(name).decode().split() for name in traces] == [list("0123456789")] * 3
    assert job.artifact("shared") == b"True"


def test_a_worker_that_dies_while_it_fills_a_cache_leaves_nothing(tmp_path):
    filling = """
    with run.cache("rows") as folder:
        if not (folder / "rows").exists():
            with (folder / "rows").open("w") as file:
                print(*range(40), file=file, flush=True)
                die_once()
                print(*range(40, 100), file=file)
    result = lambda: len((folder / "rows").read_text().split())
    """
    assert run(tmp_path, script(filling)).load() == 100


@pytest.mark.parametrize(("written", "left"), [("new/file", ["lock", "old"]), ("old", [])])
def test_a_block_that_raises_leaves_nothing_and_nothing_half_changed(tmp_path, written, left):
    with cache_folder(tmp_path, "it") as folder:
        (folder / "old").write_text("whole")
        (folder / "lock").touch()
    with pytest.raises(KeyboardInterrupt), cache_folder(tmp_path, "it"):
        (folder / "lock").write_text("")
        (folder / "new").mkdir()
        (folder / written).write_text("half")
        raise KeyboardInterrupt
    assert sorted(path.name for path in folder.iterdir()) == left
