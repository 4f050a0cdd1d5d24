"""Batches and carried state: tensors in containers of any shape."""

import copy
import dataclasses
import zlib
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.training import devices
from surefoot.training.sharded_tensor import ShardedTensor, per_tensor


def copy_to(value: Any, device: torch.device) -> Any:
    """A detached copy on `device`, which its receiver may change without harm to the original."""
    if isinstance(value, Tensor):
        return devices.copy(value.detach(), device)
    if isinstance(value, MutableMapping):
        clone = copy.copy(value)
        for key, item in value.items():
            clone[key] = copy_to(item, device)
        return clone
    if isinstance(value, Mapping):
        return {key: copy_to(item, device) for key, item in value.items()}
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):
        data, sizes, *order = value  # its batch sizes must stay on the CPU
        return type(value)(copy_to(data, device), sizes, *copy_to(order, device))
    if isinstance(value, tuple | list):
        items = [copy_to(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, copy_to(getattr(value, field.name), device))
        return record
    if isinstance(value, np.ndarray):
        return value.copy()
    return copy.copy(value).to(device) if hasattr(value, "to") else value


def raw_bytes(tensor: Tensor) -> memoryview:
    """A tensor's values in row-major order, whatever its type and device."""
    if isinstance(tensor, ShardedTensor):
        tensor = tensor.whole()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    flat = tensor.detach().resolve_conj().cpu().reshape(-1).contiguous()
    return flat.view(torch.uint8).numpy().data if flat.numel() else memoryview(b"")


def fingerprints(tensors: Iterable[Tensor]) -> list[int]:
    """One integer sum of each tensor's bits: one read of memory, on the tensor's device."""
    return per_tensor(_fingerprints, tensors, "the fingerprints")


def _fingerprints(tensors: list[Tensor]) -> list[int]:
    sums: list[Tensor | float] = []
    for tensor in tensors:
        dense = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
        flat = dense.resolve_conj().permute(dense.dim_order()).reshape(-1).contiguous()
        kind = {1: torch.int8, 2: torch.int16}.get(flat.itemsize, torch.int32)
        sums.append(flat.view(kind).sum(dtype=kind) if flat.numel() else 0)
    return [int(total) for total in devices.read(sums)]


def checksum(value: Any, running: int = 0) -> int:
    """A CRC of plain data that is the same in every process. Other objects count by type only."""
    if isinstance(value, Tensor):
        return zlib.crc32(raw_bytes(value), running)
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.hasobject:
            return checksum(value.tolist(), running)
        return zlib.crc32(value.tobytes(), running)
    if isinstance(value, Mapping):
        return checksum(sorted(value.items(), key=lambda item: repr(item[0])), running)
    if isinstance(value, tuple | list):
        for item in value:
            running = checksum(item, running)
        return running
    plain = isinstance(value, str | bytes | int | float)
    return zlib.crc32(ascii(value if plain else type(value).__name__).encode(), running)
