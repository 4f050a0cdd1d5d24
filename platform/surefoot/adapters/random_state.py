"""The script's own sequence of random numbers, from which a loader draws its order of samples.

The library seeds the global generators at every call. One process would have drawn on undisturbed.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

State = tuple[Any, Any, torch.Tensor]


def get_state() -> State:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def set_state(state: State) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2].cpu())


def same(one: State, other: State) -> bool:
    numpys = all(map(np.array_equal, one[1], other[1]))
    return one[0] == other[0] and numpys and one[2].cpu().equal(other[2].cpu())


class RandomState:
    def __init__(self) -> None:
        self.state = get_state()  # as it was put aside

    @contextmanager
    def put_aside(self) -> Iterator[None]:
        """Around a call of the library."""
        self.state = get_state()
        try:
            yield
        finally:
            set_state(self.state)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Within such a call."""
        set_state(self.state)
        try:
            yield
        finally:
            self.state = get_state()
