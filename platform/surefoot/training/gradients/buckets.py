"""Flat buffers in which gradients are summed."""

import mmap
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from surefoot.torch_private import storage_use_count
from surefoot.training.comm.shared_memory import Region
from surefoot.training.data.seeding import derive

# The first is small, to leave early in the backward pass. They then double, to use a link well.
_FIRST_BYTES, BUCKET_BYTES = 1 << 20, 16 << 20
_ALIGN = 16  # elements, so that each gradient starts where vector kernels like it


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """Half-precision gradients are summed in float32, or small ones would vanish."""
    return torch.promote_types(dtype, torch.float32)


@dataclass
class Bucket:
    gradient_dtype: torch.dtype
    device: torch.device
    numel: int = 0
    offsets: dict[str, int] = field(default_factory=dict)

    @property
    def dtype(self) -> torch.dtype:
        return sum_dtype(self.gradient_dtype)

    @property
    def widened(self) -> bool:
        return self.dtype != self.gradient_dtype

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
            kind = parameter.dtype, parameter.device
            full = kind in filling and (
                self.buckets[filling[kind]].numel * sum_dtype(kind[0]).itemsize
                >= min(_FIRST_BYTES << filling[kind], BUCKET_BYTES)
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
        self.shareable = bool(shapes) and all(p.is_cpu for p in parameters.values())

    def view_flats(self, parts: int, memory: mmap.mmap) -> list[Tensor]:
        flats, at = [], 0
        for bucket in self.buckets:
            count = bucket.padded(parts)
            flats.append(torch.frombuffer(memory, dtype=bucket.dtype, count=count, offset=at))
            at += flats[-1].nbytes
        return flats


class BucketSet:
    """One set of buckets.

    Most are kept from step to step, and `.grad` is a view of them. One that sums half-precision
    gradients is twice their size and cannot be that, so it lives only from first use to `release`.
    """

    def __init__(self, layout: Layout, parts: int = 1, shared: bool = False) -> None:
        self.layout = layout
        self._parts = parts
        self._flats: dict[int, Tensor] = {}
        self._slots: dict[str, Tensor] = {}
        if shared:
            self.region = Region(sum(b.padded(parts) * b.dtype.itemsize for b in layout.buckets))
            self._flats = dict(enumerate(layout.view_flats(parts, self.region.memory)))
        self._kept = [n for n, bucket in enumerate(layout.buckets) if shared or not bucket.widened]
        for number in self._kept:
            for name in layout.buckets[number].offsets:
                self.slot(name)
        self._own_uses = self._uses()

    def flat(self, number: int) -> Tensor:
        if number not in self._flats:
            bucket = self.layout.buckets[number]
            size = bucket.padded(self._parts)
            self._flats[number] = torch.zeros(size, dtype=bucket.dtype, device=bucket.device)
        return self._flats[number]

    @property
    def flats(self) -> list[Tensor]:
        """Those that are there now."""
        return list(self._flats.values())

    def slot(self, name: str) -> Tensor:
        """Where this gradient is summed."""
        if name not in self._slots:
            self._slots[name] = self.view(name)
        return self._slots[name]

    def view(self, name: str) -> Tensor:
        """The same as a new tensor, which may be handed to the script."""
        number = self.layout.bucket_of[name]
        return self.flat(number).as_strided(
            self.layout.parameters[name].shape,
            self.layout.strides[name],
            self.layout.buckets[number].offsets[name],
        )

    def real(self, number: int) -> Tensor:
        """A bucket as a transport can send it."""
        flat = self.flat(number)
        return torch.view_as_real(flat).flatten() if flat.is_complex() else flat

    def release(self, number: int) -> None:
        """Its sums have been taken."""
        if number not in self._kept:
            self._flats.pop(number, None)
            for name in self.layout.buckets[number].offsets:
                self._slots.pop(name, None)

    def _uses(self) -> list[int]:
        return [storage_use_count(self._flats[number]) for number in self._kept]

    @property
    def in_use(self) -> bool:
        """Whether a `.grad`, or a tensor that the script kept, is still a view of these buckets."""
        return self._uses() != self._own_uses
