"""The plain values in a job's state that a script may give: rates, lengths, flags and numbers."""

from collections import Counter
from collections.abc import Iterator, Mapping
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.training import devices
from surefoot.training.state.tracked import Tracked
from surefoot.training.variables.namespaces import script_namespaces

# A kind, the name of its owner, and a path within that. Checkpoints hold these.
Key = tuple[Any, ...]
Settings = dict[Key, Any]

_MOST_ITEMS, _DEEPEST = 256, 4


def read(tracked: Tracked, values: Mapping[Any, Any], others: dict[str, Any]) -> Settings:
    """`values` is `run.state`, and `others` has objects that are not tracked."""
    found: Settings = {}
    for name, optimizer in tracked.optimizers.items():
        for number, group in enumerate(optimizer.param_groups):
            given = {k: it.item() if _is_one(it) else it for k, it in group.items()}
            given = {k: it for k, it in given.items() if k not in ("params", "param_names")}
            found.update(_leaves(("group", name, number), given))
    holders = {name.partition(".")[0] for name in tracked.optimizers}
    for name, thing in (tracked.objects | others).items():
        if not isinstance(thing, nn.Module) and name not in holders:
            found.update(_leaves(("object", name), thing.state_dict()))
    found |= {("training", name): it.training for name, it in tracked.modules.items()}
    found |= {("trainable", name): it.requires_grad for name, it in tracked.parameters.items()}
    held = {("buffer", name): slot.get() for name, slot in tracked.buffers.items()}
    single = {
        k: it for k, it in held.items() if it is not None and _is_one(it) and it.is_floating_point()
    }
    found.update(zip(single, devices.read(it.reshape(()) for it in single.values()), strict=True))
    found.update(_leaves(("state", "run.state"), values))
    for namespace in script_namespaces():
        numbers = {k: it for k, it in namespace.items().items() if type(it) in (int, float)}
        found |= {("variable", namespace.name, key): it for key, it in numbers.items()}
    return found


def _is_one(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex()


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return len(value) <= _MOST_ITEMS and all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | np.number) or type(value) is str


def _leaves(path: Key, value: Any) -> Iterator[tuple[Key, Any]]:
    if _is_plain(value):
        yield path, copy(value)
    elif isinstance(value, Mapping | list) and len(path) < 2 + _DEEPEST:
        if len(value) > _MOST_ITEMS:
            return
        if isinstance(value, Counter):  # MultiStepLR's milestones
            yield path, copy(value)
            return
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if type(key) in (str, int):
                yield from _leaves((*path, key), item)


@torch.no_grad()
def write(
    key: Key, value: Any, tracked: Tracked, values: dict[Any, Any], others: dict[str, Any]
) -> None:
    kind, name, *path = key
    if kind == "group":
        _put(tracked.optimizers[name].param_groups, path, value)
    elif kind == "object":
        thing = (tracked.objects | others)[name]
        _put(saved := thing.state_dict(), path, value)
        thing.load_state_dict(saved)
    elif kind == "training":
        tracked.modules[name].training = value
    elif kind == "trainable":
        tracked.parameters[name].requires_grad_(value)
    elif kind == "buffer" and (held := tracked.buffers[name].get()) is not None:
        held.fill_(value)
    elif kind == "state":
        _put(values, path, value)
    elif kind == "variable":
        next(it for it in script_namespaces() if it.name == name).set(path[0], value)


def _put(holder: Any, path: list[Any], value: Any) -> None:
    for key in path[:-1]:
        holder = holder[key]
    if isinstance(held := holder[path[-1]], Tensor):
        held.fill_(value)
    else:
        holder[path[-1]] = copy(value)


def same(one: Any, other: Any) -> bool:
    return bool(one == other) or (one != one and other != other)


def describe(key: Key) -> str:
    kind, name, *path = key
    if kind == "group":
        return f"{name}.param_groups[{path[0]}].{'.'.join(map(str, path[1:]))}"
    flag = {"training": ["training"], "trainable": ["requires_grad"]}.get(kind, [])
    return ".".join(map(str, [*[name] * (kind != "variable"), *path, *flag]))
