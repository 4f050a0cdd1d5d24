"""Whether two cuts of the same samples give the same gradient, but for rounding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from surefoot.training import devices

Gradient = dict[str, Tensor]

_ALLOWED = 1e-4  # of the gradient's norm in float32; less in float64, and more in half precision
_OVER_NOISE = 4  # times what rounding alone was seen to do
_OF_ONE = 10  # times both, for a single parameter


def combine(gradients: Sequence[Gradient], weights: Sequence[float]) -> Gradient:
    total: Gradient = {}
    for gradient, weight in zip(gradients, weights, strict=True):
        for name, part in gradient.items() if weight else ():
            total[name] = total.get(name, 0) + part * (weight / sum(weights))
    return total


def _norms(gradient: Gradient) -> dict[str, float]:
    norms = devices.read(map(torch.linalg.vector_norm, gradient.values()))
    return dict(zip(gradient, norms, strict=True))


def _minus(one: Any, other: Any) -> Tensor:
    return other if one is None else one if other is None else one - other


def _whole(norms: dict[str, float]) -> float:
    return math.hypot(*norms.values())


@dataclass(frozen=True)
class Difference:
    apart: dict[str, float]  # by parameter
    norms: dict[str, float]  # of the larger gradient

    @classmethod
    def between(cls, one: Gradient, other: Gradient) -> "Difference":
        names, first, second = sorted(one.keys() | other.keys()), _norms(one), _norms(other)
        apart = _norms({name: _minus(one.get(name), other.get(name)) for name in names})
        return cls(apart, {name: max(first.get(name, 0), second.get(name, 0)) for name in names})

    @property
    def relative(self) -> float:
        """NaN if a gradient is not finite."""
        return _whole(self.apart) / (_whole(self.norms) or 1.0)

    def exceeds(self, eps: float, noise: Sequence["Difference"] = ()) -> bool:
        """`noise` is between runs on one cut. A small term shows only in its own parameters."""
        allowed = max(min(_ALLOWED, 10 * math.sqrt(eps)), 4 * eps)
        rounding = max((_whole(it.apart) for it in noise), default=0.0)
        if _whole(self.apart) > max(allowed * _whole(self.norms), _OVER_NOISE * rounding):
            return True
        least = max(rounding, allowed / _OF_ONE * _whole(self.norms))
        return any(
            apart > max(least, _OF_ONE * allowed * self.norms[name])
            and all(apart > _OF_ONE * it.apart.get(name, 0) for it in noise)
            for name, apart in self.apart.items()
        )
