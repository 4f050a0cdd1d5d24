"""Cross-entropy's mean divides by the targets that count, or by the sum of their class weights.

So a micro-batch's share of it is not its share of the samples. A loss that is one such term is
weighed by its divisor. One with more in it needs the whole batch's divisors first, from a forward
pass of their own, unless those happen to be in proportion to the samples.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from surefoot.torch_private import watching_cross_entropy
from surefoot.training.variables.namespaces import script_frames

Totals = Mapping[str, tuple[float, float]]  # by site, the whole batch's mean and divisor

# Nodes that are linear in their first input.
_LINEAR = ("Add", "Sub", "Rsub", "Mul", "Div", "Neg", "ToCopy", "Clone", "Mean", "Sum", "Stack")
_RESHAPING = ("View", "Squeeze", "Unsqueeze")
_DEEPEST = 32


@dataclass(frozen=True)
class Term:
    """One call of `cross_entropy` or `nll_loss` that took a mean."""

    site: str  # the same in each micro-batch
    mean: Tensor
    divisor: float | Tensor  # one that is on a GPU stays there
    class_weights: bool  # then a divisor of 0 makes the gradient NaN, and not just the mean

    def read(self) -> tuple[float, float]:
        """The mean and the divisor. It waits for the GPU."""
        return float(self.mean.detach()), float(self.divisor)


@contextmanager
def recording(
    wanted: bool = True, totals: Totals | None = None, share: float = 1.0
) -> Iterator[list[Term]]:
    """With `totals`, each term has the whole batch's value, and this micro-batch's gradient.

    That is divided by `share`, its part of the samples, as it will be multiplied by that.
    """
    terms, calls = list[Term](), Counter[str]()

    def watch(
        mean: Tensor, scores: Tensor, targets: Tensor, weights: Tensor | None, ignored: int
    ) -> Tensor:
        frames = islice(script_frames(), _DEEPEST)
        calls[site := " ".join(str(frame.f_lineno) for frame in frames)] += 1
        divisor = _divisor(scores, targets, weights, ignored)
        on_host = float(divisor) if isinstance(divisor, Tensor) and divisor.is_cpu else divisor
        terms.append(term := Term(f"{site} #{calls[site]}", mean, on_host, weights is not None))
        whole, total = (totals or {}).get(term.site, (0.0, 0.0))
        if not total:
            return mean
        if not term.divisor:
            return torch.full_like(mean, whole)
        part = mean * (float(term.divisor) / total / share)
        return part - part.detach() + whole

    with watching_cross_entropy(watch) if wanted else nullcontext():
        yield terms


@torch.no_grad()
def _divisor(
    scores: Tensor, targets: Tensor, weights: Tensor | None, ignored: int
) -> float | Tensor:
    if targets.is_floating_point():  # class probabilities
        return float(scores.numel() // max(1, scores.shape[scores.dim() > 1]))
    counted = targets != ignored
    if weights is None:
        return counted.sum(dtype=torch.float64)
    return (weights.double()[targets.long() * counted] * counted).sum()


def only_term(loss: Tensor, terms: Iterable[Term]) -> Term | None:
    """The term of which the loss is a multiple, plus something without a gradient."""
    nodes, node = {id(term.mean.grad_fn): term for term in terms}, loss.grad_fn
    while node is not None and id(node) not in nodes:
        kind = node.name().partition("Backward")[0]
        inputs = [following for following, _ in node.next_functions]
        found = [it for it in inputs if it is not None]
        if kind not in _LINEAR + _RESHAPING or len(found) != 1 or (kind == "Div" and not inputs[0]):
            return None
        node = found[0]
    return None if node is None else nodes[id(node)]


def totals_of(micro_batches: Iterable[Mapping[str, tuple[float, float]]]) -> Totals:
    """From each micro-batch's means and divisors, in the job's order."""
    sums: dict[str, tuple[float, float]] = {}
    for terms in micro_batches:
        for site, (mean, divisor) in terms.items():
            weighted, total = sums.get(site, (0.0, 0.0))
            sums[site] = weighted + (mean * divisor if divisor else 0.0), total + divisor
    return {site: (it / total if total else math.nan, total) for site, (it, total) in sums.items()}
