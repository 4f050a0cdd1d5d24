"""Generators of random numbers that a script has made itself: torch's, numpy's and Python's."""

import random
from typing import Any

import numpy as np
import torch

from surefoot.training.devices import CPU
from surefoot.training.nested import checksum

_NUMPY = np.random.Generator, np.random.RandomState


def is_generator(cls: type) -> bool:
    return cls in (torch.Generator, random.Random, *_NUMPY)


def is_global(generator: Any) -> bool:
    """One that `reseed` seeds anyway."""
    behind: list[Any] = [random.seed, np.random.normal]
    return generator is torch.default_generator or any(generator is it.__self__ for it in behind)


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def seed(generator: Any, number: int) -> None:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        bits.state = type(bits)(number).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(number)
    else:
        generator.seed(number % 2**32)


def summary(generator: Any) -> int:
    state = get_state(generator)
    return hash(state) if isinstance(generator, random.Random) else checksum(state)


def describe(generator: Any) -> dict[str, Any]:
    """As plain values, for `build`."""
    of_torch = isinstance(generator, torch.Generator)
    kind = "torch" if of_torch else type(generator).__name__
    return {
        "kind": kind,
        "device": generator.device if of_torch else CPU,
        "state": get_state(generator),
    }


def build(described: dict[str, Any]) -> Any:
    kind, state = described["kind"], described["state"]
    if kind == "Generator":
        generator: Any = np.random.Generator(getattr(np.random, state["bit_generator"])())
    elif kind == "torch":
        generator = torch.Generator(described["device"])
    else:
        generator = random.Random() if kind == "Random" else np.random.RandomState()
    set_state(generator, state)
    return generator
