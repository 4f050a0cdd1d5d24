"""Loads optimisers, and those within them, so that all that the script holds stays connected."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from surefoot.training.errors import TrainingError


def require_same(what: str, saved: Collection[Any], here: Collection[Any]) -> None:
    if set(saved) != set(here):
        raise TrainingError(
            f"{what} do not match the saved state. "
            f"Only in the saved state: {[name for name in saved if name not in here]}. "
            f"Only in the script: {[name for name in here if name not in saved]}."
        )


def match_groups(
    name: str, optimizer: Optimizer, wanted: list[list[str]], parameters: Mapping[str, Tensor]
) -> None:
    groups = optimizer.param_groups
    for added in wanted[len(groups) :]:  # in a step that this worker never ran
        if all(member in parameters for member in added):
            optimizer.add_param_group({"params": [parameters[member] for member in added]})
    names = {parameter: name for name, parameter in parameters.items()}
    for number in range(max(len(wanted), len(groups))):
        theirs = wanted[number] if number < len(wanted) else []
        ours = [names.get(p) for p in groups[number]["params"]] if number < len(groups) else []
        require_same(f"The parameters in group {number} of {name!r}", theirs, ours)


@contextmanager
def keeping_containers(
    optimizers: Mapping[str, Optimizer], default_tensors: Mapping[str, list[list[str]]]
) -> Iterator[None]:
    """Around a `load_state_dict`, which puts new ones in place of the groups and the state.

    The script may hold the old ones, and a wrapper may share them with the optimiser within it.
    """
    held = {name: (it.param_groups, getattr(it, "state", None)) for name, it in optimizers.items()}
    yield
    for name, (groups, state) in held.items():
        optimizer, defaults = optimizers[name], dict(enumerate(default_tensors.get(name, [])))
        if optimizer.param_groups is not groups:
            for number, (old, new) in enumerate(zip(groups, optimizer.param_groups, strict=True)):
                if old is not new:
                    _keep_tensors(optimizer, old, new, defaults.get(number, []))
                    old.clear()
                    old.update(new)
            optimizer.param_groups = groups
        if state is not None and (loaded := optimizer.state) is not state:
            state.clear()
            state.update(loaded)
            optimizer.state = state


def keep_types(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """torch casts all state to its parameter's type, which would round a master copy."""
    flat = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for number, state in saved.get("state", {}).items():
        loaded = optimizer.state.get(flat[number], {}) if isinstance(number, int) else {}
        for key, value in loaded.items():
            if isinstance(value, Tensor) and key in state and value.dtype != state[key].dtype:
                loaded[key] = state[key].to(value.device)


def default_tensors(optimizer: Optimizer, group: Mapping[str, Any]) -> list[str]:
    """The settings for which a group still has the very tensor that the optimiser was given."""
    given = getattr(optimizer, "defaults", {})
    return [key for key, it in group.items() if isinstance(it, Tensor) and it is given.get(key)]


@torch.no_grad()
def _keep_tensors(
    optimizer: Optimizer, old: Mapping[str, Any], new: dict[str, Any], defaults: list[str]
) -> None:
    """A rate that is a tensor stays on its device, and stays the one that the script fills."""
    for key, value in new.items():
        if isinstance(value, Tensor) and isinstance(old.get(key), Tensor):
            in_place = key in defaults and isinstance(optimizer.defaults.get(key), Tensor)
            new[key] = (
                optimizer.defaults[key].copy_(value) if in_place else value.to(old[key].device)
            )
