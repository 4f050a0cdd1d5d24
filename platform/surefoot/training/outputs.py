"""What a function returns for each micro-batch, joined over all of them in order.

It is taken apart into lists that a message or a checkpoint can hold, joined, and built again.
"""

import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from surefoot.training.errors import TrainingError

Tree = list[Any]  # a kind and its contents; for a container, its class, its keys and their trees

_classes: dict[str, type] = {}


def take_apart(value: Any, copy: Callable[[Tensor], Any] = lambda it: it.detach().clone()) -> Tree:
    """Tensors are copied, as a view would keep all of an activation alive."""
    if isinstance(value, Tensor):
        return ["tensor", copy(value)]
    if isinstance(value, np.ndarray):
        return take_apart(value.tolist()) if value.dtype.hasobject else ["array", value.copy()]
    if isinstance(value, Mapping):
        kind, items = "mapping", dict(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        kind, items = (
            "fields",
            {it.name: getattr(value, it.name) for it in dataclasses.fields(value)},
        )
    elif isinstance(value, list | tuple):
        kind, items = "list" if isinstance(value, list) else "tuple", dict(enumerate(value))
    else:
        return ["value", value]
    _classes[name := _name(type(value))] = type(value)
    return [kind, name, list(items), [take_apart(it, copy) for it in items.values()]]


def leaves(tree: Tree) -> Iterator[Tree]:
    """Those of its tensors."""
    if tree[0] == "tensor":
        yield tree
    elif len(tree) == 4:
        for part in tree[3]:
            yield from leaves(part)


def tensors_in(value: Any) -> list[Tensor]:
    return [tensor for _, tensor in leaves(take_apart(value, lambda it: it))]


def keep_rows(tree: Tree, size: int, rows: range) -> None:
    """Of a collated batch of this size."""
    if tree[0] in ("tensor", "array"):
        if len(tree[1]) != size:
            raise ValueError("The first dimension is not the batch's.")
        tree[1] = tree[1][rows.start : rows.stop]
    elif len(tree) == 4 and len(tree[3]) == size and all(it[0] == "value" for it in tree[3]):
        tree[2:] = list(range(len(rows))), tree[3][rows.start : rows.stop]
    elif len(tree) == 4:
        for part in tree[3]:
            keep_rows(part, size, rows)


def join(trees: Sequence[Tree], sizes: Sequence[int], where: str) -> Tree:
    """`sizes` are the micro-batches' numbers of samples."""
    first = trees[0]
    kind = first[0]
    if kind == "value" and all(it[0] == "value" and it[1] is None for it in trees):
        return first
    if any(tree[0] != kind for tree in trees):
        raise TrainingError(f"{where} is not of the same type for every micro-batch.")
    if kind in ("value", "tensor", "array"):
        return [kind, _concatenate([tree[1] for tree in trees], kind, where)]
    if kind in ("list", "tuple") and _holds_samples(trees, sizes):
        items = list(chain.from_iterable(tree[3] for tree in trees))
        return ["list", _name(list), list(range(len(items))), items]
    if any(tree[2] != first[2] for tree in trees):
        raise TrainingError(f"{where} does not have the same keys for every micro-batch.")
    parts = [
        join([tree[3][place] for tree in trees], sizes, f"{where}[{key!r}]")
        for place, key in enumerate(first[2])
    ]
    return [*first[:3], parts]


def _concatenate(parts: list[Any], kind: str, where: str) -> Any:
    if kind == "value" or not all(part.ndim for part in parts):
        raise TrainingError(
            f"{where} is one value for a whole micro-batch, so it cannot be joined. Return a "
            "tensor with a row for each sample, or a list with an item for each."
        )
    if other := next((it.shape for it in parts if it.shape[1:] != parts[0].shape[1:]), None):
        raise TrainingError(
            f"{where} has shape {list(parts[0].shape)} for one micro-batch and {list(other)} for "
            "another, and Surefoot pads nothing. Give all the same length, or return a list with "
            "an item for each sample."
        )
    return torch.cat(parts) if kind == "tensor" else np.concatenate(parts)


def _holds_samples(trees: Sequence[Tree], sizes: Sequence[int]) -> bool:
    """Whether a sequence has an item for each sample, and not several outputs side by side."""
    if all(item[0] == "value" for tree in trees for item in tree[3]):
        return True
    if trees[0][0] == "tuple":
        return False
    pairs = list(zip(trees, sizes, strict=True))
    if any(len(tree[3]) != size for tree, size in pairs):
        return len({len(tree[3]) for tree in trees}) > 1
    rows = [it.shape[:1] == (size,) for tree, size in pairs for _, it in leaves(tree)]
    return len(set(sizes)) > 1 or not (rows and all(rows))


def build(tree: Tree) -> Any:
    if len(tree) == 2:
        return tree[1]
    kind, name, keys, parts = tree
    cls, values = _class(name), [build(part) for part in parts]
    if kind in ("list", "tuple"):
        return cls(*values) if hasattr(cls, "_fields") else cls(values)
    items = dict(zip(keys, values, strict=True))
    if kind == "fields":
        record: Any = object.__new__(cls)
        for key, value in items.items():
            object.__setattr__(record, key, value)
        return record
    if dataclasses.is_dataclass(cls):  # as a Hugging Face model's output is
        return cast(Any, cls)(**items)
    return cls(items) if issubclass(cls, UserDict) else items


def _name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _class(name: str) -> Any:
    """A worker that has run no micro-batch has not met it, but has defined it."""
    waiting = [] if name in _classes else [object]
    seen = set[int]()
    while waiting:
        found = [it for it in type.__subclasses__(waiting.pop()) if id(it) not in seen]
        seen.update(map(id, found))
        waiting += found
        _classes.update((name, it) for it in found if _name(it) == name)
    if name not in _classes:
        raise TrainingError(f"Define the class {name} outside the function that returns it.")
    return _classes[name]
