"""The script's variables at one moment, cheap enough to compare after each micro-batch."""

from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from operator import is_
from types import FunctionType, SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from surefoot import torch_private
from surefoot.training.errors import TrainingError
from surefoot.training.variables import kinds
from surefoot.training.variables.kinds import ATOMS, MOST_ITEMS
from surefoot.training.variables.namespaces import is_own

MISSING: Any = object()
Copies = dict[int, tuple[Any, int, Any]]  # by id: a tensor, its version, and its values then

_DEEPEST, _WIDEST = 5, 64  # levels below a root, and keys of a dict whose values are looked into
_TENSOR_ELEMENTS, _ARRAY_BYTES = 1 << 20, 1 << 16
# The library takes care of a module's tensors, and frameworks of the other two.
_NOT_VARIABLES = frozenset({*vars(nn.Module()), "_current_fx_name", "_metric_attributes"})


def items_of(holder: Any) -> Mapping[Any, Any]:
    if isinstance(holder, dict):
        return holder
    return vars(holder) if isinstance(holder, nn.Module) else kinds.named_items(holder)


def name_of(path: tuple[Any, ...]) -> str:
    keys = (f".{it}" if str(it).isidentifier() else f"[{it!r}]" for it in path[1:])
    return f"{path[0]}{''.join(keys)}".removeprefix("__main__.")


def _cannot_undo(path: tuple[Any, ...]) -> TrainingError:
    return TrainingError(
        f"A training step changes {name_of(path)} in place, and that is too large for Surefoot to "
        "copy to the other workers. Make it a module's buffer, or use kind: torchrun."
    )


@dataclass
class Named:
    """An object, a closure or a dict."""

    path: tuple[Any, ...]
    holder: Any
    before: dict[Any, Any]

    def changed(self) -> list[Any]:
        now, before = items_of(self.holder), self.before
        if list(now) == list(before) and all(map(is_, now.values(), before.values())):
            return []
        skipped = _NOT_VARIABLES if isinstance(self.holder, nn.Module) else ("__warningregistry__",)
        keys = (key for key in {**before, **now} if key not in skipped)
        return [key for key in keys if _differs(before.get(key, MISSING), now.get(key, MISSING))]

    def undo(self, key: Any) -> None:
        put(self.holder, key, self.before.get(key, MISSING))


def _differs(old: Any, new: Any) -> bool:
    return old is not new and not (type(old) is type(new) and type(old) in ATOMS and old == new)


def put(holder: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        (holder if isinstance(holder, dict) else vars(holder)).pop(key, None)
    else:
        kinds.set_item(holder, key, value)


class Collection:
    """A list, a deque, a set or a large dict. Of a long one, only the length is watched."""

    def __init__(self, path: tuple[Any, ...], value: Any) -> None:
        self.path, self.value, self._length = path, value, len(value)
        self._before = list(value) if len(value) <= MOST_ITEMS else None

    def changed(self) -> bool:
        return len(self.value) != self._length or not self._begins_as_before()

    def _begins_as_before(self) -> bool:
        return len(self.value) >= self._length and all(map(is_, self.value, self._before or ()))

    def appended(self) -> list[Any] | None:
        """None if it has changed in another way."""
        if isinstance(self.value, set) or not self._begins_as_before():
            return None
        items = self.value.items() if isinstance(self.value, dict) else self.value
        return list(islice(reversed(items), len(items) - self._length))[::-1]

    def undo(self) -> None:
        if self._before is not None:
            kinds.refill(self.value, self._before)
        elif (appended := self.appended()) is None:
            raise _cannot_undo(self.path)
        else:
            for _ in appended:
                self.value.popitem() if isinstance(self.value, dict) else self.value.pop()


class Array:
    def __init__(self, path: tuple[Any, ...], value: Any, copies: Copies) -> None:
        self.path, self.value = path, value
        self.before: Any
        if isinstance(value, np.ndarray):
            self._version, self.before = 0, value.copy()
            return
        self._version = torch_private.version(value)
        _, version, self.before = copies.get(id(value), (None, None, None))
        if version != self._version:
            self.before = value.detach().clone() if value.numel() <= _TENSOR_ELEMENTS else None

    def copy(self) -> tuple[Any, int, Any]:
        return self.value, self._version, self.before

    def changed(self) -> bool:
        if isinstance(self.value, np.ndarray):
            return self.value.tobytes() != self.before.tobytes()
        return torch_private.version(self.value) != self._version

    def undo(self) -> None:
        if self.before is None:
            raise _cannot_undo(self.path)
        overwrite(self.value, self.before)
        if isinstance(self.value, Tensor):
            self._version = torch_private.version(self.value)


def overwrite(array: Any, values: Any) -> None:
    if isinstance(array, np.ndarray):
        array[...] = values
    else:
        # Through `data`, as a graph may have saved it; and it may have joined that graph.
        array.detach_() if array.grad_fn else None
        array.data.copy_(values)


@lru_cache(4096)
def _kind(cls: type) -> type | None:
    if issubclass(cls, nn.Parameter | Dataset | DataLoader | Sampler | type):
        return None
    if issubclass(cls, Tensor | np.ndarray):
        return Array
    if issubclass(cls, list | deque | set):
        return Collection
    plain = dict, SimpleNamespace, Namespace, FunctionType
    return Named if issubclass(cls, plain) or is_own(cls.__module__) else None


class Snapshot:
    """Of the roots, and the plain containers and the script's own objects within them."""

    def __init__(self, roots: Mapping[str, Any], copies: Copies) -> None:
        """`copies` is kept from one snapshot to the next."""
        self.named: list[Named] = []
        self.in_place: list[Collection | Array] = []
        self._seen = set(map(id, roots.values()))
        waiting: list[Any] = [((name,), root) for name, root in roots.items()]
        for path, holder in waiting:
            self.named.append(Named(path, holder, dict(items_of(holder))))
            if len(path) == 1 or (len(self.named[-1].before) <= _WIDEST and len(path) < _DEEPEST):
                waiting += self._look_into(self.named[-1], copies)
        copies.clear()
        copies |= {id(it.value): it.copy() for it in self.in_place if isinstance(it, Array)}

    def _look_into(self, named: Named, copies: Copies) -> Iterator[tuple[Any, Any]]:
        skipped = _NOT_VARIABLES if isinstance(named.holder, nn.Module) else ("__builtins__",)
        for key, value in named.before.items():
            kind = _kind(cast(Any, type(value)))
            if kind is None or key in skipped or id(value) in self._seen:
                continue
            self._seen.add(id(value))
            path = (*named.path, key)
            if kind is Array:
                if _is_watched(value):
                    self.in_place.append(Array(path, value, copies))
            elif kind is Collection or (isinstance(value, dict) and len(value) > MOST_ITEMS):
                self.in_place.append(Collection(path, value))
            elif not isinstance(value, FunctionType) or is_own(value.__module__):
                yield path, value


def _is_watched(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return array.nbytes <= _ARRAY_BYTES and array.flags.writeable and not array.dtype.hasobject
    return array.layout == torch.strided and not (array.is_inference() or array.is_meta)
