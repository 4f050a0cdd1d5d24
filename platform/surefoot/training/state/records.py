"""What a replay needs that is too large for the journal: weights at a loop's end, and results.

For each place in the script, those of its first loop and of its newest few are kept. Checkpoints
list them, and members hold the small ones, so that none depends on the storage or on the leader.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from surefoot.checkpoints.snapshot import Snapshot

KEPT_LOOPS, KEPT_BYTES = 16, 1 << 30  # for each place; the newest is kept whatever its size
HELD_BYTES = 64 << 20


class Record(NamedTuple):
    name: str  # CALL-KIND-HASH, the same on every member
    site: str  # the place in the script
    loop: int  # how many loops had ended before
    size: int
    irreplaceable: bool  # a result, which every member holds


def folder_of(name: str) -> str:
    """Within a checkpoint."""
    return f"recorded/{name}"


@dataclass
class Records:
    kept: list[Record] = field(default_factory=list)
    held: dict[str, Snapshot] = field(default_factory=dict)
    loops: int = 0  # that have ended
    dropped: bool = False  # so a replay has gaps

    def add(
        self,
        name: str,
        site: str,
        size: int,
        irreplaceable: bool = False,
        only_newest: bool = False,
    ) -> None:
        self.kept.append(Record(name, site, self.loops, size, irreplaceable))
        sizes = defaultdict[int, int](int)
        for record in self.kept:
            if record.site == site:
                sizes[record.loop] += record.size
        first, *later = sizes
        wanted, total = {first, self.loops}, 0
        for loop in () if only_newest else later[: -KEPT_LOOPS - 1 : -1]:
            if (total := total + sizes[loop]) <= KEPT_BYTES:
                wanted.add(loop)
        self.dropped |= len(wanted) < len(sizes) and not only_newest
        self.kept = [it for it in self.kept if it.site != site or it.loop in wanted]

    def forget(self, call: int, ended: bool) -> None:
        """The loop at this call is opened again."""
        self.kept = [it for it in self.kept if int(it.name.partition("-")[0]) < call]
        self.loops -= ended

    def release(self) -> None:
        """Let go of those that are not kept, and of the older ones past a size."""
        held, total = {}, 0
        for record in reversed(self.kept):
            fits = total + record.size <= HELD_BYTES
            if record.name in self.held and (fits or record.irreplaceable):
                held[record.name] = self.held[record.name]
                total += record.size * (not record.irreplaceable)
        self.held = held

    def by_folder(self) -> dict[str, Snapshot | None]:
        return {folder_of(record.name): self.held.get(record.name) for record in self.kept}
