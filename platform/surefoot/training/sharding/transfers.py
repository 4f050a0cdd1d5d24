"""Whole tensors from some members to others, in pieces of a bounded size.

Every member makes the same calls, with the same list. A transfer only ever touches buffers of its
own, since an abandoned one may still write.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.training.comm.group import WorkerGroup
from surefoot.training.comm.transport import Pending
from surefoot.training.sharded_tensor import in_layout

AT_ONCE = 32 << 20  # bytes to or from one member, unless a single tensor has more
_ALIGN = 512  # as a tensor of its own would be, since that decides which kernel runs
EVERYONE = -1  # as a target


class Parcel(NamedTuple):
    source: int  # ranks
    target: int
    meta: Tensor
    get: Callable[[], Tensor]  # is called on the source
    put: Callable[[Tensor], object]  # on the target, with a view of a buffer on the group's device

    @property
    def size(self) -> int:
        return self.meta.nbytes + -self.meta.nbytes % _ALIGN


class Transfers:
    """Those that are on their way. They are forgotten with their generation."""

    def __init__(self, group: WorkerGroup, device: torch.device) -> None:
        self._group, self._device = group, device
        self._started: list[tuple[Pending, Callable[[], None]]] = []
        self._generation = group.generation

    def finish(self, but_last: int = 0) -> None:
        if self._generation != self._group.generation:
            self._started, self._generation = [], self._group.generation
        while len(self._started) > but_last:
            pending, unpack = self._started.pop(0)
            self._group.wait([pending])
            unpack()

    def broadcast(self, parcels: Sequence[Parcel]) -> int:
        """Starts one transfer for each source, and returns how many. The others get all."""
        by_source = defaultdict[int, list[Parcel]](list)
        for parcel in parcels:
            by_source[parcel.source].append(parcel)
        for source, own in by_source.items():
            sending = source == self._group.rank
            flat = self._pack(own) if sending else self._empty(own)
            pending = self._group.transport.send_to_all(flat, source)
            self._started.append((pending, partial(_unpack, flat, [] if sending else own)))
        return len(by_source)

    def broadcast_all(self, parcels: Sequence[Parcel]) -> None:
        """Each piece is packed while the one before is on its way."""
        piece, size = list[Parcel](), 0
        for parcel in parcels:
            piece.append(parcel)
            if (size := size + parcel.size) >= AT_ONCE or parcel is parcels[-1]:
                self.finish(but_last=self.broadcast(piece))
                piece, size = [], 0
        self.finish()

    def send(self, parcels: Sequence[Parcel]) -> None:
        """Each to its one target. The last piece is still on its way afterwards."""
        rank, ranks = self._group.rank, range(self._group.size)
        for parcel in parcels:
            if parcel.source == parcel.target == rank:
                parcel.put(parcel.get())
        for number, piece in enumerate(_pieces([it for it in parcels if it.source != it.target])):
            if number:
                self.finish()
            going = sorted((it for it in piece if it.source == rank), key=lambda it: it.target)
            coming = sorted((it for it in piece if it.target == rank), key=lambda it: it.source)
            gives = [sum(it.size for it in going if it.target == other) for other in ranks]
            gets = [sum(it.size for it in coming if it.source == other) for other in ranks]
            into = self._empty(coming)
            pending = self._group.transport.all_to_all(into, self._pack(going), gets, gives)
            self._started.append((pending, partial(_unpack, into, coming)))

    def _empty(self, parcels: Sequence[Parcel]) -> Tensor:
        return torch.empty(sum(it.size for it in parcels), dtype=torch.uint8, device=self._device)

    def _pack(self, parcels: Sequence[Parcel]) -> Tensor:
        flat = self._empty(parcels)
        with self._group.doing("communication"):
            for parcel, view in zip(parcels, _views(flat, parcels), strict=True):
                view.copy_(parcel.get().detach())
        return flat


def own_copy(values: Tensor, meta: Tensor, device: torch.device) -> Tensor:
    """Of what has arrived, so that its buffer can go."""
    with torch.inference_mode(False):
        return in_layout(values, meta).to(device, copy=True)


def _views(flat: Tensor, parcels: Sequence[Parcel]) -> list[Tensor]:
    views, start = [], 0
    for parcel in parcels:
        meta, size = parcel.meta, parcel.meta.nbytes
        views.append(
            flat[start : start + size].view(meta.dtype).as_strided(meta.shape, meta.stride())
        )
        start += parcel.size
    return views


def _unpack(flat: Tensor, parcels: Sequence[Parcel]) -> None:
    for parcel, view in zip(parcels, _views(flat, parcels), strict=True):
        parcel.put(view)


def _pieces(parcels: Sequence[Parcel]) -> list[list[Parcel]]:
    pieces, sizes = list[list[Parcel]](), list[Counter[tuple[str, int]]]()
    first_open = Counter[tuple[str, int]]()  # no earlier piece has room at that end
    for parcel in parcels:
        ends = ("from", parcel.source), ("to", parcel.target)
        number = max(first_open[end] for end in ends)
        while number < len(pieces) and (
            full := [it for it in ends if 0 < sizes[number][it] > AT_ONCE - parcel.size]
        ):
            number += 1
            first_open.update({end: 1 for end in full if first_open[end] == number - 1})
        if number == len(pieces):
            pieces.append([])
            sizes.append(Counter())
        pieces[number].append(parcel)
        sizes[number].update(dict.fromkeys(ends, parcel.size))
    return pieces
