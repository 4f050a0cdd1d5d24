import csv
import json
import math
import signal
import subprocess
import sys

import pytest

from surefoot import Client
from surefoot.protocol.reports import LogLine, MetricPoint, WorkerInfo
from surefoot_api.demo import show
from tests.support.folders import write
from tests.support.verbs import as_json, cli

pytest_plugins = ["tests.support.service"]


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "train.py").touch()
    (tmp_path / "project" / "job.yaml").write_text("name: mine\nentrypoint: train.py\n")
    return tmp_path / "project" / "job.yaml"


def test_help_loads_nothing_heavy():
    program = (
        "import sys; from surefoot_api.cli import app; app(['--help'], standalone_mode=False); "
        "print({'torch', 'ray', 'sqlalchemy', 'fastapi'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "submit" in output and output.endswith("set()\n")


def test_submit_says_what_goes_up_and_what_stays(api, spec):
    files = {"data/a.csv": "0" * 5000, "lib/a.py": "pass", ".env": "A=1", "x.log": ""}
    write(spec.parent, files | {".gitignore": "*.log"})
    assert cli("submit", spec, "--dry-run").stdout.splitlines() == [
        "send  .gitignore  (5 bytes)",
        "send  data/a.csv  (5.0 kB)",
        "send  job.yaml  (32 bytes)",
        "send  lib/a.py  (4 bytes)",
        "send  train.py  (0 bytes)",
        "skip  .env  (it usually holds credentials)",
        "skip  x.log  (it matches `*.log` in .gitignore:1)",
        "Would upload 5 files, 5.0 kB. Largest folders: data/ (5.0 kB), lib/ (4 bytes).",
    ]
    listed = as_json("submit", spec, "--dry-run")
    assert api.is_empty()
    done = cli("submit", spec, "-d")
    assert "Uploading 5 files, 5.0 kB. Largest folders: data/ (5.0 kB)" in done.stderr
    assert "Left out, as it usually holds credentials: .env" in done.stderr
    assert api.stored_code(done.stdout.strip()).keys() == listed["files"].keys()


def test_download_replaces_a_different_file_only_when_told_to(api, tmp_path):
    api.checkpoint(job := api.submit(), 1, artifacts={"model.pt": b"new"})
    folder = write(tmp_path / "out", {"model.pt": "old"})
    assert "--overwrite" in cli("download", job, "-o", folder, code=1).stderr
    assert (folder / "model.pt").read_text() == "old"
    cli("download", job, "-o", folder, "--overwrite")
    assert (folder / "model.pt").read_text() == "new"


def test_a_job_from_submit_to_delete(api, spec, tmp_path):
    job = cli("submit", spec, "-d", "--set", "workers=1..2").stdout.strip()
    assert as_json("status", "mine")["id"] == job
    assert "now asks for 2..4, and has 0" in cli("scale", job[:5], "2..4").stdout
    cli("priority", "mine", "-3")
    assert as_json("ps")[0]["spec"]["priority"] == -3
    assert "is paused" in cli("pause", "mine").stdout
    assert as_json("ps", "--state", "queued") == []
    assert "is queued" in cli("resume", "mine").stdout
    api.move(job, "running")
    assert "is cancelling" in cli("cancel", "mine").stdout
    api.move(job, "cancelled")

    assert "nothing" in cli("download", "mine", "-o", tmp_path / "out", code=1).stderr
    api.checkpoint(job, 3, artifacts={"model.pt": b"m"})
    assert (
        "model.pt" in cli("artifacts", "mine").stdout and "timer" in cli("checkpoints", job).stdout
    )
    cli("download", "mine", "-o", tmp_path / "out")
    assert (tmp_path / "out" / "model.pt").read_bytes() == b"m"
    cli("delete", "mine", input="n\n", code=1)
    cli("delete", "mine", "--yes")
    assert api.is_empty()


def test_wait_has_an_exit_code_for_each_outcome(api):
    cli("wait", api.submit(), "--timeout", "0", code=5)
    for state, code in {"succeeded": 0, "failed": 3, "cancelled": 4}.items():
        api.move(job := api.submit(), state)
        assert json.loads(cli("wait", job, "--json", code=code).stdout)["state"] == state
    cli("wait", "absent", code=1)
    cli("wait", "absent", "--timeout", "soon", code=2)


@pytest.mark.parametrize("interrupted", [False, True])
def test_submit_follows_the_job(api, spec, interrupted):
    command = [sys.executable, "-m", "surefoot_api.cli", "submit", spec]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background jobs, this test run perhaps among them, ignore SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        job = process.stdout.readline().strip()
        api.print(job, "epoch 1")
        assert process.stdout.readline() == "[w1] epoch 1\n"
        if interrupted:
            process.send_signal(signal.SIGINT)
        else:
            api.move(job, "failed", "The script raised", error="Traceback: boom")
        errors = process.communicate(timeout=60)[1]
    if interrupted:
        assert (process.returncode, f"surefoot cancel {job}" in errors) == (130, True)
        assert api.http.get(f"/jobs/{job}").json()["wanted"] == "running"
    else:
        assert (process.returncode, "Traceback: boom" in errors) == (3, True)


def test_users_text_stays_text(api):
    name, hostile = "[/red] :smile: [link=x]", "\x1b]0;title\x07\x9b2J\r[bold]x"
    job = api.submit(name=name, params={"p": hostile})
    api.move(job, "running", hostile, workers=[WorkerInfo("w1", "n1", "training")])
    api.print(job, hostile, "\x1b[32mgreen\x1b[0m")
    api.record(job, [MetricPoint(0, hostile, 0, math.nan)])
    for verb in (["ps"], ["status", job], ["logs", job], ["events", job], ["metrics", job]):
        shown = cli(*verb).stdout
        assert "\\x1b]0;title\\x07\\x9b2J\\r[bold]x" in shown
        assert shown.replace("\n", "").isprintable()
        assert as_json(*verb)
    assert name in cli("ps").stdout and "[w1] green\n" in cli("logs", job).stdout
    assert as_json("logs", job)[0]["text"] == hostile


def test_logs_say_when_lines_were_rotated_out(api):
    job = api.submit()
    api.record(job, [LogLine(0, "w1", str(n)) for n in range(5)], max_log_bytes=130)
    api.move(job, "succeeded")
    for flags in ([], ["-f"]):
        result = cli("logs", job, *flags)
        assert (result.stdout, "3 lines were rotated" in result.stderr) == (
            "[w1] 3\n[w1] 4\n",
            True,
        )


def test_cluster_and_tokens(api, monkeypatch):
    api.snapshot(gpus=4)
    assert "0/4" in cli("cluster").stdout and as_json("cluster")["nodes"][0]["cpus"] == 8
    token = cli("token", "create", "wall", "--role", "viewer").stdout.strip()
    assert "viewer" in cli("token", "list").stdout
    assert "admin" in cli("token", "list", env={"SUREFOOT_TOKEN": token}, code=1).stderr
    cli("token", "revoke", "wall")
    assert "revoked" in cli("ps", env={"SUREFOOT_TOKEN": token}, code=1).stderr


def test_errors_are_one_clear_message(api, spec):
    assert "did you mean workers" in cli("submit", spec, "--set", "worker=2", code=1).stderr
    assert "No such file" in cli("submit", spec.with_name("absent.yaml"), code=1).stderr
    no_server = cli("ps", env={"SUREFOOT_HOME": str(spec.parent)}, code=1)
    assert "surefoot server" in no_server.stderr


def test_export_and_the_dashboard_link(api, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = api.submit()
    api.record(job, [MetricPoint(0, name, 3, 0.5) for name in ("loss", "accuracy", "sys/gain")])

    def names(*options):
        with (tmp_path / cli("export", job, *options).stdout.strip()).open(
            encoding="utf-8-sig"
        ) as file:
            return [row["name"] for row in csv.DictReader(file)]

    assert names() == ["accuracy", "loss"] and (tmp_path / f"{job}.csv").exists()
    assert names("--system", "-o", "all/of.csv") == ["accuracy", "loss", "sys/gain"]
    assert names("--name", "loss") == ["loss"]
    assert "is a folder" in cli("export", job, "-o", "all", code=1).stderr
    cli("export", job, "--format", "tensorboard")
    (events,) = (tmp_path / "runs" / job).iterdir()
    assert "tfevents" in events.name and b"accuracy" in events.read_bytes()
    link = f"{api.url}/signin#token={api.settings.home_token()}&next=/jobs/{job}\n"
    assert cli("dashboard", "train").stdout == link


def test_the_demos_link_holds_the_token_only_on_a_terminal(api, api_home, monkeypatch):
    token = api.settings.home_token()
    assert token not in show._link(Client(), "/jobs/a", api_home)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert show._link(Client(), "/jobs/a", api_home).endswith(f"#token={token}&next=/jobs/a")
