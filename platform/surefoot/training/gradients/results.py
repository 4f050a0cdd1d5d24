"""What `loss_fn` and an evaluation function return, and the weighted means of it."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surefoot.training import devices
from surefoot.training.errors import TrainingError
from surefoot.training.gradients.divisors import Term

Scalar = float | Tensor  # one that is on a GPU stays there, to be read together with others


class Row(NamedTuple):
    """One micro-batch's numbers, read."""

    weight: float
    scalars: dict[str, float]
    divisors: dict[str, float]  # of the scalars that are a cross-entropy's mean
    terms: dict[str, float]  # by site, the divisor of each such mean that the loss holds
    loss_weight: float
    one_term: bool  # the loss is a multiple of one of them, and is weighed by its divisor


@dataclass(frozen=True)
class MicroBatchResult:
    weight: Scalar
    scalars: dict[str, Scalar]
    carry: Any
    source: str  # the function that returned it
    terms: Sequence[Term] = ()  # without their graphs; none if the function gave the weight
    in_loss: Collection[str] = ()  # their sites
    own_loss_weight: Scalar | None = None

    @classmethod
    def of(
        cls,
        result: Mapping[str, Any],
        samples: int,
        carry: bool,
        source: str,
        terms: Iterable[Term],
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
        kept = [] if "weight" in result else [replace(t, mean=t.mean.detach()) for t in terms]
        return cls(weight, scalars, result.get("carry"), source, kept)

    @property
    def loss_weight(self) -> Scalar:
        return self.weight if self.own_loss_weight is None else self.own_loss_weight

    @property
    def counts(self) -> bool:
        """A weight that is still on the GPU is taken to be above 0."""
        return isinstance(self.loss_weight, Tensor) or self.loss_weight > 0

    def with_weight_checked(self) -> "MicroBatchResult":
        """Waits for the GPU. A weight above 0 stays there, so that it is used as if unchecked."""
        if _check_weight(float(self.loss_weight), self.source):
            return self
        if self.own_loss_weight is None:
            return replace(self, weight=0.0)
        return replace(self, own_loss_weight=0.0)

    def numbers(self) -> Iterator[Scalar]:
        yield from (self.weight, self.loss_weight, *self.scalars.values())
        for term in self.terms:
            yield from (term.mean.reshape(()), term.divisor)

    def row(self, numbers: Iterator[float]) -> Row:
        """From what `numbers` gave, once that has been read."""
        weight, loss_weight = _check_weight(next(numbers), self.source), next(numbers)
        scalars = {name: next(numbers) for name in self.scalars}
        terms = {term.site: (next(numbers), next(numbers)) for term in self.terms}
        # By value, so that `.item()` and `.detach()` hide nothing. `repr` makes NaN equal itself.
        by_mean = {repr(mean): divisor for mean, divisor in terms.values()}
        divisors = {name: by_mean[repr(it)] for name, it in scalars.items() if repr(it) in by_mean}
        in_loss = {site: terms[site][1] for site in self.in_loss}
        one_term = self.own_loss_weight is not None
        return Row(weight, scalars, divisors, in_loss, loss_weight, one_term)


def loss_in(returned: Any) -> Tensor | None:
    """Of what `loss_fn` has returned. None if that skips its micro-batch."""
    named = returned if isinstance(returned, Mapping) else {"loss": returned}
    if isinstance(loss := named.get("loss"), Tensor) and loss.numel() == 1:
        return loss
    if returned is None or not scalar("weight", named.get("weight", 1)):
        return None
    got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
    raise TrainingError(
        "loss_fn must return the micro-batch's mean loss as a tensor of one element, or a "
        f'dict with that under "loss", or None; its loss was of {got}.'
    )


def _check_weight(weight: float, source: str) -> float:
    if not 0 <= weight < math.inf:
        raise TrainingError(f"{source} returned the weight {weight}; it must be 0 or more.")
    return weight


def read_rows(results: Collection[MicroBatchResult]) -> list[Row]:
    numbers = iter(devices.read(number for result in results for number in result.numbers()))
    return [result.row(numbers) for result in results]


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


def means(rows: Sequence[Row]) -> dict[str, float]:
    """Each scalar's mean over the micro-batches that gave it. The rows' order is the job's own."""
    found = {}
    for name in dict.fromkeys(name for row in rows for name in row.scalars):
        given = [row for row in rows if name in row.scalars]
        by_divisor = all(name in row.divisors for row in given)
        weights = [row.divisors[name] if by_divisor else row.weight for row in given]
        if sum(weights) or by_divisor:
            found[name] = weighted_mean([row.scalars[name] for row in given], weights)
    return found


def training_means(rows: Sequence[Row]) -> dict[str, float]:
    """With the loss weighed as its gradient is."""
    counted = [row for row in rows if row.loss_weight]
    losses, weights = [it.scalars["loss"] for it in counted], [it.loss_weight for it in counted]
    return means(rows) | {"loss": weighted_mean(losses, weights)}


def weighted_mean(values: Sequence[float], weights: Sequence[float]) -> float:
    total = whole = 0.0
    for value, weight in zip(values, weights, strict=True):
        if weight:
            total, whole = total + weight * value, whole + weight
    return total / whole if whole else math.nan


def one_pass_suffices(rows: Sequence[Row]) -> bool:
    """Whether each micro-batch's weight was its share of every term of its loss."""
    if not any(row.terms for row in rows):
        return True
    weight, samples = sum(it.loss_weight for it in rows), sum(it.weight for it in rows)
    totals = Counter[str]()
    for row in rows:
        totals.update(row.terms)

    def fits(row: Row) -> bool:
        shares = [divisor / totals[site] for site, divisor in row.terms.items() if totals[site]]
        shares += [] if row.one_term else [row.weight / samples]
        return all(math.isclose(it, row.loss_weight / weight, rel_tol=1e-12) for it in shares)

    return weight > 0 and all(map(fits, rows))
