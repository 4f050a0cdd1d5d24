"""All that the library does differently on a GPU. No other module names CUDA's API.

A GPU runs behind the host. Reading a value from it, or copying one to it from ordinary memory,
makes the host wait until it has caught up, and leaves it idle afterwards.
"""

import os
import socket
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from surefoot import gpus, linux

CPU = torch.device("cpu")
GPU = "cuda"  # the type of device; the tests put a fake one in its place


def _api() -> Any:
    return getattr(torch, GPU)


def gpu(number: int) -> torch.device:
    return torch.device(GPU, number)


def open_gpu() -> torch.device:
    """The first GPU that this process is shown. Raises `UnusableGpu`."""
    device = gpu(0)
    try:
        # A kernel must run: a GPU that is too old for this build of torch counts as available.
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError) as error:  # the second, from a build without CUDA
        build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise gpus.UnusableGpu(
            f"torch cannot use the GPU of {socket.gethostname()}, which has "
            f"{gpus.describe_driver()} and torch {torch.__version__}, built {build}: {cause}. "
            "Install a driver and a build of torch that suit each other and the GPU, or set "
            f"resources.gpu to 0. If the GPU is only declared, set {gpus.LOGICAL}=1 on that node."
        ) from None
    return device


def local_device(wanted: int | None) -> torch.device:
    """For a run without a server. `wanted` is the spec's `resources.gpu`; None takes any."""
    if wanted == 0:
        return CPU
    if gpus.logical() or not (gpus.present() or _api().is_available()):
        if wanted:
            print("The job's GPUs are logical here, so it trains on the CPU.", file=sys.stderr)
        return CPU
    try:
        return open_gpu()
    except gpus.UnusableGpu as error:
        if wanted:
            raise
        print(f"Training on the CPU, as {error}", file=sys.stderr)
        return CPU


def name(device: torch.device) -> str:
    return _api().get_device_name(device) if device.type == GPU else device.type


def select(device: torch.device) -> None:
    """Make it this thread's current device."""
    if device.type == GPU:
        _api().set_device(device)


def make_deterministic(device: torch.device) -> None:
    if device.type == GPU:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False  # it picks kernels by the clock


def seed_gpus(seed: int) -> None:
    if _api().is_initialized():  # which it is not in a loader process
        for generator in _api().default_generators:
            generator.manual_seed(seed)


def copy(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy on `device`. One from the host to a GPU waits for nothing."""
    if device.type != GPU or not tensor.is_cpu or tensor.layout != torch.strided:
        return tensor.to(device, copy=True)
    if not tensor.is_pinned():
        # `pin_memory` keeps the strides, and so cannot write an expanded tensor.
        tensor = (tensor if tensor.is_contiguous() else tensor.clone()).pin_memory()
    return tensor.to(device, non_blocking=True)


def read(values: Iterable[Tensor | float]) -> list[float]:
    """Numbers and tensors without dimensions, as floats, with one wait for each device."""
    found: list[Any] = list(values)
    places = defaultdict[torch.device, dict[torch.dtype, list[int]]](dict)
    for place, value in enumerate(found):
        if isinstance(value, Tensor):
            places[value.device].setdefault(value.dtype, []).append(place)
    for by_dtype in places.values():
        stacks = [torch.stack([found[p] for p in alike]).double() for alike in by_dtype.values()]
        order = (place for alike in by_dtype.values() for place in alike)
        for place, number in zip(order, torch.cat(stacks).tolist(), strict=True):
            found[place] = number
    return found


def this_stream(device: torch.device) -> Callable[[], AbstractContextManager[object]]:
    """Lets another thread queue work on a GPU behind what this one has queued."""
    return partial(_api().stream, _api().current_stream(device))


def release_cached_memory() -> None:
    _api().empty_cache()


def free_bytes(device: torch.device) -> int:
    """What torch could still allocate on a GPU."""
    api = _api()
    cached = api.memory_reserved(device) - api.memory_allocated(device)
    return api.mem_get_info(device)[0] + cached


def limit_memory(device: torch.device, limit: int) -> None:
    if total := total_bytes(device):
        _api().set_per_process_memory_fraction(min(1.0, limit / total), device)


def total_bytes(device: torch.device) -> int | None:
    """None for the host, whose memory is shared with others."""
    return _api().mem_get_info(device)[1] if device.type == GPU else None


def used_bytes(device: torch.device) -> int:
    """With what has been freed, and is kept for later."""
    return _api().memory_reserved(device) if device.type == GPU else linux.own_memory()


def return_freed_memory(device: torch.device) -> None:
    release_cached_memory() if device.type == GPU else linux.trim_heap()


def usage(device: torch.device) -> dict[str, float]:
    if device.type != GPU:
        return {}
    api = _api()
    return {"gpu_memory_bytes": api.memory_reserved(device), "gpu_percent": api.utilization(device)}
