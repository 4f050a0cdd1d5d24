"""What `loss_fn` and an evaluation function return, and the weighted means of it."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from surefoot.training import devices
from surefoot.training.errors import TrainingError

Row = tuple[float, dict[str, float]]  # a micro-batch's weight and scalars
Scalar = float | Tensor  # one that is on a GPU stays there, to be read together with others


@dataclass(frozen=True)
class MicroBatchResult:
    weight: Scalar
    scalars: dict[str, Scalar]
    carry: Any
    source: str  # the function that returned it

    @classmethod
    def of(
        cls, result: Mapping[str, Any], samples: int, carry: bool, source: str
    ) -> "MicroBatchResult":
        scalars = {n: scalar(n, v) for n, v in result.items() if n not in ("weight", "carry")}
        weight = scalar("weight", result.get("weight", samples))
        if not isinstance(weight, Tensor):
            _check_weight(weight, source)
        if carry != ("carry" in result):
            raise TrainingError(
                f'{source} must return its next state under "carry" when called with carry=True, '
                "and only then."
            )
        return cls(weight, scalars, result.get("carry"), source)

    @property
    def counts(self) -> bool:
        """A weight that is still on the GPU is taken to be above 0."""
        return isinstance(self.weight, Tensor) or self.weight > 0

    def with_weight_checked(self) -> "MicroBatchResult":
        """Waits for the GPU. A weight above 0 stays there, so that it is used as if unchecked."""
        counts = _check_weight(float(self.weight), self.source)
        return self if counts else replace(self, weight=0.0)


def _check_weight(weight: float, source: str) -> float:
    if not 0 <= weight < math.inf:
        raise TrainingError(f"{source} returned the weight {weight}; it must be 0 or more.")
    return weight


def read_rows(results: Collection[MicroBatchResult]) -> list[Row]:
    numbers = iter(devices.read(x for r in results for x in (r.weight, *r.scalars.values())))
    return [
        (_check_weight(next(numbers), r.source), {name: next(numbers) for name in r.scalars})
        for r in results
    ]


def read_scalars(values: Mapping[str, Any]) -> dict[str, float]:
    numbers = devices.read(scalar(name, value) for name, value in values.items())
    return dict(zip(values, numbers, strict=True))


def scalar(name: str, value: Any) -> Scalar:
    if not isinstance(name, str):
        raise TrainingError(f"A metric's name must be a string, not {name!r}.")
    if isinstance(value, Tensor):
        if value.numel() != 1:
            shape = list(value.shape)
            raise TrainingError(f"{name!r} must be one number, not a tensor of {shape}.")
        one = value.detach()
        # A copy, as the script or a CUDA graph may write to its own before this is read.
        return float(one) if one.is_cpu else one.reshape(()).to(torch.float64, copy=True)
    if not hasattr(value, "__float__") or getattr(value, "size", 1) != 1:
        raise TrainingError(f"{name!r} must be one number, not a {type(value).__name__}.")
    return float(value.item() if hasattr(value, "item") else value)


def means(rows: Iterable[Row]) -> dict[str, float]:
    """Each scalar's mean over the micro-batches that gave it. The rows' order is the job's own."""
    sums: dict[str, list[float]] = {}
    for weight, scalars in rows:
        for name, value in scalars.items() if weight else ():
            total = sums.setdefault(name, [0.0, 0.0])
            total[0] += weight * value
            total[1] += weight
    return {name: total / weight for name, (total, weight) in sums.items()}
