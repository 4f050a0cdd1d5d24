"""Elastic PyTorch training: the pool may change at any moment, and the result does not."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from surefoot.client import Client
    from surefoot.media import Histogram, Image
    from surefoot.training.run import Run, init
    from surefoot.training.step import Step

__all__ = ["Client", "Histogram", "Image", "Run", "Step", "init"]

# Loaded on first use, so that the command line and the API never pay for torch.
_HOMES = {
    "Client": "surefoot.client",
    "Histogram": "surefoot.media",
    "Image": "surefoot.media",
    "Run": "surefoot.training.run",
    "Step": "surefoot.training.step",
    "init": "surefoot.training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'surefoot' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
