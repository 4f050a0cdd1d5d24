"""Many tensors as one string of bytes on their device, to travel in one transfer."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.checkpoints.codec import CPU, Spares

# A GPU sums a tensor in an order that depends on where it starts, up to this many bytes.
_ALIGN = 32


class TensorSpec(NamedTuple):
    """What a receiver must know of a tensor. It passes through JSON as a list."""

    dtype: str
    shape: Sequence[int]
    on_gpu: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        return cls(str(tensor.dtype).removeprefix("torch."), tensor.shape, not tensor.is_cpu)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * getattr(torch, self.dtype).itemsize

    def empty(self, device: torch.device, spares: Spares) -> Tensor:
        dtype = getattr(torch, self.dtype)
        if device == CPU:
            return spares.take(self.shape, dtype)
        return torch.empty(self.shape, dtype=dtype, device=device)


def bytes_of(tensor: Tensor) -> Tensor:
    """A view of a contiguous tensor."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def flat_size(specs: Iterable[TensorSpec]) -> int:
    return sum(spec.nbytes + -spec.nbytes % _ALIGN for spec in specs)


def flatten(tensors: Iterable[Tensor], device: torch.device, length: int = 0) -> Tensor:
    """With zeros after them, up to `length`."""
    zeros, parts = torch.zeros(_ALIGN, dtype=torch.uint8, device=device), []
    for tensor in tensors:
        parts += [bytes_of(tensor).to(device), zeros[: -tensor.nbytes % _ALIGN]]
    return torch.cat([*parts, zeros.new_zeros(max(0, length - sum(map(len, parts))))])


def unflatten(flat: Tensor, specs: Iterable[TensorSpec]) -> list[Tensor]:
    """Views of `flat`."""
    tensors, start = [], 0
    for spec in specs:
        part = flat.as_strided([spec.nbytes], [1], flat.storage_offset() + start)
        tensors.append(part.view(getattr(torch, spec.dtype)).view(tuple(spec.shape)))
        start += flat_size([spec])
    return tensors
