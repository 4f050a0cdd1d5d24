"""Real workers and real signals. These scripts do not load torch, and so start at once."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from surefoot.checkpoints import catalog
from surefoot.local_runner.runner import LocalAttempt
from surefoot.storage import Storage
from surefoot_harness.ray_cluster import alive
from surefoot_harness.waiting import until
from tests.support.jobs import run
from tests.support.torchrun import job_of, printed

pytest_plugins = ["tests.support.servers"]


def test_a_script_gets_every_variable_that_torchrun_sets(tmp_path):
    script = tmp_path / "dump.py"
    script.write_text(
        "import json, os\n"
        "with open(os.path.join(os.environ['OUT'], os.environ['RANK']), 'w') as file:\n"
        "    json.dump(dict(os.environ), file)\n"
    )
    outer = {"PATH": os.environ["PATH"], "LANG": "C.UTF-8", "OUT": str(tmp_path)}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([*launcher, *options, script], env=outer, check=True, capture_output=True)
    theirs = [json.loads((tmp_path / rank).read_text()) for rank in "01"]
    run(tmp_path, script.read_text(), 2, kind="torchrun", env={"OUT": str(tmp_path)})
    ours = [json.loads((tmp_path / rank).read_text()) for rank in "01"]
    for real, own in zip(theirs, ours, strict=True):
        on_import = ("KMP", "TORCHINDUCTOR")  # torch and its libraries set these for themselves
        names = {name for name in real.keys() - outer.keys() if not name.startswith(on_import)}
        assert names <= own.keys()
        same = {name for name in names if name.endswith(("RANK", "SIZE", "NAME", "THREADS"))}
        assert {name: own[name] for name in same} == {name: real[name] for name in same}
    assert len({(own["MASTER_ADDR"], own["MASTER_PORT"]) for own in ours}) == 1
    assert (ours[0]["GLOO_SOCKET_IFNAME"], ours[0]["NCCL_SOCKET_IFNAME"]) == ("lo", "=lo")


def test_arguments_params_secrets_logs_and_files(tmp_path):
    script = """
        print(sys.argv[1:], os.environ["SUREFOOT_PARAMS"], os.environ["TOKEN"], file=sys.stderr)
        (folder / "deep").mkdir(exist_ok=True)
        (folder / "deep" / f"{rank}.txt").write_text(f"from {rank}")
    """
    spec = {"entrypoint": "train.py --local-rank '${local_rank}' 'a b'", "params": {"lr": 0.5}}
    with job_of(tmp_path, script, 2, **spec, secret_values={"TOKEN": "hunter2"}) as job:
        job.succeed()
    assert sorted(job.lines()) == [
        f"""['--local-rank', '{rank}', 'a b'] {{"lr": 0.5}} ***""" for rank in "01"
    ]
    assert [job.artifact(f"deep/{rank}.txt") for rank in "01"] == [b"from 0", b"from 1"]


@pytest.mark.parametrize(
    ("ending", "reason", "details"),
    [
        ("int(os.environ['TOKEN'])", "failed: ValueError: invalid literal", "'***'"),
        ("sys.exit('no such dataset')", "exited with status 1", "no such dataset"),
        (
            "try: {}['a']\n    except KeyError as error: raise OSError('second') from error",
            "failed: OSError: second",
            "KeyError: 'a'",
        ),
    ],
)
def test_a_failing_rank_ends_the_job_with_its_own_words(tmp_path, ending, reason, details):
    script = f"if rank == 1:\n    {ending}\ntime.sleep(600)"
    with job_of(tmp_path, script, 2, secret_values={"TOKEN": "hunter2"}) as job:
        report = job.fail()
    assert report.reason.startswith(f"Rank 1 (w2) {reason}")
    assert details in report.error
    assert "hunter2" not in job.story()
    assert len(job.events("script_started")) == 1


def test_a_script_that_keeps_crashing_is_given_up(tmp_path):
    script = "print('try', os.environ['TORCHELASTIC_RESTART_COUNT']); os.kill(os.getpid(), 9)"
    with job_of(tmp_path, script) as job:
        assert "signal 9" in job.fail().reason
    assert printed(job, "try") == [[str(count)] for count in range(6)]


SAVES_ON_SIGTERM = """
    saves = folder / "saves"
    before = saves.read_text() if saves.exists() else ""

    def save(*_):
        if rank == 0:
            saves.write_text(before + os.environ["WORLD_SIZE"])
        sys.exit(0)

    signal.signal(signal.SIGTERM, save)
    print("running", rank, repr(before))
    time.sleep(600)
"""


def test_what_is_saved_on_sigterm_lasts_through_a_shrink_and_a_pause(tmp_path):
    with job_of(tmp_path, SAVES_ON_SIGTERM) as job:
        job.resize(2)
        printed(job, "running", 2)
        job.resize(1)
        assert printed(job, "running", 3)[2] == ["0", "'2'"]
        assert job.stop().phase == "stopped"
        assert job.artifact("saves") == b"21"
        job.resume(1)
        assert printed(job, "running", 4)[3] == ["0", "'21'"]


@pytest.mark.parametrize("ending", ["success", "cancel", "killed worker"])
def test_no_process_is_left(tmp_path, ending):
    script = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        plain = subprocess.Popen(["sleep", "600"])
        apart = subprocess.Popen(["sleep", "600"], start_new_session=True)
        print("pids", os.getpid(), plain.pid, apart.pid)
        time.sleep(float(os.environ["LASTS"]))
    """
    env = {"LASTS": "0" if ending == "success" else "600", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "0"}
    with job_of(tmp_path, script, env=env) as job:
        pids = list(map(int, printed(job, "pids")[0]))
        if ending == "success":
            job.succeed()
        elif ending == "cancel":
            assert job.stop("cancel").phase == "stopped"
            assert "outlasted its grace" in job.events("warning")[0].message
        else:
            job.kill(*job.report.workers)
            pids.pop()
            os.kill(int(printed(job, "pids")[0][2]), 9)  # nothing ties it to the dead worker
            pids += map(int, printed(job, "pids", 2)[1])
            job.stop("cancel")
        until(lambda: not any(map(alive, pids)), 20)


COUNTS = """
    (old,) = [*folder.glob("step-*")] or [None]
    step = int(old.read_text()) + 1 if old else 0
    (folder / f"step-{step}").write_text(str(step))
    if old:
        old.unlink()
    print("running", step)
    time.sleep(600)
"""


@pytest.mark.slow
def test_with_an_object_store_the_folder_follows_the_job_to_a_bare_node(tmp_path, s3_url):
    with job_of(tmp_path, COUNTS, checkpoint={"every": 0.2}, begin=in_s3(s3_url)) as job:
        stored = Storage(s3_url).job(job.launch.job_id)
        job.until(lambda _: "step-0" in catalog.list_artifacts(stored))  # while the script runs
        job.stop()
        assert not list((tmp_path / "cache").rglob("step-*"))
        job.resume(1)
        assert printed(job, "running", 2) == [["0"], ["1"]]
        job.stop()
    (artifact,) = catalog.list_artifacts(stored).values()
    assert stored.read(artifact.location) == b"1"
    assert stored.names("blobs") == [artifact.blob]


def in_s3(url):
    def begin(launch):
        stored = Storage(url).job(launch.job_id)
        Storage(launch.storage_url).job(launch.job_id).copy_to(catalog.CODE, stored, catalog.CODE)
        # Workers are forked from a process that may be older than these variables.
        aws = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
        return LocalAttempt(replace(launch, storage_url=url, worker_env=launch.worker_env | aws))

    return begin
