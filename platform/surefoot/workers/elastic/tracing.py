"""A checksum of each piece of state, by which `surefoot verify` compares two runs."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from surefoot.training.nested import checksum
from surefoot.training.state.training_state import TrainingState


def trace(state: TrainingState) -> dict[str, int]:
    """Weights come first. `run.state` is left out, as it may hold times."""
    tracked = state.tracked
    leaves = dict[str, Any](tracked.weights())
    for name, thing in tracked.objects.items():
        if not isinstance(thing, nn.Module):
            leaves.update(_leaves(name, thing.state_dict()))
    return {name: checksum(value) for name, value in leaves.items()}


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(f"{path}.{key}", item)
    else:
        yield path, value
