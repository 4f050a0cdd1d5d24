"""What micro-batches have changed, in a form that adds up along the fixed tree."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from surefoot.training.errors import TrainingError

Owner = Literal["buffer", "parameter", "metric", "result"]
Changes = dict[tuple[str, Owner, str], Any]  # by rule, kind of owner, and name


def add(left: Changes, right: Changes) -> Changes:
    """`left` is of the earlier micro-batches. It adds in place where it can."""
    for key, later in right.items():
        rule, _, name = key
        if key not in left:
            left[key] = later
            continue
        earlier = left[key]
        if isinstance(later, Tensor) and rule != "first" and earlier.shape != later.shape:
            raise TrainingError(
                f"{name} has shape {list(earlier.shape)} after one micro-batch and "
                f"{list(later.shape)} after another, so they cannot be merged. Give it a fixed "
                "shape, as with torch.bincount(..., minlength=...)."
            )
        left[key] = _ADD[rule](name, earlier, later)
    return left


def of(changes: Changes, owner: Owner) -> list[tuple[str, str, Any]]:
    """Each rule, name and value, in an order that does not depend on the pool."""
    return [(key[0], key[2], changes[key]) for key in sorted(changes) if key[1] == owner]


def widened(tensor: Tensor) -> Tensor:
    """A copy in the type in which it is summed."""
    if tensor.is_complex():
        return tensor.to(torch.complex128, copy=True)
    return tensor.to(torch.float64 if tensor.is_floating_point() else torch.int64, copy=True)


def alike(one: Tensor, other: Tensor) -> Tensor:
    """Element by element, but for the rounding of other hardware."""
    if not (one.is_floating_point() or one.is_complex()):
        return one == other
    rounding = 16 * torch.finfo(one.dtype).eps
    return torch.isclose(one, other, rtol=rounding, atol=rounding**2, equal_nan=True)


def _same(_: str, earlier: list[Tensor], later: list[Tensor]) -> list[Tensor]:
    """A value, and how many micro-batches gave it: 0 once two have differed."""
    (value, count), (other, more) = earlier, later
    agree = value.shape == other.shape and alike(value, other).all()
    return [value, (count + more) * agree]


def _elements(name: str, earlier: list[Tensor], later: list[Tensor]) -> list[Tensor]:
    """Places in a flattened parameter, in order, and their new values."""
    places, values = (torch.cat(pair) for pair in zip(earlier, later, strict=True))
    places, order = places.sort(stable=True)
    values, again = values[order], places[1:] == places[:-1]
    if not alike(values[1:][again], values[:-1][again]).all():
        raise parameter_depends_on_batch(name)
    new = torch.cat([again.new_ones(1), ~again])
    return [places[new], values[new]]


def parameter_depends_on_batch(name: str) -> TrainingError:
    return TrainingError(
        f"The forward pass changes the parameter {name}, to values that depend on the micro-batch. "
        "Change it in the step's body instead, under torch.no_grad(). If that only initialises it, "
        "call the model once before the loop. If it is not trained, make it a buffer, and give it "
        "a rule with run.merge."
    )


_ADD: dict[str, Callable[[str, Any, Any], Any]] = {
    "mean": lambda _, earlier, later: earlier.add_(later),
    "sum": lambda _, earlier, later: earlier + later,  # a metric's zero may be of another type
    "min": lambda _, earlier, later: torch.minimum(earlier, later),
    "max": lambda _, earlier, later: torch.maximum(earlier, later),
    "first": lambda _, earlier, later: earlier,
    "list": lambda _, earlier, later: earlier.__iadd__(later),
    "same": _same,
    "elements": _elements,
}
