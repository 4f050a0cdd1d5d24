"""Random numbers that depend on where the job is, and never on which worker asks."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from surefoot.training import devices
from surefoot.training.data import generators

_own: list[Any] = []  # the script's generators, which `reseed` seeds too for now


def derive(*key: object) -> int:
    """64 bits that follow from the key's numbers and strings alone."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little")


def reseed(seed: int) -> None:
    """Seed torch, numpy and `random`. `torch.manual_seed` costs too much to call this often."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed % 2**64)
    devices.seed_gpus(seed % 2**64)
    for number, generator in enumerate(_own):
        generators.seed(generator, derive(seed, number))


@contextmanager
def reseeding(own: Sequence[Any]) -> Iterator[None]:
    """Around work that is shared out. Afterwards the generators are as they were before."""
    states, before = [generators.get_state(generator) for generator in own], _own[:]
    _own[:] = own
    try:
        yield
    finally:
        _own[:] = before
        for generator, state in zip(own, states, strict=True):
            generators.set_state(generator, state)
