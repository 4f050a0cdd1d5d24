"""`devices` on the real `torch.cuda`, which the fake GPU has to stand in for."""

import ctypes.util
import os
import socket
import subprocess
import sys

import pytest
import torch

from surefoot import gpus
from surefoot.checkpoints.codec import Spares
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.training import devices
from surefoot.training.data.seeding import reseed
from surefoot.workers.elastic.state_transfer import StateTransfer

GPU = torch.device("cuda", 0)
OPEN = """
import ctypes, pathlib, sys
from surefoot import gpus
from surefoot.training import devices
script = (ctypes.c_long * 2).in_dll(ctypes.CDLL(None), "script")
script[:], gpus._ROOT = [int(it) for it in sys.argv[1:3]], pathlib.Path(sys.argv[3])
"""


@pytest.mark.parametrize(
    ("count_error", "launch_error", "cause"),
    [("35", "0", "driver on your system is too old"), ("0", "209", "no kernel image")],
    ids=["an old driver", "an old GPU"],
)
def test_a_gpu_that_torch_cannot_use_is_refused_with_the_drivers_version(
    tmp_path, count_error, launch_error, cause
):
    for name, text in {"sys/module/nvidia/version": "535.183.01\n", "dev/nvidia0": ""}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    code = OPEN + "print(devices.local_device(None)); devices.local_device(1)"
    command = [sys.executable, "-c", code, count_error, launch_error, tmp_path]
    tried = subprocess.run(command, capture_output=True, text=True)
    assert tried.stdout == "cpu\n" and "Training on the CPU, as torch cannot" in tried.stderr
    error = tried.stderr.splitlines()[-1]
    assert error.startswith("surefoot.gpus.UnusableGpu")
    for part in (socket.gethostname(), "NVIDIA driver 535.183.01", "for CUDA 13", cause):
        assert part in error


def test_a_working_gpu_is_opened_and_seeded(stub):
    assert devices.open_gpu() == devices.local_device(None) == GPU
    devices.select(GPU)
    reseed(2**64 - 1)
    assert torch.cuda.initial_seed() == 2**64 - 1


def test_copies_to_the_gpu_make_the_host_wait_for_nothing(stub):
    rows = torch.arange(6.0).view(2, 3)
    batches = [rows, rows[:, :2], rows.T, rows[0].expand(2, 3), rows.pin_memory()]
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            rows.to(GPU)
        copies = [devices.copy(batch, GPU) for batch in batches]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [copy.tolist() for copy in copies] == [batch.tolist() for batch in batches]
    assert copies[2].stride() == rows.T.stride()


def test_cached_memory_counts_as_free(stub):
    before, held = devices.free_bytes(GPU), torch.empty(1 << 28, dtype=torch.uint8, device=GPU)
    assert devices.free_bytes(GPU) == before - held.nbytes
    del held
    assert devices.free_bytes(GPU) == before


@pytest.mark.parametrize("room", [True, False])
def test_a_state_passes_from_gpu_to_gpu_along_a_chain(ranks, monkeypatch, room):
    if not room:
        monkeypatch.setattr(devices, "free_bytes", lambda _: 1 << 20)
    large, small = torch.randn(5 << 20), torch.arange(3)  # the first takes two chunks

    def act(rank, group):
        part = StateTransfer(group, *[(None, 1), (0, 2), (1, None)][rank], GPU, lambda: None)
        if not rank:
            return part.send(Snapshot({"step": 7}, [large.cuda(), small]), {})
        got = part.receive(lambda _: {}, Spares())
        return got.parts, [t.is_cuda for t in got.tensors], [t.cpu() for t in got.tensors]

    for parts, on_gpu, tensors in ranks.each(ranks.connect(3), act)[1:]:
        assert (parts, on_gpu) == ({"step": 7}, [room, False])
        torch.testing.assert_close(tensors, [large, small], rtol=0, atol=0)


@pytest.mark.parametrize("driver", [True, False])
def test_dynamo_is_imported_before_the_fork_only_where_there_is_no_driver(driver):
    if not driver and (gpus.present() or ctypes.util.find_library("cuda")):
        pytest.skip("this machine has a GPU or its driver")
    program = "import sys, surefoot.workers.prewarm; print('torch._dynamo' in sys.modules)"
    env = os.environ if driver else os.environ | {"LD_PRELOAD": ""}
    said = subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
    assert said == f"{not driver}\n"
