"""What becomes of a function's results: `run.evaluate` takes means, and `run.predict` joins."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from surefoot.training.errors import TrainingError
from surefoot.training.forward import changes
from surefoot.training.forward.changes import Changes
from surefoot.training.gradients.divisors import Term
from surefoot.training.gradients.results import MicroBatchResult
from surefoot.training.outputs import Tree

_SOURCE = "The function given to run.evaluate"


@dataclass
class Result:
    """Of one micro-batch."""

    scalars: MicroBatchResult | None = None
    outputs: Tree | None = None
    tensors: Changes | None = None
    carry: Any = None


def for_evaluate(returned: Any, samples: int, carry: bool, terms: list[Term]) -> Result:
    if not isinstance(returned, Mapping):
        raise TrainingError(
            f'{_SOURCE} must return a dict, such as {{"accuracy": ...}}, not a '
            f"{type(returned).__name__}. To get its outputs for every sample, use run.predict."
        )
    arrays = {
        name: torch.as_tensor(value).detach()
        for name, value in returned.items()
        if name not in ("weight", "carry") and _elements(value) != 1
    }
    rest = {name: value for name, value in returned.items() if name not in arrays}
    scalars = MicroBatchResult.of(rest, samples, carry, _SOURCE, terms)
    tensors: Changes = {}
    for name, array in arrays.items():
        if not array.is_floating_point():
            tensors["sum", "result", name] = changes.widened(array)
        elif weight := float(scalars.weight):
            tensors["mean", "result", name] = changes.widened(array) * weight
            tensors["list", "result", name] = [[weight, _are_counts(array), array.dtype]]
    return Result(replace(scalars, carry=None), None, tensors, scalars.carry)


def _elements(value: Any) -> int:
    size = value.numel() if isinstance(value, Tensor) else getattr(value, "size", 1)
    return size if isinstance(size, int) else 1


def _are_counts(array: Tensor) -> float:
    """The largest, if all are whole numbers."""
    whole = array.numel() and bool(((array == array.round()) & (array >= 0)).all())
    return float(array.max()) if whole else -1.0


def tensors_of(merged: Changes) -> dict[str, Tensor]:
    """Whole numbers are counts, and are added up. Of others it is the mean, as of a scalar."""
    found = {}
    for rule, name, total in changes.of(merged, "result"):
        if rule == "sum":
            found[name] = total
        elif rule == "mean":
            weights, largest, dtypes = zip(*merged["list", "result", name], strict=True)
            if min(largest) >= 0 and max(largest) > 1:
                raise TrainingError(
                    f"{name!r} holds counts as floats, and run.evaluate would take their mean over "
                    "the micro-batches. Return it with .long(), and it is added up."
                )
            found[name] = (total / sum(weights)).to(dtypes[0])
    return found
