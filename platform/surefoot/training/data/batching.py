"""Datasets cut into steps and micro-batches. Any worker can load any of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, field
from operator import index
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from surefoot.training.devices import CPU
from surefoot.training.errors import TrainingError

# Which of a batch's micro-batches this worker expects to compute, given the batch's place in the
# epoch and how many there are.
Share = Callable[[int, int], range]


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or index(value) < least:
        raise TrainingError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return index(value)


@dataclass
class Batching:
    """A dataset, and how it is cut."""

    dataset: Any
    batch_size: int
    micro_batch_size: int
    shuffle: bool
    drop_last: bool
    contiguous: bool
    collate_fn: Callable[[list[Any]], Any] | None
    loader_workers: int
    cut_epochs_at: int | None = None  # batches, under `surefoot verify`

    def __post_init__(self) -> None:
        self.micro_batch_size = whole_number("micro_batch_size", self.micro_batch_size, 1)
        self.batch_size = whole_number("batch_size", self.batch_size, 1)
        self.loader_workers = whole_number("loader_workers", self.loader_workers, 0)
        if isinstance(self.dataset, DataLoader):
            raise TrainingError(
                "Pass the dataset itself, not a DataLoader: Surefoot cuts the batches. "
                "The loader's collate_fn and num_workers go in collate_fn= and loader_workers=."
            )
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
        indexed = isinstance(self.dataset, Sized) and hasattr(self.dataset, "__getitem__")
        return isinstance(self.dataset, IterableDataset) or not indexed

    @property
    def length(self) -> int | None:
        return len(self.dataset) if isinstance(self.dataset, Sized) else None

    @property
    def steps_per_epoch(self) -> int | None:
        if self.length is None:
            return None
        whole, rest = divmod(self.length, self.batch_size)
        return whole + bool(rest and not (self.drop_last or self.contiguous))

    @property
    def epoch_length(self) -> int | None:
        whole = self.steps_per_epoch
        return whole and min(whole, self.cut_epochs_at or whole)

    @property
    def micro_batches(self) -> int:
        return math.ceil(self.batch_size / self.micro_batch_size)

    def cut(self, samples: int) -> list[range]:
        """The rows of each micro-batch in a step of this many samples."""
        size = self.micro_batch_size
        return [range(row, min(row + size, samples)) for row in range(0, samples, size)]

    def collate(self, samples: list[Any]) -> Any:
        return (self.collate_fn or default_collate)(samples)

    def describe(self) -> str:
        """All that gives a place in the data its meaning, to compare across workers and jobs."""
        samples = "a stream" if self.is_stream else f"{self.length} samples"
        order = "contiguous" if self.contiguous else "shuffled" if self.shuffle else "in order"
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
            **more,
        )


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
    checksum: int = 0  # of a stream's samples, which every worker reads for itself
    batches: int = 1  # of the script's own size
    _loaded: dict[int, Any] = field(default_factory=dict)

    @classmethod
    def join(cls, batches: list["Batch"]) -> "Batch":
        places = [(batch, number) for batch in batches for number in range(len(batch.sizes))]
        return cls(
            sizes=[batch.sizes[number] for batch, number in places],
            ends_epoch=batches[-1].ends_epoch,
            load=lambda number: places[number][0].load(places[number][1]),
            checksum=sum(batch.checksum for batch in batches),
            batches=len(batches),
        )

    def micro_batch(self, number: int) -> Any:
        if number not in self._loaded:
            self._loaded[number] = self.load(number)
        return self._loaded[number]


class Source(ABC):
    """Reads batches, fastest when they are asked for in order."""

    @abstractmethod
    def batch(self, epoch: int, offset: int) -> Batch: ...

    @abstractmethod
    def close(self) -> None:
        """End the loader processes."""
