"""An open loop's data, kept right when a step changes the dataset, as a curriculum does."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from inspect import isgeneratorfunction
from typing import Any

from surefoot.training.batch_scaling import BatchScaling
from surefoot.training.data.batching import Batch, Source
from surefoot.training.data.datasets import Datasets
from surefoot.training.data.mixing import is_stream
from surefoot.training.data.samplers import Order
from surefoot.training.data.seeding import reseeding
from surefoot.training.data.stream_state import Bookmark
from surefoot.training.errors import TrainingError
from surefoot.training.variables.script_variables import ScriptVariables, Watch


def reachable(datasets: Datasets) -> dict[str, Any]:
    """The script's objects that loading a batch uses."""
    collating = {f"collate_fn {n}": it.collate_fn for n, it in enumerate(datasets.all)}
    sampling = datasets.first.sampling
    return datasets.given | collating | ({"sampler": sampling.sampler} if sampling else {})


def _may_draw_lazily(sampler: Any) -> bool:
    """torch's own draw a whole epoch at once, as Surefoot does with all."""
    method = type(sampler).__iter__
    return isgeneratorfunction(method) and not method.__module__.startswith("torch")


class LoopData:
    def __init__(self, datasets: Datasets, source: Source, variables: ScriptVariables) -> None:
        self.datasets = datasets
        self._source = source
        self._variables = variables
        self._objects = {k: it for k, it in reachable(datasets).items() if k != "sampler"}
        self._streams = {name: it for name, it in datasets.given.items() if is_stream(it)}
        self._lengths = self._measure()
        indexed = not all(batching.is_stream for batching in datasets.all)
        self._loaders = Watch(self._objects) if indexed and datasets.first.loader_workers else None
        self._in_step = Watch(self._streams) if self._streams else None
        self._seen: set[object] = set()
        parts = datasets.first.sampling.parts if datasets.first.sampling else []
        lazy = [it for it in parts if _may_draw_lazily(it)]
        self._samplers = {"sampler": lazy[0]} if lazy else {}
        self._in_epoch = Watch(self._samplers, apart_from=datasets.given.values()) if lazy else None

    def follow(self, order: Order) -> None:
        """Before a batch is read."""
        if order is not self.datasets.first.order and self._in_epoch is not None:
            self._in_epoch.changes(self._samplers)
        self.datasets.first.follow(order)

    def _measure(self) -> dict[str, int]:
        given = self.datasets.given.items()
        return {name: len(dataset) for name, dataset in given if name not in self._streams}

    def read(self, scaling: BatchScaling, bookmarks: Mapping[str, Bookmark]) -> Batch:
        self._source.seek(bookmarks)
        for name, length in self._measure().items():
            if length != self._lengths[name]:
                raise TrainingError(
                    f"A step has changed the length of {name!r} from {self._lengths[name]} to "
                    f"{length}, but a loop's order of samples is fixed as it begins. Call "
                    "run.steps once for each epoch, with epochs=1, and change it between those."
                )
        if self._in_step is None:
            return scaling.batch(self._source)
        with self._first_time("read"), reseeding(self._variables.generators):
            batch = scaling.batch(self._source)
        self._in_step.changes(self._streams)
        return batch

    def loading(self, on: str | None) -> AbstractContextManager[None]:
        """Around a `backward`. Loader processes hold a copy of the dataset, and read ahead."""
        if self._loaders and self._loaders.changes(self._objects):
            self._source.restart_loaders()
        return self._first_time(("backward", on))

    def _first_time(self, doing: object) -> AbstractContextManager[None]:
        return nullcontext() if doing in self._seen else self._ignoring_own_changes(doing)

    @contextmanager
    def _ignoring_own_changes(self, doing: object) -> Iterator[None]:
        self._seen.add(doing)
        with self._variables.ignoring_changes(self._objects) as changes:
            yield
        for watch in filter(None, (self._loaders, self._in_step)):
            watch.ignore(changes)

    def overlook_changes(self) -> None:
        """Those since the batch was read, which are not the step's."""
        if self._in_epoch is not None:
            self._in_epoch.changes(self._samplers)
        if self._in_step is not None:
            self._in_step.changes(self._streams)

    def end_step(self, batch: Batch) -> None:
        if self._in_epoch and self._in_epoch.changes(self._samplers) and not batch.ends_epoch:
            raise TrainingError(
                f"A step has changed {self._in_epoch.names[0]}, but an epoch's order is drawn from "
                "the sampler as that epoch begins. Change it only where step.ends_epoch, and give "
                "the sampler shorter epochs if it must follow the training closely."
            )
        if self._in_step is None:
            return
        first = self.datasets.first
        read_anew = batch.ends_epoch and all(it is first.dataset for it in self._streams.values())
        if self._in_step.changes(self._streams) and not read_anew:
            raise TrainingError(
                f"A step has changed {self._in_step.names[0]}, which a stream uses. A worker that "
                "joins or resumes reads the epoch again from its start, and would get other "
                "samples. Change it only where step.ends_epoch, or apply it in loss_fn."
            )
