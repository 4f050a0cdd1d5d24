"""Samples drawn from several datasets by weight. One that runs out starts again, reshuffled."""

import math
import random
from collections.abc import Iterator, Mapping, Sized
from fractions import Fraction
from itertools import accumulate, count
from numbers import Real
from typing import Any

from torch.utils.data import ConcatDataset, IterableDataset

from surefoot.training.data.order import Shuffle
from surefoot.training.data.seeding import derive
from surefoot.training.data.stream_state import forget_loaded_state, has_state
from surefoot.training.errors import TrainingError

ENDLESS = 1 << 62  # samples


def is_stream(dataset: Any) -> bool:
    indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    return isinstance(dataset, IterableDataset) or not indexed


class Mix:
    """Any run of samples holds each dataset's share of them, to within a few."""

    def __init__(
        self, datasets: Mapping[str, Any], weights: Mapping[str, Any], shuffle: bool, endless: bool
    ) -> None:
        for name, weight in weights.items():
            if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
                raise TrainingError(f"weights[{name!r}] must be 0 or more, not {weight!r}.")
        self._datasets = {name: it for name, it in datasets.items() if weights[name]}
        if not self._datasets:
            raise TrainingError("At least one of the weights must be above 0.")
        for name, dataset in self._datasets.items():
            if not is_stream(dataset) and not len(dataset):
                raise TrainingError(f"The dataset {name!r} has no samples.")
        self._names, self._shuffle = list(self._datasets), shuffle
        given = [float(weights[name]) for name in self._names]
        # Each dataset's share of the samples that those before it have not taken.
        self._shares = [
            Fraction(weight / sum(given[number:])).limit_denominator(10**9)
            for number, weight in enumerate(given)
        ]
        self._orders: dict[tuple[int, int], Shuffle] = {}
        self._lengths = [0 if is_stream(it) else len(it) for it in self._datasets.values()]
        self._starts = list(accumulate(self._lengths, initial=0))
        self.length = ENDLESS if endless else sum(self._lengths)
        sizes = (f"{length} samples" if length else "a stream" for length in self._lengths)
        self.description = " and ".join(
            size + (f" of {name!r} with weight {weight:g}" if len(given) > 1 else "")
            for name, size, weight in zip(self._names, sizes, given, strict=True)
        )

    def dataset(self) -> Any:
        """A stream if any part is one. Otherwise, what `indices` points into."""
        parts = list(self._datasets.values())
        if not all(self._lengths):
            stateful = all(has_state(it) for it in parts if is_stream(it))
            return (_StatefulMix if stateful else _MixedStream)(self, self._datasets)
        return parts[0] if len(parts) == 1 else ConcatDataset(parts)

    def draw(self, place: int) -> tuple[int, int]:
        """Which dataset gives the sample at this place, and how many it has given before."""
        for number, share in enumerate(self._shares):
            taken = place * share.numerator // share.denominator
            if (place + 1) * share.numerator // share.denominator > taken:
                return number, taken
            place -= taken
        raise AssertionError("the last share is 1")

    def index(self, number: int, taken: int, seed: int) -> int:
        length = self._lengths[number]
        epoch, offset = divmod(taken, length)
        if not self._shuffle:
            return offset
        order = self._orders.get((number, seed))
        if order is None or order.epoch != epoch:
            order = Shuffle(length, derive(seed, self._names[number]), epoch)
            self._orders[number, seed] = order
        return order.take(range(offset, offset + 1))[0]

    def indices(self, epoch: int, places: range, seed: int) -> list[int]:
        drawn = (self.draw(epoch * self.length + place) for place in places)
        return [self._starts[number] + self.index(number, taken, seed) for number, taken in drawn]


class _MixedStream(IterableDataset[Any]):
    """It has no end."""

    def __init__(self, mix: Mix, datasets: Mapping[str, Any]) -> None:
        self._mix = mix
        self._datasets = datasets
        self._start: dict[str, Any] = {}  # a state that the next `__iter__` goes on from
        self._seed = self._place = 0
        self._epochs: dict[str, int] = {}  # of the streams that have begun
        self._waiting: dict[str, tuple[int, Any]] = {}  # the epoch and state of those that have not

    def __iter__(self) -> Iterator[Any]:
        start, self._start = self._start, {}
        self._seed, self._place = start.get("seed", random.getrandbits(64)), start.get("place", 0)
        self._waiting, self._epochs = dict(start.get("streams", {})), {}
        parts = list(self._datasets.values())
        streams = [self._again_and_again(*named) for named in self._datasets.items()]
        while True:
            number, taken = self._mix.draw(self._place)
            self._place += 1
            if is_stream(parts[number]):
                yield next(streams[number])
            else:
                yield parts[number][self._mix.index(number, taken, self._seed)]

    def _again_and_again(self, name: str, stream: Any) -> Iterator[Any]:
        first, state = self._waiting.pop(name, (0, None))
        for epoch in count(first):
            self._epochs[name], resumed = epoch, epoch == first and state is not None
            if hasattr(stream, "set_epoch"):
                stream.set_epoch(epoch)
            if resumed:
                stream.load_state_dict(state)
            empty = not resumed
            for sample in stream:
                empty = False
                yield sample
            if resumed:
                forget_loaded_state(stream)
            if empty:
                raise TrainingError(
                    f"The stream {name!r} has no samples in epoch {epoch}. Its __iter__ must start "
                    "afresh each time."
                )


class _StatefulMix(_MixedStream):
    def state_dict(self) -> dict[str, Any]:
        begun = {name: (it, self._datasets[name].state_dict()) for name, it in self._epochs.items()}
        return {"seed": self._seed, "place": self._place, "streams": self._waiting | begun}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """One that had not begun stands for a fresh start."""
        self._start = state if state["place"] else {}
