"""A server under its default settings shows nothing to the network, or to other users."""

import ipaddress
import os
import pty
import subprocess

import psutil
import pytest

from surefoot_harness.server import Server
from surefoot_harness.waiting import until
from tests.support.paced import PacedJob

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(600)]
pytest_plugins = ["tests.support.servers"]

DDP = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
print("connected")
time.sleep(600)
"""
PRINTS_ITS_ENVIRONMENT = "import os\nfor item in os.environ.items(): print(*item, sep='=')"
OWN = {
    "AWS_SECRET_ACCESS_KEY": "aws-secret",
    "GITHUB_TOKEN": "ghp-secret",
    "PGPASSWORD": "pg-secret",
}
OWN["PIP_INDEX_URL"] = "https://me:pip-secret@127.0.0.1:1/simple"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("open") / "home"
    home.mkdir()
    home.chmod(0o755)
    before = os.umask(0)
    try:
        with Server(home, "--cpus", 4, "--gpus", 0, env=OWN) as server:
            os.umask(before)
            yield server
    finally:
        os.umask(before)


def submit(server, folder, script, **spec):
    (folder / "main.py").write_text(script)
    spec = {"entrypoint": "main.py", "kind": "torchrun", "resources": {"cpu": 1}, **spec}
    return server.client.submit(spec, folder / "main.py")


def environment_of_a_job(server, folder):
    job = submit(server, folder, PRINTS_ITS_ENVIRONMENT, env={"WANDB_API_KEY": "wandb-secret"})
    assert server.client.wait(job, 120)["state"] == "succeeded", server.describe(job)
    return dict(line["text"].partition("=")[::2] for line in server.client.logs(job))


def test_every_kind_of_job_listens_on_loopback_alone(server, tmp_path):
    own = PacedJob(server, tmp_path, workers=2)
    ddp = submit(server, tmp_path, DDP, workers=2)
    own.trains(workers=2)
    server.until(ddp, lambda _: len(list(server.client.logs(ddp, search="connected"))) == 2)
    top = psutil.Process(server.process.pid)
    # Workers leave their parents, but keep this variable.
    mine = {top.pid} | {
        process.pid
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("PIP_INDEX_URL") == OWN["PIP_INDEX_URL"]
    }
    workers = {
        worker["pid"] for job in (own.id, ddp) for worker in server.client.job(job)["workers"]
    }
    listening = [it for it in psutil.net_connections() if it.status == "LISTEN" and it.pid in mine]
    assert len(workers) == 4 and workers <= {it.pid for it in listening}
    assert any("store_server" in " ".join(psutil.Process(it.pid).cmdline()) for it in listening)
    for socket in listening:
        address = ipaddress.ip_address(socket.laddr.ip.removeprefix("::ffff:"))
        assert address.is_loopback, (socket, psutil.Process(socket.pid).cmdline())
    server.client.cancel(ddp)
    own.finish()


def test_a_job_gets_only_the_credentials_that_it_needs_and_prints_none(server, tmp_path):
    printed = environment_of_a_job(server, tmp_path)
    assert printed.keys() & OWN.keys() == {"PIP_INDEX_URL"}
    assert printed["WANDB_API_KEY"] == "***" and "-secret" not in str(printed)


def test_the_storages_credentials_are_handed_over_and_masked(s3_url, tmp_path):
    with Server(tmp_path / "home", "--cpus", 1, "--gpus", 0, "--storage", s3_url) as server:
        printed = environment_of_a_job(server, tmp_path)
    assert printed["AWS_SECRET_ACCESS_KEY"] == "***"
    assert printed["AWS_ENDPOINT_URL"] == os.environ["AWS_ENDPOINT_URL"]


def test_nothing_in_the_home_folder_is_open_to_others(server):
    modes = {path.name: path.stat().st_mode & 0o077 for path in server.home.iterdir()}
    assert {"ray", "storage", "surefoot.db", "token"} <= modes.keys()
    assert {name for name, mode in modes.items() if mode} == set()


def test_a_log_gets_the_tokens_path_and_a_terminal_the_link(server, tmp_path):
    assert str(server.home / "token") in server.log()
    assert (server.home / "token").read_text().strip() not in server.log()

    other, (screen, terminal) = Server(tmp_path / "home", "--cpus", 1), pty.openpty()
    os.set_blocking(screen, False)
    other.process = subprocess.Popen(other.command, env=other.env, stdout=terminal, stderr=terminal)
    try:
        with os.fdopen(screen, "rb", buffering=0) as reader:
            shown = bytearray()
            until(lambda: shown.extend(reader.read() or b"") or b"#token=" in shown)
            until(lambda: shown.extend(reader.read() or b"") or shown.endswith(b"\n"))
        assert f"#token={(other.home / 'token').read_text().strip()}" in shown.decode()
    finally:
        other.close()
        os.close(terminal)
