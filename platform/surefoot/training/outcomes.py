"""What `loss_fn` and an evaluation function return, and the weighted means of it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from surefoot.training.errors import TrainingError

Row = tuple[float, dict[str, float]]  # a micro-batch's weight and scalars


@dataclass(frozen=True)
class Outcome:
    weight: float
    scalars: dict[str, Any]  # not read yet, since reading a tensor waits for its device
    carry: Any

    @classmethod
    def of(cls, result: Mapping[str, Any], samples: int, carry: bool, source: str) -> "Outcome":
        scalars = {
            name: value.detach() if isinstance(value, Tensor) else value
            for name, value in result.items()
            if name not in ("weight", "carry")
        }
        weight = scalar("weight", result.get("weight", samples))
        if not 0 <= weight < math.inf:
            raise TrainingError(f"{source} returned the weight {weight}; it must be 0 or more.")
        if carry != ("carry" in result):
            raise TrainingError(
                f'{source} must return its next state under "carry" when called with carry=True, '
                "and only then."
            )
        return cls(weight, scalars, result.get("carry"))

    def row(self) -> Row:
        return self.weight, {name: scalar(name, value) for name, value in self.scalars.items()}


def scalar(name: str, value: Any) -> float:
    if not isinstance(name, str):
        raise TrainingError(f"A metric's name must be a string, not {name!r}.")
    if isinstance(value, Tensor):
        if value.numel() == 1:
            return float(value.detach())
        raise TrainingError(f"{name!r} must be one number, not a tensor of {list(value.shape)}.")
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
