"""Datasets cut into steps and micro-batches. Any worker can load any of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from itertools import islice
from operator import index
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info

from surefoot.training.data.mixing import Mix, is_stream
from surefoot.training.data.samplers import Order, Sampling
from surefoot.training.data.stream_state import Bookmark
from surefoot.training.devices import CPU
from surefoot.training.errors import TrainingError

# Which of a batch's micro-batches this worker expects to compute, given the batch's place in the
# epoch and how many there are.
Share = Callable[[int, int], range]
Rows = list[tuple[int, range]]  # some of a step's samples: micro-batches, and rows within each


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or index(value) < least:
        raise TrainingError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return index(value)


def are_named(dataset: Any) -> bool:
    """Whether it is several datasets by name."""
    return isinstance(dataset, Mapping) and {type(key) for key in islice(dataset, 64)} == {str}


@dataclass
class Batching:
    """A dataset, and how it is cut."""

    dataset: Any
    batch_size: int
    micro_batch_size: int
    shuffle: bool
    drop_last: bool = False
    contiguous: bool = False
    collate_fn: Callable[[list[Any]], Any] | None = None
    loader_workers: int = 0
    worker_init_fn: Callable[[int], None] | None = None
    sampling: Sampling | None = None
    order: Order | None = None  # what that has drawn for the present epoch
    mix: Mix | None = None  # gives the order of samples, if they come from several datasets
    cut_epochs_at: int | None = None  # batches, under `surefoot verify`
    sets_epoch: bool = True  # of a stream; a framework does that itself, or leaves it to the script
    _largest: int = 0  # batch in that order

    def __post_init__(self) -> None:
        self.micro_batch_size = whole_number("micro_batch_size", self.micro_batch_size, 1)
        self.batch_size = whole_number("batch_size", self.batch_size, 1)
        self.loader_workers = whole_number("loader_workers", self.loader_workers, 0)
        if are_named(self.dataset):
            raise TrainingError(
                f"Pass one dataset here, not the dict of {list(self.dataset)}. For columns of the "
                "same samples, pass torch.utils.data.StackDataset(**columns)."
            )
        if self.collate_fn is default_collate:
            self.collate_fn = None
        if self.is_stream and not hasattr(self.dataset, "__iter__"):
            raise TrainingError(f"{self.name} needs __len__ and __getitem__, or else __iter__.")
        if self.is_stream and self.contiguous:
            raise TrainingError(f"contiguous=True needs indexing, but {self.name} is a stream.")
        if self.steps_per_epoch == 0:
            raise TrainingError(
                f"{self.name} has {self.length} samples, too few for a batch of {self.batch_size}."
            )

    @property
    def name(self) -> str:
        return f"the dataset ({type(self.dataset).__name__})"

    @property
    def is_stream(self) -> bool:
        return is_stream(self.dataset)

    @property
    def length(self) -> int | None:
        if self.mix and not self.is_stream:
            return self.mix.length
        return len(self.dataset) if isinstance(self.dataset, Sized) else None

    @property
    def steps_per_epoch(self) -> int | None:
        length = self.sampling.length() if self.sampling else self.length
        if length is None or (self.sampling and self.sampling.gives_batches):
            return length
        whole, rest = divmod(length, self.batch_size)
        return whole + bool(rest and not (self.drop_last or self.contiguous))

    @property
    def epoch_length(self) -> int | None:
        whole = self.steps_per_epoch
        return whole and min(whole, self.cut_epochs_at or whole)

    @property
    def micro_batches(self) -> int:
        if self.sampling and self.sampling.micro_batches:
            return self.sampling.micro_batches
        return math.ceil((self._largest or self.batch_size) / self.micro_batch_size)

    def follow(self, order: Order) -> None:
        if order is not self.order:
            ends = order["ends"]
            self.order, self._largest = order, int(ends.diff(prepend=ends.new_zeros(1)).max())

    def cut(self, samples: int) -> list[range]:
        """The rows of each micro-batch in a step of this many samples."""
        size = self.micro_batch_size
        return [range(row, min(row + size, samples)) for row in range(0, samples, size)]

    def collate(self, samples: list[Any]) -> Any:
        return (self.collate_fn or default_collate)(samples)

    def describe(self) -> str:
        """All that gives a place in the data its meaning, to compare across workers and jobs."""
        samples = "a stream" if self.is_stream else f"{self.length} samples"
        samples = self.mix.description if self.mix else samples
        order = "contiguous" if self.contiguous else "shuffled" if self.shuffle else "in order"
        if self.sampling and self.sampling.gives_batches:
            return f"{samples}, in the batches of a {self.sampling.name}"
        order = f"drawn by a {self.sampling.name}" if self.sampling else order
        rest = ", dropping the rest" if self.drop_last else ""
        return f"{samples}, {order}, in batches of {self.batch_size}{rest}"

    def loader(self, dataset: Any, processes: int, device: torch.device, **more: Any) -> Any:
        return DataLoader(
            dataset,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=processes,
            pin_memory=device != CPU,
            generator=torch.Generator(),  # or it would draw from the script's own
            worker_init_fn=self.worker_init_fn and self._init_worker,
            **more,
        )

    def _init_worker(self, number: int) -> None:
        assert self.worker_init_fn is not None
        object.__setattr__(get_worker_info(), "dataset", self.dataset)  # not Surefoot's reader
        self.worker_init_fn(number)


def start_loader(loader: Any) -> Iterator[Any]:
    with CPU:  # where its generator is, whatever default device the script has set
        return iter(loader)


def _unchanged(item: Any) -> Any:
    return item


@dataclass
class Batch:
    """One step's samples. A micro-batch is loaded when first asked for, and then kept."""

    sizes: list[int]
    ends_epoch: bool
    load: Callable[[int], Any]
    recut: Callable[[Rows, int], Any]  # for the probe: other rows as a micro-batch, given a seed
    checksum: int = 0  # of a stream's samples, which every worker reads for itself
    batches: int = 1  # of the script's own size
    each: dict[str, "Batch"] = field(default_factory=dict)  # if it has one of several datasets
    bookmarks: dict[str, Bookmark] = field(default_factory=dict)  # by stream, for the next batch
    starts: Sequence[int] = (0,)  # the first micro-batch of each of those batches
    _loaded: dict[int, Any] = field(default_factory=dict, init=False)

    @classmethod
    def join(cls, batches: list["Batch"]) -> "Batch":
        places = [(batch, number) for batch in batches for number in range(len(batch.sizes))]

        def recut(rows: Rows, seed: int) -> Any:
            batch = places[rows[0][0]][0]
            return batch.recut([(places[number][1], part) for number, part in rows], seed)

        return cls(
            sizes=[batch.sizes[number] for batch, number in places],
            ends_epoch=batches[-1].ends_epoch,
            load=lambda number: places[number][0].load(places[number][1]),
            recut=recut,
            bookmarks=batches[-1].bookmarks,
            checksum=sum(batch.checksum for batch in batches),
            batches=len(batches),
            starts=[at for at, (_, number) in enumerate(places) if number == 0],
        )

    @property
    def samples(self) -> int:
        return sum(batch.samples for batch in self.each.values()) or sum(self.sizes)

    def partner(self, number: int) -> int:
        """A distant micro-batch whose rows can be recut with this one's, or else itself."""
        start = max(at for at in self.starts if at <= number)
        count = min((at for at in self.starts if at > number), default=len(self.sizes)) - start
        return start + (number - start + count // 2) % count

    def part(self, numbers: range) -> "Batch":
        """Some of its micro-batches, numbered from 0."""
        sizes = self.sizes[numbers.start : numbers.stop]
        return replace(self, sizes=sizes, load=lambda number: self.micro_batch(numbers[number]))

    def micro_batch(self, number: int) -> Any:
        if number not in self._loaded:
            self._loaded[number] = self.load(number)
        return self._loaded[number]


class Source(ABC):
    """Reads batches, fastest when they are asked for in order."""

    @abstractmethod
    def batch(self, epoch: int, offset: int, in_loop: int = 0) -> Batch:
        """The last two count the batches before it: in its epoch, and in its loop."""

    def seek(self, bookmarks: Mapping[str, Bookmark]) -> None:  # noqa: B027
        """A hint for streams, from the batch before the one that is asked for next."""

    @abstractmethod
    def restart_loaders(self) -> None:
        """Have them take the dataset as it is now."""

    @abstractmethod
    def close(self) -> None:
        """End the loader processes."""
