"""A worker that is given a GPU trains on it, fails, or says that the GPU is logical."""

import socket
import subprocess
import sys

import pytest

from surefoot import gpus
from surefoot.jobs.spec import JobSpec
from surefoot.local_runner.verify import verify
from surefoot.supervision import roster
from tests.support import mlp
from tests.support.jobs import FAULTS, Job

pytestmark = pytest.mark.cpu
ONE_GPU = {"resources": {"cpu": 1, "gpu": 1}}
NONE_VISIBLE = {"CUDA_VISIBLE_DEVICES": ""}  # for a machine that has one
KINDS = {"surefoot": mlp.script(setup="print('began')"), "torchrun": "print('began')"}


@pytest.mark.parametrize("kind", KINDS)
def test_a_gpu_that_torch_cannot_use_fails_its_worker_before_the_script(tmp_path, kind):
    with Job(tmp_path, KINDS[kind], kind=kind, env=NONE_VISIBLE, **ONE_GPU) as job:
        report = job.until(lambda report: report.avoid)
    (lost,) = job.events("worker_lost")
    assert lost.data["cause"] == "faulty" and report.avoid == {"local"}
    for part in (socket.gethostname(), gpus.describe_driver(), "SUREFOOT_LOGICAL_GPUS=1"):
        assert part in lost.message
    assert "began" not in job.lines()


def test_a_job_that_finds_no_usable_gpu_fails_with_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(roster, "_TIME_TO_MOVE", 0)
    monkeypatch.setattr(roster, "_LONGEST_BACKOFF", 0)
    with Job(tmp_path, KINDS["surefoot"], env=NONE_VISIBLE, **ONE_GPU) as job:
        reason = job.fail().reason
    assert reason.startswith("Workers failed to start 6 times. The last time, torch cannot use")


def test_nccls_own_error_is_told_when_a_group_keeps_failing(tmp_path):
    with Job(tmp_path, mlp.SCRIPT, 2, device="fake", env={"NCCL_HOSTID": "one"}) as job:
        job.until(lambda _: job.events("warning"))
    assert "could not connect: Duplicate GPU" in job.events("warning")[0].message


@pytest.mark.parametrize("kind", KINDS)
def test_a_job_says_once_that_its_gpus_are_logical(tmp_path, kind):
    with Job(tmp_path, KINDS[kind], 2, kind=kind, env={gpus.LOGICAL: "1"}, **ONE_GPU) as job:
        assert "GPUs are logical" in job.until(lambda report: report.phase == "running").reason
        job.succeed()
    assert [event.message for event in job.events("warning")] == [roster.LOGICAL_GPUS]
    assert all("logical GPU 0" in event.message for event in job.events("worker_started"))


@pytest.mark.parametrize(
    ("files", "present"),
    [
        ({}, False),
        ({"dev/nvidiactl": ""}, False),
        ({"dev/nvidia3": ""}, True),
        ({"PCI/vendor": "0x10de\n", "PCI/class": "0x030200\n"}, True),  # with no driver at all
        ({"PCI/vendor": "0x10de\n", "PCI/class": "0x068000\n"}, False),  # an NVSwitch
        ({"PCI/vendor": "0x8086\n", "PCI/class": "0x030000\n"}, False),
    ],
)
def test_a_card_is_found_without_its_driver(tmp_path, monkeypatch, files, present):
    for name, text in files.items():
        path = tmp_path / name.replace("PCI", "sys/bus/pci/devices/0000:01:00.0")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.setattr(gpus, "_ROOT", tmp_path)
    assert gpus.present() is present


RUN = """
import sys
from surefoot import gpus
from surefoot_api.cli import main
card = sys.argv.pop(1) == "True"
gpus.present = lambda: card
main()
"""


@pytest.mark.parametrize(
    ("card", "wanted", "status", "said"),
    [
        (True, "{gpu: 1}", 1, "torch cannot use the GPU of"),
        (True, "{}", 0, "Training on the CPU, as torch cannot use the GPU of"),
        (False, "{gpu: 1}", 0, "The job's GPUs are logical here"),
    ],
)
def test_surefoot_run_never_takes_the_cpu_in_silence(
    tmp_path, monkeypatch, card, wanted, status, said
):
    spec = f"entrypoint: train.py\nresources: {wanted}"
    for name, text in {"train.py": mlp.SCRIPT, "faults.py": FAULTS, "job.yaml": spec}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-c", RUN, str(card), "run", "job.yaml"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr[: len(said)]) == (status, said), ran.stderr
    assert ran.stdout.startswith("digest ") == (not status)


def test_verify_goes_on_with_logical_gpus(tmp_path, monkeypatch, capsys):
    for name, text in {"train.py": mlp.SCRIPT, "faults.py": FAULTS}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setenv(gpus.LOGICAL, "1")
    assert verify(
        JobSpec.model_validate({"entrypoint": "train.py", **ONE_GPU}), tmp_path, print
    ).same
    assert "GPUs are logical" in capsys.readouterr().err
