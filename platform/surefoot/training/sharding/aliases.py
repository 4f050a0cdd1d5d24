"""Tensors that share a parameter's memory as it is sharded, such as those of a `state_dict`.

They must go on showing its values, so each becomes a view of the sharded one.
"""

import gc
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from surefoot.torch_private import memory_id, storage_use_count
from surefoot.training.errors import TrainingError
from surefoot.training.sharded_tensor import ShardStorage, View, become

_OWN_USES = 2  # the tensor, and the storage object through which they are counted
_searches: list[dict[int, list[Tensor]]] = []


@contextmanager
def searching_once() -> Iterator[None]:
    """Around many calls of `redirect`, as the search goes through all of Python's objects."""
    _searches.append({})
    try:
        yield
    finally:
        _searches.pop()


def redirect(storage: ShardStorage) -> None:
    """Afterwards nothing else has the storage's memory, so that it can be freed."""
    local = storage.local
    if local is None or not local.numel():
        return
    if shared := storage_use_count(local) > _OWN_USES:
        for other in _tensors().get(memory_id(local), ()):
            if other is not local and type(other) in (Tensor, nn.Parameter):
                _redirect(storage, local, other)
    if shared or local.untyped_storage().nbytes() > local.nbytes:
        storage.local = local.clone()


def _redirect(storage: ShardStorage, local: Tensor, other: Tensor) -> None:
    start, end = _bytes(local)
    their_start, their_end = _bytes(other)
    if their_start >= end or their_end <= start or not other.is_leaf:
        return
    inside = start <= their_start and their_end <= end and other.dtype == local.dtype
    if not inside or isinstance(other, nn.Parameter):
        raise TrainingError(
            f"{storage.name} shares its memory with another tensor, such as a flat buffer or a "
            "second Parameter, and so cannot be sharded. Give it memory of its own, and to tie two "
            "weights, use one Parameter for both."
        )
    shape, stride, offset = other.shape, other.stride(), (their_start - start) // other.itemsize

    def take(values: Tensor) -> Tensor:
        return values.as_strided(shape, stride, values.storage_offset() + offset)

    # A NumPy array has nothing but this tensor to keep its memory alive.
    vars(other)["memory_before"] = None if local.untyped_storage().resizable() else other.detach()
    become(other, View(storage, storage.meta).then(take, take(storage.meta)))


def _bytes(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset())
    return start * tensor.itemsize, (start + (last + 1) * bool(tensor.numel())) * tensor.itemsize


def _tensors() -> dict[int, list[Tensor]]:
    """All plain ones, by their memory."""
    if _searches and _searches[-1]:
        return _searches[-1]
    found = defaultdict[int, list[Tensor]](list)
    for it in gc.get_objects():
        if type(it) in (Tensor, nn.Parameter) and it.layout == torch.strided:
            found[memory_id(it)].append(it)
    if _searches:
        _searches[-1] = found
    return found
