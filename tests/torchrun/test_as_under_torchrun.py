"""What a script may count on under torchrun, and what Surefoot sees of it from outside."""

import gzip
import json

from surefoot.checkpoints import catalog
from surefoot.protocol.reports import MediaItem
from tests.support.torchrun import job_of, printed


def test_ranks_share_a_working_folder_that_lasts_and_can_be_downloaded(tmp_path):
    script = """
        last, out = pathlib.Path("last.ckpt"), pathlib.Path(sys.argv[1].partition("=")[2])
        if not pathlib.Path("stopped").exists():
            if rank == 0:
                last.write_text("step 50")
            while not last.exists():
                time.sleep(0.01)
            print("sees it")
            time.sleep(600)
        print("resumes", last.read_text(), json.dumps(sys.argv[2:], separators=",:"))
        (out / "model.pt").write_text("weights")
    """
    command = "train.py --out=${SUREFOOT_CHECKPOINT_DIR} ${params.name} lr=${params.opt.lr}"
    params = {"name": "a;$(b)", "opt": {"lr": 1e-5}}
    with job_of(tmp_path, script, 2, entrypoint=command, params=params) as job:
        printed(job, "sees", 2)
        job.stop()
        (job.storage.local_path / "working" / "code" / "stopped").touch()
        job.resume(2)
        job.succeed()
    assert printed(job, "resumes") == [["step", "50", '["a;$(b)","lr=1e-05"]']] * 2
    assert catalog.list_artifacts(job.storage).keys() == {"last.ckpt", "stopped", "model.pt"}
    assert not job.events("params_unread")


def test_tensorboard_files_are_charted_live_and_a_recovery_is_counted(tmp_path):
    script = """
        from tensorboard.summary import Writer
        saved, writer = pathlib.Path("saved"), Writer("runs") if rank == 0 else None
        first, last = (10, 30) if saved.exists() else (0, 15)
        for step in range(first + 1, last + 1) if writer else ():
            writer.add_scalar("train/loss", step / 2, step)
            writer.flush()
        while last == 15:
            time.sleep(600)
    """
    with job_of(tmp_path, script, 2) as job:
        workers = job.until(lambda report: report.step == 15).workers
        (job.storage.local_path / "working" / "code" / "saved").touch()
        job.kill(workers[1])
        assert job.succeed().step == 30
    assert job.metric("train/loss") == {step: step / 2 for step in range(1, 31)}
    (recovered,) = job.events("recovered")
    assert recovered.data["steps_redone"] == 5 and recovered.data["seconds"] > 0


def test_init_gives_log_params_and_output_dir_and_a_profile_is_taken(tmp_path):
    script = """
        import surefoot, torch
        run = surefoot.init()
        for i in range(3):
            run.log(loss=torch.tensor(run.params["scale"] * i + rank))
        run.log(step=9, sample="hunter2 says hi")
        (run.output_dir / f"{rank}.txt").write_text(f"{run.id} {run.is_leader} {run.device}")
        weight = torch.ones(3, 3, requires_grad=True)
        opt = torch.optim.SGD([weight], 0.0)
        print("training")
        while not pathlib.Path(os.environ["MARKS"], "end").exists():
            (weight @ weight).sum().backward()
            opt.step()
            time.sleep(0.02)
    """
    spec = {"params": {"scale": 2, "lr": 1}, "secret_values": {"TOKEN": "hunter2"}}
    with job_of(tmp_path, script, 2, device="cpu", **spec) as job:
        printed(job, "training", 2)
        paths = [answer["path"] for answer in job.ask("profile", 2).values()]
        job.until(lambda _: set(paths) <= catalog.list_artifacts(job.storage).keys())
        (job.marks / "end").touch()
        job.succeed()
    for path in paths:
        names = [
            it["name"] for it in json.loads(gzip.decompress(job.artifact(path)))["traceEvents"]
        ]
        assert names.count("aten::matmul") == 2
    assert job.metric("loss") == {0: 0, 1: 2, 2: 4}
    (text,) = (it for it in job.records if isinstance(it, MediaItem))
    assert (text.step, text.data) == (9, b"*** says hi")
    told = [job.artifact(f"{rank}.txt").decode() for rank in "01"]
    assert told == [f"{job.launch.job_id} {leads} cpu" for leads in (True, False)]
    assert [event.data["names"] for event in job.events("params_unread")] == [["lr"]]


def test_ranks_that_all_sit_still_are_restarted_and_quiet_work_is_left_alone(tmp_path):
    script = """
        def wait_for_a_dead_peer():
            time.sleep(600)
        def work():
            time.sleep(0.1)
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            print("waiting")
            wait_for_a_dead_peer()
        for _ in range(25):  # for longer than the limit, without a word
            work()
            time.sleep(0.1)
    """
    with job_of(tmp_path, script, 2, step_timeout=3) as job:
        printed(job, "waiting", 2)
        stacks = [answer["stack"] for answer in job.ask("stack").values()]
        job.succeed()
    (stuck,) = job.events("worker_stuck")
    assert all("in wait_for_a_dead_peer" in stack for stack in stacks)
    assert stuck.message.count("in wait_for_a_dead_peer") == 2
    assert len(job.events("script_started")) == 2
    (recovered,) = job.events("recovered")
    assert recovered.data["steps_redone"] is None and recovered.data["seconds"] >= 3


def test_an_error_that_is_only_printed_is_in_the_reason(tmp_path):
    script = "print('Could not override lr.\\n\\nSet FULL_ERROR=1.'); sys.exit(1)"
    with job_of(tmp_path, script) as job:
        assert job.fail().reason.endswith("printed: Could not override lr. | Set FULL_ERROR=1.")
