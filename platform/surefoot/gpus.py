"""What this machine has by way of GPUs, as far as that can be told without torch."""

import ctypes
import os
from pathlib import Path

import pynvml

# "1" on a node whose GPUs exist only for scheduling. Its workers train on the CPU.
LOGICAL = "SUREFOOT_LOGICAL_GPUS"

_ROOT = Path("/")
_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"  # PCI's vendor and class


class UnusableGpu(Exception):
    """The machine should have a GPU, and torch cannot compute on it."""


def logical() -> bool:
    return os.environ.get(LOGICAL) == "1"


def present() -> bool:
    """Whether there is an NVIDIA card, even if its driver is broken or missing."""
    return any(_ROOT.glob("dev/nvidia[0-9]*")) or any(
        (card / "vendor").read_text().startswith(_NVIDIA)
        and (card / "class").read_text().startswith(_DISPLAY_CONTROLLER)
        for card in _ROOT.glob("sys/bus/pci/devices/*")
    )


def ruled_out() -> bool:
    """No card shows, nor is there a driver's library through which a hidden one could be used."""
    if present():
        return False
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return True
    return False


def describe_driver() -> str:
    # NVML cannot answer after an upgrade without a reboot, and a sandbox shows no kernel module.
    if (module := _ROOT / "sys/module/nvidia/version").exists():
        return f"NVIDIA driver {module.read_text().strip()}"
    try:
        pynvml.nvmlInit()
        return f"NVIDIA driver {pynvml.nvmlSystemGetDriverVersion()}"
    except pynvml.NVMLError as error:
        return f"no working NVIDIA driver ({error})"


def is_hardware_error(error: str) -> bool:
    """Whether an exception's text points at the GPU itself, and not at the script."""
    signs = ("uncorrectable", "fallen off the bus", "busy or unavailable", "over nvlink")
    return "CUDA" in error and any(sign in error for sign in signs)
