"""What micro-batches give besides bucketed gradients. It travels in the round's messages."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

from surefoot.training.gradients import tree


@dataclass
class Extras:
    unbucketed_grads: dict[str, Tensor] = field(default_factory=dict)
    buffer_sums: dict[str, Tensor] = field(default_factory=dict)
    buffer_values: dict[str, Tensor] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.unbucketed_grads or self.buffer_sums or self.buffer_values)

    def __add__(self, later: "Extras") -> "Extras":
        """Adds in place where it can. Of a buffer's values, the earlier one is kept."""
        return Extras(
            tree.add_named(self.unbucketed_grads, later.unbucketed_grads),
            tree.add_named(self.buffer_sums, later.buffer_sums),
            later.buffer_values | self.buffer_values,
        )


def total(pieces: Iterable[tree.Piece[Extras]], micro_batches: int) -> Extras:
    """The sum along the fixed tree. Workers that had nothing to send leave gaps between pieces."""
    covered: list[tree.Piece[Extras]] = []
    leaf = 0
    for first, leaves, extras in pieces:
        covered += [(empty, 1, Extras()) for empty in range(leaf, first)]
        covered.append((first, leaves, extras))
        leaf = first + leaves
    if not covered:
        return Extras()
    covered += [(empty, 1, Extras()) for empty in range(leaf, micro_batches)]
    return tree.total(covered, Extras.__add__)
