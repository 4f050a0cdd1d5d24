"""A framework's training loader as the library's data: the same batches, in the same order."""

from collections.abc import Iterator, Sized
from dataclasses import dataclass
from inspect import isgeneratorfunction
from itertools import islice
from operator import itemgetter
from typing import Any

import torch
from torch.utils.data import DataLoader

from surefoot.adapters import random_state
from surefoot.adapters.job import Job
from surefoot.checkpoints.codec import pack, unpack
from surefoot.training.data.datasets import Datasets
from surefoot.training.data.mixing import is_stream
from surefoot.training.data.stream_state import has_state
from surefoot.training.devices import CPU
from surefoot.training.variables.kinds import Public
from surefoot.training.variables.namespaces import is_own

_UNSET = dict.fromkeys(["shuffle", "sampler", "batch_sampler", "contiguous", "collate_fn"])
_STEPS_KEPT = 4  # the last, this one and those that are read ahead


@dataclass
class Reading:
    """How a framework reads its loader."""

    loader: Any
    per_step: int  # batches, each of which is a micro-batch here
    skip: int = 0  # at the start of the first epoch, when it resumes from its own checkpoint
    limit: int | None = None  # to an epoch; with one, it does not ask for the batch after its last

    def datasets(self, job: Job) -> Datasets:
        loader = self.loader
        plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
        if not plain or loader.batch_sampler is None:
            return self._batch_by_batch(job)
        cut: dict[str, Any] = _UNSET | {
            "collate_fn": loader.collate_fn,
            "loader_workers": loader.num_workers,
            "worker_init_fn": loader.worker_init_fn,
        }
        if not is_stream(loader.dataset) and isinstance(loader.batch_sampler, Sized):
            cut |= {"batch_sampler": LoadersSampler(job, self), "micro_batch_size": 1}
            found = Datasets(loader.dataset, None, **cut)
            assert found.first.sampling is not None
            found.first.sampling.micro_batches = self.per_step
            return found
        simple = loader.num_workers <= 1 and not (loader.drop_last or self.skip)
        if is_stream(loader.dataset) and has_state(loader.dataset) and simple:
            size = loader.batch_size
            cut |= {"batch_size": size * self.per_step, "micro_batch_size": size}
            found = Datasets(loader.dataset, None, **cut)
            found.first.sets_epoch = False
            return found
        return self._batch_by_batch(job)

    def _batch_by_batch(self, job: Job) -> Datasets:
        cut: dict[str, Any] = _UNSET | {"batch_size": self.per_step, "micro_batch_size": 1}
        return Datasets(WholeLoader(job, self), None, **cut | {"collate_fn": itemgetter(0)})

    def of_epoch(self, job: Job, batches: Iterator[Any]) -> Iterator[Any]:
        first = not job.session.state.position.loop_epochs
        return islice(batches, self.skip * first, self.limit)

    def roots(self) -> dict[str, Any]:
        """Its parts that may have a state."""
        names = ("sampler", "batch_sampler", "generator")
        return {name: getattr(self.loader, name, None) for name in names}


class LoadersSampler(Public):
    """Draws an epoch's order as the loader would have, from the script's own random numbers."""

    def __init__(self, job: Job, reading: Reading) -> None:
        self._job, self._reading = job, reading
        parts = reading.loader.batch_sampler, reading.loader.sampler
        # The library watches these, since it draws at once what they would draw step by step.
        self.samplers = [
            it for it in parts if is_own(type(it).__module__) and isgeneratorfunction(it.__iter__)
        ]

    def __len__(self) -> int:
        length = len(self._reading.loader.batch_sampler)
        return min(length, self._reading.limit or length)

    def __iter__(self) -> Iterator[Any]:
        job, loader = self._job, self._reading.loader
        with job.random.in_use():
            if not (loader.persistent_workers and job.session.state.position.loop_epochs):
                # A DataLoader takes a seed for its processes first.
                torch.empty((), dtype=torch.int64, device=CPU).random_(generator=loader.generator)
            yield from self._reading.of_epoch(job, iter(loader.batch_sampler))


class WholeLoader(Public):
    """Any other loader, as a stream whose samples are batches. Every worker loads them all."""

    def __init__(self, job: Job, reading: Reading) -> None:
        self._job, self._reading = job, reading
        self._states: dict[int, random_state.State] = {}  # after each of the latest batches
        self.begin_epoch()

    def begin_epoch(self) -> None:
        """A worker that joins reads the epoch again, from the same random numbers."""
        self.random_state = pack(random_state.get_state(), "the random state")

    def hand_over_random_state(self, offset: int, batches: int) -> None:
        """The script draws on from where its loader left off, as long as only that draws."""
        first, random = offset * self._reading.per_step, self._job.random
        if not first or random_state.same(random.state, self._states[first - 1]):
            random.state = self._states[first + batches - 1]

    def __iter__(self) -> Iterator[Any]:
        random_state.set_state(unpack(self.random_state))
        batches = self._reading.of_epoch(self._job, iter(self._reading.loader))
        for number, batch in enumerate(batches):
            self._states[number] = state = random_state.get_state()
            self._states.pop(number - _STEPS_KEPT * self._reading.per_step, None)
            yield batch
            random_state.set_state(state)
