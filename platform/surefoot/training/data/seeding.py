"""Random numbers that depend on where the job is, and never on which worker asks."""

import hashlib
import random

import numpy as np
import torch

from surefoot.training import devices


def derive(*key: object) -> int:
    """64 bits that follow from the key's numbers and strings alone."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little")


def reseed(seed: int) -> None:
    """Seed torch, numpy and `random`. `torch.manual_seed` costs too much to call this often."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed % 2**64)
    devices.seed_gpus(seed % 2**64)
