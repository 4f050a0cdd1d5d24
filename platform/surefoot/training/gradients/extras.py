"""What micro-batches give besides bucketed gradients. It travels in the round's messages."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

from surefoot.training.forward import changes
from surefoot.training.forward.changes import Changes
from surefoot.training.gradients import tree


@dataclass
class Extras:
    unbucketed_grads: dict[str, Tensor] = field(default_factory=dict)
    changes: Changes = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.unbucketed_grads or self.changes)

    def __add__(self, later: "Extras") -> "Extras":
        """Adds in place where it can."""
        return Extras(
            tree.add_named(self.unbucketed_grads, later.unbucketed_grads),
            changes.add(self.changes, later.changes),
        )


def total(pieces: Iterable[tree.Piece[Extras]], micro_batches: int) -> Extras:
    """The sum along the fixed tree. Workers that had nothing to send leave gaps between pieces."""
    covered: list[tree.Piece[Extras]] = []
    leaf = 0
    for first, leaves, extras in sorted(pieces, key=lambda piece: piece[0]):
        covered += [(empty, 1, Extras()) for empty in range(leaf, first)]
        covered.append((first, leaves, extras))
        leaf = first + leaves
    if not covered:
        return Extras()
    covered += [(empty, 1, Extras()) for empty in range(leaf, micro_batches)]
    return tree.total(covered, Extras.__add__)
