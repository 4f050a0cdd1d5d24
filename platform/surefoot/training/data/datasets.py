"""What `run.steps` was given: one dataset, a weighted mix, or several with a batch of each."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
from torch.utils.data import DataLoader

from surefoot.training.data.batching import Batch, Batching, Rows, Share, Source, are_named
from surefoot.training.data.indexed import IndexedSource
from surefoot.training.data.loaders import batching_for
from surefoot.training.data.mixing import Mix, is_stream
from surefoot.training.data.seeding import derive
from surefoot.training.data.stream_state import Bookmark
from surefoot.training.data.streams import StreamSource
from surefoot.training.errors import TrainingError

_OF_EACH = ("batch_size", "micro_batch_size", "collate_fn")  # these may differ by dataset


class Datasets:
    """An epoch is one pass over the first. Any others go on from where they were, without end."""

    def __init__(self, dataset: Any, weights: Mapping[str, float] | None, **cut: Any) -> None:
        self.given = dict(dataset) if are_named(dataset) else {"dataset": dataset}
        self.each: dict[str, Batching] = {}  # empty unless a step has a batch of each
        self._maybe_columns = False
        if not are_named(dataset):
            if weights is not None:
                raise TrainingError(
                    'weights needs a dict of datasets, such as {"web": a, "code": b}.'
                )
            self.first = batching_for(dataset, cut, training=True)
            self.given = {"dataset": self.first.dataset}
        elif cut["contiguous"]:
            raise TrainingError("contiguous=True takes one dataset, not a dict of them.")
        elif cut["sampler"] is not None or cut["batch_sampler"] is not None:
            raise TrainingError("A sampler takes one dataset. Put it in that one's DataLoader.")
        elif weights is not None:
            if any(isinstance(it, DataLoader) for it in self.given.values()):
                raise TrainingError("With weights, pass the datasets and not their DataLoaders.")
            shuffle = cut["shuffle"] is not False
            mix = Mix(dataset, self._by_name("weights", weights), shuffle, endless=False)
            self.first = batching_for(mix.dataset(), cut | {"mix": mix}, training=True)
        else:
            self._cut_each(cut)
            self.first = next(iter(self.each.values()))
        self.all = list(self.each.values()) or [self.first]

    def _by_name(self, keyword: str, values: Any) -> Mapping[str, Any]:
        if not isinstance(values, Mapping) or values.keys() != self.given.keys():
            raise TrainingError(
                f"{keyword} must be a dict with the datasets' names, {list(self.given)}, "
                f"not {values!r}."
            )
        return values

    def _cut_each(self, cut: dict[str, Any]) -> None:
        differing = {k: self._by_name(k, cut[k]) for k in _OF_EACH if isinstance(cut[k], Mapping)}
        sized_apart = "batch_size" in differing or cut["batch_size"] is None
        for name, dataset in self.given.items():
            own = cut | {keyword: values[name] for keyword, values in differing.items()}
            batching = batching_for(dataset, own, training=True)
            self.given[name] = batching.dataset
            if self.each and batching.sampling:
                raise TrainingError(
                    f"Only the first dataset may have a sampler, as the others have no epochs. "
                    f"Put {name!r} first, or give its DataLoader shuffle=True and no generator."
                )
            if self.each:
                mix = Mix({name: batching.dataset}, {name: 1}, batching.shuffle, endless=True)
                batching = replace(batching, dataset=mix.dataset(), mix=mix, drop_last=False)
            self.each[name] = batching
        lengths = {None if is_stream(it) else len(it) for it in self.given.values()}
        alike = len(self.given) > 1 and len(lengths) == 1 and None not in lengths
        self._maybe_columns = alike and cut["shuffle"] is not False and not sized_apart

    @property
    def has_stream(self) -> bool:
        return any(batching.is_stream for batching in self.all)

    @property
    def micro_batches(self) -> int:
        return max(batching.micro_batches for batching in self.all)

    def describe(self) -> str:
        named = (f"{name!r}: {batching.describe()}" for name, batching in self.each.items())
        return "; ".join(named) or self.first.describe()

    def source(
        self,
        seed: int,
        first_epoch: int,
        device: torch.device,
        share: Share,
        tick: Callable[[], None],
    ) -> Source:
        def one(batching: Batching, seed: int) -> Source:
            if batching.is_stream:
                return StreamSource(batching, seed, device, tick)
            return IndexedSource(batching, seed, device, share)

        if not self.each:
            return one(self.first, seed)
        return _EachSource(
            {
                name: one(it, seed if it is self.first else derive(seed, name, first_epoch))
                for name, it in self.each.items()
            }
        )

    def select(self, batch: Batch, on: str | None) -> tuple[Batch, Batching]:
        """What one `backward` runs over: the batch of that name, or all side by side."""
        if on is None:
            if self.each:
                self._require_same_cut()
            return batch, self.first
        if on not in self.each:
            known = f"it has {list(self.each)}" if self.each else "it has only one batch a step"
            raise TrainingError(f"step.backward(on={on!r}) names no dataset of this loop: {known}.")
        return batch.each[on], self.each[on]

    def _require_same_cut(self) -> None:
        """A micro-batch has one weight, which must be right for each dataset's part of it."""
        first = self.first
        start = "Without on=, loss_fn gets a micro-batch of every dataset"
        if self._maybe_columns:
            raise TrainingError(
                f"{start}, each shuffled by itself. If {list(self.each)} are columns of the same "
                "samples, pass torch.utils.data.StackDataset(**columns). If they are unrelated, "
                "give batch_size as a dict."
            )
        cuts = {
            tuple(Fraction(len(rows), it.batch_size) for rows in it.cut(it.batch_size))
            for it in self.all
        }
        if len(cuts) > 1:
            counts = {name: it.micro_batches for name, it in self.each.items()}
            raise TrainingError(
                f"{start}, so their batches must be cut alike; they are cut into {counts}. Give "
                "micro_batch_size as a dict in proportion to batch_size, or name one with on=."
            )
        length = first.sampling.length() if first.sampling else first.length
        if (first.sampling and first.sampling.gives_batches) or (
            not first.drop_last and (length is None or length % first.batch_size)
        ):
            raise TrainingError(
                f"{start}, so an epoch cannot end with a short batch. Pass drop_last=True, or name "
                "one dataset with on=."
            )


def _in_proportion(first: Batch, other: Batch, number: int, rows: range) -> tuple[int, range]:
    ratio = Fraction(other.sizes[number], first.sizes[number])
    start, stop = rows.start * ratio, rows.stop * ratio
    if start.denominator > 1 or stop.denominator > 1:
        raise ValueError("The datasets' micro-batches cannot be halved alike.")
    return number, range(int(start), int(stop))


class _EachSource(Source):
    def __init__(self, sources: dict[str, Source]) -> None:
        self._sources = sources

    def batch(self, epoch: int, offset: int, in_loop: int = 0) -> Batch:
        each = {
            name: source.batch(0, in_loop) if number else source.batch(epoch, offset)
            for number, (name, source) in enumerate(self._sources.items())
        }
        first = next(iter(each.values()))

        def recut(rows: Rows, seed: int) -> dict[str, Any]:
            return {
                name: batch.recut([_in_proportion(first, batch, *it) for it in rows], seed)
                for name, batch in each.items()
            }

        return replace(
            first,
            recut=recut,
            bookmarks={name: it.bookmarks[""] for name, it in each.items() if it.bookmarks},
            load=lambda number: {name: batch.micro_batch(number) for name, batch in each.items()},
            checksum=sum(batch.checksum for batch in each.values()),
            each=each,
        )

    def seek(self, bookmarks: Mapping[str, Bookmark]) -> None:
        for name in bookmarks.keys() & self._sources.keys():
            self._sources[name].seek({"": bookmarks[name]})

    def restart_loaders(self) -> None:
        for source in self._sources.values():
            source.restart_loaders()

    def close(self) -> None:
        for source in self._sources.values():
            source.close()
