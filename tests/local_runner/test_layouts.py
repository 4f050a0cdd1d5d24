"""Ordinary projects run alike under `submit`, `run` and `verify`."""

import re
import subprocess
import sys

import pytest

from surefoot.checkpoints import catalog
from surefoot.client.packing import LOCAL_LIMITS, pack
from surefoot_harness.ray_cluster import clean_env
from surefoot_harness.server import Server
from tests.support.folders import write
from tests.support.jobs import Job
from tests.support.layouts import INSTALLED, PLAIN, lay_out

RAN = "ran __main__ --x 1"


def verb(name, spec, home):
    command = [sys.executable, "-m", "surefoot_api.cli", name, spec]
    env = clean_env() | {"HOME": str(home)}
    done = subprocess.run(command, cwd=home, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with Server(folder / "home", "--cpus", 2, env={"SUREFOOT_CACHE_DIR": str(folder)}) as server:
        yield server


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.parametrize("layout", [*PLAIN, *INSTALLED])
def test_a_layout_gives_one_result_under_every_verb(layout, server, tmp_path):
    spec = lay_out(tmp_path / "project", *(PLAIN | INSTALLED)[layout])
    before = set(spec.parent.rglob("*"))
    job = server.client.submit(spec)
    ran = verb("run", spec, tmp_path)
    assert "identical, bit for bit, after each of 12 steps" in verb("verify", spec, tmp_path)
    job = server.client.wait(job, 240)
    assert job["state"] == "succeeded", server.describe(job)
    assert RAN in [line["text"] for line in server.client.logs(job)]
    assert ran == f"{RAN}\ndigest {job['digest']}\n"
    new = set(spec.parent.rglob("*")) - before
    assert [path for path in new if "__pycache__" not in path.parts] == []


def uploaded(folder, project, **spec):
    job = Job(folder, "", **spec)
    with job.storage.create(catalog.CODE) as archive:
        pack(project, job.launch.spec.command, archive, LOCAL_LIMITS)
    return job


@pytest.mark.parametrize("layout", PLAIN)
def test_a_layout_under_torchrun(layout, tmp_path):
    files, spec = PLAIN[layout]
    short = {
        name: re.sub(r"(?s)\nrun = .*\nprint", "\nprint", text).replace(", torch, surefoot", "")
        for name, text in files.items()
    }
    with uploaded(tmp_path, write(tmp_path / "project", short), kind="torchrun", **spec) as job:
        job.succeed()
    assert job.lines() == [RAN]


@pytest.mark.parametrize(
    ("kind", "script", "told"),
    [
        ("surefoot", "open('data/poems/train.bin')", "`*.bin` in .gitignore:2"),
        ("torchrun", "open(os.path.abspath('data/poems/train.bin'))", "!data/poems/train.bin"),
        ("torchrun", "os.listdir('./weights/base')", "`weights/` in .gitignore:1"),
        ("torchrun", "import local_settings", "`local_*` in .gitignore:3"),
        ("torchrun", "open('.env')", "usually holds credentials"),
        ("torchrun", "open('data/poems/val.bin')", None),
    ],
)
def test_a_missing_file_is_traced_to_the_rule_that_left_it_out(tmp_path, kind, script, told):
    files = ["data/poems/train.bin", "weights/base/a.pt", "local_settings.py", ".env"]
    project = write(tmp_path / "project", files)
    write(project, {"train.py": f"import os\n{script}", ".gitignore": "weights/\n*.bin\nlocal_*"})
    with uploaded(tmp_path, project, kind=kind) as job:
        reason = job.fail().reason
    assert told in reason if told else "left out" not in reason
