"""A GPU for machines that have none. Surefoot takes the same branches on it as on CUDA.

It refuses to mix its tensors with the host's, and counts the host's waits for it and the bytes that
it copies there. It shows nothing about speed, streams, or the kernels of a real GPU.
"""

import os
from contextlib import nullcontext
from functools import cache, wraps

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from surefoot import gpus
from surefoot.training import devices
from tests.support.fake_gpu import kernels, nccl


class Api:
    """What `torch.cuda` is for CUDA."""

    default_generators = (kernels.generator,)
    free = 1 << 40  # bytes, which a test may lower
    _initialized = True

    def __init__(self):
        self._pid = os.getpid()

    def is_initialized(self):
        return not self._is_in_bad_fork()

    def _is_in_bad_fork(self):
        return os.getpid() != self._pid

    def mem_get_info(self, device=None):
        return self.free, 1 << 40

    def memory_allocated(self, device=None):
        return kernels.allocated()

    memory_reserved = memory_allocated

    def get_rng_state(self, device=None):
        return kernels.generator.get_state()

    def set_rng_state(self, state, device=None):
        kernels.generator.set_state(state)

    manual_seed_all = staticmethod(kernels.generator.manual_seed)
    is_available = staticmethod(lambda: True)
    get_device_name = staticmethod(lambda _: "Fake")
    device_count = staticmethod(lambda: 1)
    current_device = utilization = staticmethod(lambda *_: 0)
    set_device = synchronize = empty_cache = current_stream = staticmethod(lambda *_: None)
    set_per_process_memory_fraction = staticmethod(lambda *_: None)
    device = stream = staticmethod(nullcontext)
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])


@cache
def install():
    """For the rest of this process."""
    _setup_privateuseone_for_python_backend("fake", Api())
    kernels.register()
    torch.distributed.ProcessGroupNCCL = nccl.ProcessGroup
    devices.GPU = "fake"
    os.environ[gpus.LOGICAL] = "0"

    # What torch gives to CUDA, and has no way to give to a device written in Python.
    torch.Tensor.pin_memory, torch.Tensor.is_pinned = kernels.pin, kernels.is_pinned
    torch.accelerator.set_device_index = lambda _: None
    torch.accelerator.current_device_index = lambda: 0
    torch.serialization.register_package(0, lambda _: None, _loaded)
    torch.UntypedStorage.clone = _cloning(torch.UntypedStorage.clone)
    torch.nn.Module._apply = _keeping_parameters(torch.nn.Module._apply)


def _loaded(storage, location):
    return kernels.storage_over(storage) if location.startswith("fake") else None


def _cloning(clone):
    def cloning(storage):
        fake = hasattr(storage, "memory")
        return kernels.storage_over(clone(storage.memory)) if fake else clone(storage)

    return cloning


def _keeping_parameters(apply):
    """`model.to(...)` must keep each `Parameter` the object that an optimiser or a tie holds."""

    @wraps(apply)
    def applying(*arguments, **keywords):
        before = torch.__future__.get_swap_module_params_on_conversion()
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            return apply(*arguments, **keywords)
        finally:
            torch.__future__.set_swap_module_params_on_conversion(before)

    return applying
