"""Flat, preallocated buffers in which gradients are summed."""

import mmap
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from surefoot.training.seeding import derive
from surefoot.training.sharing import Region

# Large enough to use a link well, small enough that the first can leave early in the backward pass.
BUCKET_BYTES = 16 << 20
_ALIGN = 16  # elements, so that each gradient starts where vector kernels like it


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """Half-precision gradients are summed in float32, or small ones would vanish."""
    return torch.promote_types(dtype, torch.float32)


@dataclass
class Bucket:
    dtype: torch.dtype
    device: torch.device
    numel: int = 0
    offsets: dict[str, int] = field(default_factory=dict)

    def padded(self, parts: int) -> int:
        """A length of which `parts` workers can take equal slices."""
        return -(-self.numel // (parts * _ALIGN)) * parts * _ALIGN


class Layout:
    """Where each parameter's gradient lies. Last parameters come first, as their gradients do."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.parameters = parameters
        self.buckets: list[Bucket] = []
        self.bucket_of: dict[str, int] = {}
        self.strides: dict[str, tuple[int, ...]] = {}
        filling: dict[tuple[torch.dtype, torch.device], int] = {}
        for name, parameter in reversed(list(parameters.items())):
            kind = sum_dtype(parameter.dtype), parameter.device
            full = kind in filling and (
                self.buckets[filling[kind]].numel * kind[0].itemsize >= BUCKET_BYTES
            )
            if kind not in filling or full:
                filling[kind] = len(self.buckets)
                self.buckets.append(Bucket(*kind))
            bucket = self.buckets[filling[kind]]
            bucket.offsets[name] = bucket.numel
            bucket.numel += (parameter.numel() // _ALIGN + 1) * _ALIGN
            self.bucket_of[name] = filling[kind]
            self.strides[name] = torch.empty_like(parameter, device="meta").stride()
        shapes = [(name, tuple(p.shape), str(p.dtype)) for name, p in parameters.items()]
        self.description = f"{len(shapes)} trainable tensors ({derive(*shapes) % 16**6:06x})"
        self.shareable = bool(shapes) and all(b.device.type == "cpu" for b in self.buckets)

    def carve(self, parts: int, memory: mmap.mmap) -> list[Tensor]:
        flats, at = [], 0
        for bucket in self.buckets:
            count = bucket.padded(parts)
            flats.append(torch.frombuffer(memory, dtype=bucket.dtype, count=count, offset=at))
            at += flats[-1].nbytes
        return flats


class Scratch:
    """One set of buckets."""

    def __init__(self, layout: Layout, parts: int = 1, shared: bool = False) -> None:
        self.layout = layout
        sizes = [(bucket.padded(parts), bucket) for bucket in layout.buckets]
        if shared:
            self.region = Region(sum(size * bucket.dtype.itemsize for size, bucket in sizes))
            self.flats = layout.carve(parts, self.region.memory)
        else:
            self.flats = [torch.zeros(size, dtype=b.dtype, device=b.device) for size, b in sizes]
        self.views = {name: self.view(name) for name in layout.parameters}
        self._own_uses = self._uses()

    def view(self, name: str) -> Tensor:
        number = self.layout.bucket_of[name]
        return self.flats[number].as_strided(
            self.layout.parameters[name].shape,
            self.layout.strides[name],
            self.layout.buckets[number].offsets[name],
        )

    def real(self, number: int) -> Tensor:
        """A bucket as a transport can send it."""
        flat = self.flats[number]
        return torch.view_as_real(flat).flatten() if flat.is_complex() else flat

    def _uses(self) -> list[int]:
        return [torch._C._storage_Use_Count(f.untyped_storage()._cdata) for f in self.flats]

    @property
    def lent(self) -> bool:
        """Whether a `.grad`, or a tensor that the script kept, still looks into these buckets."""
        return self._uses() != self._own_uses
