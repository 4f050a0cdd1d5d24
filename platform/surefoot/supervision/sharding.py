"""What the supervisor knows of a sharded job's state. The members decide who holds what. Pure."""

from surefoot.jobs.spec import JobSpec
from surefoot.protocol import messages as m
from surefoot.supervision.roster import Roster, WorkerRecord
from surefoot.text import size


class Sharding:
    """For a job that is not sharded, it stays as it begins."""

    def __init__(self, spec: JobSpec, roster: Roster) -> None:
        self.least = 1  # workers that have room for the state
        self.repair_due = False  # a holder has been lost since the shards were last placed
        self.short = 0  # shards with fewer copies than asked
        self._spec, self._roster = spec, roster
        self._total = 0
        self._said_short = False
        if spec.shard is not None and spec.workers.max <= spec.shard.copies:
            text = (
                f"With workers.max at {spec.workers.max} and shard.copies at {spec.shard.copies}, "
                "every worker holds every shard, so sharding saves no memory. Allow more workers "
                "than copies."
            )
            roster.emit("warning", text)

    @property
    def most(self) -> int:
        return self._roster.orders.most or self._spec.workers.max

    def hear(
        self, worker: WorkerRecord, holding: m.Holding, members: list[WorkerRecord]
    ) -> str | None:
        """Returns why the job cannot run, if so."""
        worker.holding, self._total = holding, holding.total_shards
        if not holding.placed and (holding.least is None or holding.least > self.most):
            return self._why_not(holding)
        known = [it.holding for it in {worker, *members} if it.holding is not None]
        before, self.least = self.least, max(it.least or 1 for it in known)
        if self.least > max(before, self._spec.workers.min):
            text = f"The job's state needs {self.least} workers, so it will not run on fewer."
            self._roster.emit("advice", text)
        if members and worker is members[0] and holding.placed:
            self._note_copies(holding.short, len(members))
        return None

    def _note_copies(self, short: int, members: int) -> None:
        assert self._spec.shard is not None
        self.short = short
        if short and not self._said_short:
            copies = self._spec.shard.copies
            why = " The job has too few workers for that." * (members < copies)
            self._roster.emit("copies_short", f"{self.warning}{why}")
        elif self._said_short and not short:
            self._roster.emit("copies_restored", "Every shard has all its copies again.")
        self._said_short = bool(short)

    @property
    def warning(self) -> str:
        if not self.short or self._spec.shard is None:
            return ""
        copies = self._spec.shard.copies
        return f"{self.short} of {self._total} shards have fewer than {copies} copies."

    def _why_not(self, holding: m.Holding) -> str:
        assert self._spec.shard is not None
        state = (
            f"Its shards take {size(holding.total_bytes)} for each copy, and a worker has room for "
            f"{size(max(holding.room, 0))} of them."
        )
        if holding.least is not None:
            return (
                f"The job needs {holding.least} workers, and workers.max is {self.most}. {state} "
                "Raise workers.max, or give each worker more memory."
            )
        level = "" if self._spec.shard.level == "full" else ", or use shard: full"
        return (
            f"The job fits on no number of workers. {state} One tensor is never split, so give "
            f"each worker more memory{level}."
        )
