"""In place of the object from which Lightning's epoch loop takes its batches."""

import math
from collections.abc import Callable
from typing import Any

from surefoot.adapters.lightning import private
from surefoot.adapters.loaders import Reading

_VERIFY_STEPS = 4  # of an epoch


class Fetcher:
    """One batch of Lightning's stands for one micro-batch of each of the recipe's devices."""

    def __init__(
        self, trainer: Any, verifying: bool, fetch: Callable[[], tuple[Any, bool]]
    ) -> None:
        """`fetch` gives the next batch, and whether it is its epoch's last."""
        self.done, self.fetched = False, 0
        self._unused = False  # no batch has been taken since `__iter__`
        self._trainer, self._verifying, self._fetch = trainer, verifying, fetch

    def setup(self, combined: Any) -> None:
        self._combined = combined

    def _limit(self) -> int | None:
        """Of an epoch's micro-batches. A limit that is given as a count is for each device."""
        trainer, combined = self._trainer, self._combined
        given, devices = trainer.limit_train_batches, trainer.world_size
        if isinstance(given, int):
            whole = private.batches_in(combined, None)
            limit: int | None = min(whole or given * devices, given * devices)
        else:
            limit = private.batches_in(combined, combined.limits)
        most = _VERIFY_STEPS * trainer.accumulate_grad_batches * devices
        return min(limit or most, most) if self._verifying else limit

    def reading(self) -> Reading:
        trainer, combined, limit = self._trainer, self._combined, self._limit()
        per_step = trainer.accumulate_grad_batches * trainer.world_size
        if not any(it is combined.iterables for it in combined.flattened):
            return Reading(_Combined(private.unlimited(combined)), per_step, limit=limit)
        reads_ahead = getattr(loader := combined.iterables, "num_workers", 0)
        whole = reads_ahead and limit == private.batches_in(combined, None)
        return Reading(loader, per_step, limit=None if whole else limit)

    def __iter__(self) -> "Fetcher":
        if (
            self._unused
        ):  # Lightning may begin twice as it resumes, and a loader draws a seed each time
            iter(self._combined).reset()
        limit, self.done, self._unused = self._limit(), False, True
        private.set_length(self._combined, limit and math.ceil(limit / self._trainer.world_size))
        return self

    def __next__(self) -> tuple[Any, int, int]:
        self._unused = False
        batch, self.done = self._fetch()
        return batch, 0, 0

    def teardown(self) -> None:
        pass


class _Combined:
    def __init__(self, combined: Any) -> None:
        self._combined = combined

    def __iter__(self) -> Any:
        return (batch for batch, _, _ in self._combined)
