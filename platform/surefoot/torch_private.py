"""Every use of torch's private API, so that a new release of torch has one file to check."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data.dataloader import _BaseDataLoaderIter


@dataclass(frozen=True, slots=True)
class BufferSlot:
    """Where a module keeps a buffer. The forward pass may put another tensor there, or None."""

    module: nn.Module
    key: str

    def get(self) -> Tensor | None:
        return self.module._buffers[self.key]

    def set(self, tensor: Tensor | None) -> None:
        self.module._buffers[self.key] = tensor

    @property
    def persistent(self) -> bool:
        """Whether the module's `state_dict` holds it."""
        return self.key not in self.module._non_persistent_buffers_set


def buffer_slots(module: nn.Module) -> Iterator[BufferSlot]:
    """Unlike `named_buffers`, with those that are None."""
    return (BufferSlot(module, key) for key in module._buffers)


def uncompiled(thing: Any) -> Any:
    """The module that `torch.compile` has wrapped, or else the thing itself."""
    return getattr(thing, "_orig_mod", thing)


def module_versions(module: nn.Module) -> dict[str, Any]:
    return dict(getattr(module.state_dict(), "_metadata", {}))


def set_module_versions(state_dict: OrderedDict[str, Any], versions: Any) -> None:
    vars(state_dict)["_metadata"] = versions


def inner_schedulers(scheduler: Any) -> Sequence[Any]:
    """Those of a `SequentialLR` or a `ChainedScheduler`."""
    return getattr(scheduler, "_schedulers", ())


def storage_use_count(tensor: Tensor) -> int:
    """Rises with each tensor that views the same memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """On a GPU, in a few kernels for all."""
    torch._foreach_copy_(targets, sources)


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A COO tensor's indices and values, even if it is not coalesced."""
    return tensor._indices(), tensor._values()


def new_gloo_group(
    store: dist.Store, rank: int, size: int, host: str, connect: timedelta, transfer: timedelta
) -> Any:
    """On the interface that has the address `host`. The last two are timeouts."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=host)]
    options._timeout = connect
    options._threads = 2
    group = gloo(store, rank, size, options)
    group._set_default_timeout(transfer)
    return group


def nccl_options(timeout: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return options


def all_gather_into(group: Any, everyone: Tensor, mine: Tensor) -> Any:
    """Starts it on a process group that `torch.distributed` does not know, and returns its work."""
    return group._allgather_base(everyone, mine)


def version(tensor: Tensor) -> int:
    """Rises with each change in place, except through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def batches_drawn(iterator: object) -> int | None:
    """None unless it is a `DataLoader`'s."""
    return iterator._num_yielded if isinstance(iterator, _BaseDataLoaderIter) else None


# Keys of a module's `__dict__`.
MODULE_TENSORS = frozenset({"_parameters", "_buffers", "_non_persistent_buffers_set"})
MODULE_HOOKS = frozenset(key for key in vars(nn.Module()) if "hook" in key)
