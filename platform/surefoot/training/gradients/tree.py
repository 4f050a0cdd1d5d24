"""Sums along one fixed binary tree over a step's micro-batches.

Float addition depends on its order. A sum along this tree has the same bits however the leaves are
shared out, since each worker folds only whole, aligned subtrees.
"""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from torch import Tensor

T = TypeVar("T")
Piece = tuple[int, int, T]  # first leaf, number of leaves, their sum


class Partials(Generic[T]):
    """Takes pieces in any order, and joins siblings at once to keep few of them alive."""

    def __init__(self, add: Callable[[T, T], T]) -> None:
        self._add = add
        self._sums: dict[tuple[int, int], T] = {}

    @property
    def pieces(self) -> list[Piece[T]]:
        """From left to right."""
        return [(*span, self._sums[span]) for span in sorted(self._sums)]

    def push(self, first: int, value: T, leaves: int = 1) -> None:
        while (first ^ leaves, leaves) in self._sums:
            sibling = self._sums.pop((first ^ leaves, leaves))
            value = self._add(sibling, value) if first & leaves else self._add(value, sibling)
            first, leaves = first & ~leaves, leaves * 2
        self._sums[first, leaves] = value


def total(pieces: Iterable[Piece[T]], add: Callable[[T, T], T]) -> T:
    """The root, from pieces that cover every leaf."""
    partials = Partials(add)
    for first, leaves, value in pieces:
        partials.push(first, value, leaves)
    *rest, (_, _, value) = partials.pieces
    for _, _, left in reversed(rest):
        value = add(left, value)
    return value


def spans(share: range) -> list[tuple[int, int]]:
    """The first leaf and size of each piece that a worker with this share ends up with."""
    partials = Partials[None](lambda left, right: None)
    for leaf in share:
        partials.push(leaf, None)
    return [(first, leaves) for first, leaves, _ in partials.pieces]


def add_tensors(left: Tensor, right: Tensor) -> Tensor:
    """Adds in place where it can, so the caller must own both."""
    if left.is_sparse and right.is_sparse:
        return (left + right).coalesce()
    return right.add_(left) if left.is_sparse else left.add_(right)


def add_named(left: dict[str, Tensor], right: dict[str, Tensor]) -> dict[str, Tensor]:
    """A name that one side lacks adds nothing."""
    for name, tensor in right.items():
        left[name] = add_tensors(left[name], tensor) if name in left else tensor
    return left
