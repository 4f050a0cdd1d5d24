"""One `run.evaluate`: share out the micro-batches, and give every worker the same means."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import torch

from surefoot.training.comm.group import WorkerGroup
from surefoot.training.comm.rounds import RoundMessage, stream_differs
from surefoot.training.data.batching import Batching, Source
from surefoot.training.data.indexed import IndexedSource
from surefoot.training.data.seeding import derive, reseed
from surefoot.training.data.streams import StreamSource
from surefoot.training.errors import TrainingError
from surefoot.training.gradients.buffers import Buffers
from surefoot.training.gradients.results import MicroBatchResult, Row, means, read_rows
from surefoot.training.nested import checksum, copy_to
from surefoot.training.state.training_state import TrainingState


@dataclass
class _Summary:
    rows: list[tuple[int, int, Row]]  # each with its batch's number, and its own within that
    stream_checksum: int


@dataclass(kw_only=True)
class Evaluation:
    state: TrainingState
    group: WorkerGroup
    batching: Batching
    seed: int
    repeat: tuple[int, ...]  # tells it from earlier evaluations in the same step
    fn: Callable[..., Any]
    carry: bool
    most_steps: int | None = None
    # Kept across a failure, so that only the lost worker's part is done twice.
    _results: dict[tuple[int, int], MicroBatchResult | None] = field(default_factory=dict)

    def compute(self) -> RoundMessage[_Summary]:
        group, mine, crc = self.group, {}, 0
        buffers = Buffers(self.state.tracked.buffers)
        carries: dict[int, Any] = {}
        with self._eval_mode(), closing(self._source()) as source:
            for offset in range(self.most_steps) if self.most_steps else count():
                group.raise_if_outdated()
                with group.doing("data"):
                    batch = source.batch(0, offset)
                crc = checksum(batch.checksum, crc) if batch.checksum else crc
                for number in self._share(offset, len(batch.sizes)):
                    if self.carry or (offset, number) not in self._results:
                        with group.doing("data"):
                            samples = copy_to(batch.micro_batch(number), self.state.device)
                        with group.doing("compute"):
                            self._run(samples, batch.sizes[number], offset, number, carries)
                            buffers.undo()
                    if result := self._results[offset, number]:
                        mine[offset, number] = result
                if batch.ends_epoch:
                    break
        with group.doing("compute"):
            placed = zip(mine, read_rows(mine.values()), strict=True)
        return RoundMessage(_Summary([(*place, row) for place, row in placed], crc))

    def _share(self, offset: int, micro_batches: int) -> range:
        """State follows its rows through every step; without any, workers take steps in turn."""
        if self.carry:
            return range(self.group.rank, micro_batches, self.group.size)
        return range(micro_batches if offset % self.group.size == self.group.rank else 0)

    def _source(self) -> Source:
        seed, device = derive(self.seed, "evaluate", *self.repeat), self.state.device
        if self.batching.is_stream:
            return StreamSource(self.batching, seed, device, self.group.tick)
        stride = 1 if self.carry else self.group.size
        return IndexedSource(
            self.batching, seed, device, lambda _, n: self._share(self.group.rank, n), stride
        )

    def _run(
        self, samples: Any, size: int, offset: int, number: int, carries: dict[int, Any]
    ) -> None:
        key = (self.seed, "evaluate", self.state.position.step, offset, number, *self.repeat)
        reseed(derive(*key))
        returned = self.fn(samples, carries.get(number)) if self.carry else self.fn(samples)
        self._results[offset, number] = None
        if returned is None:
            return
        source = "The function given to run.evaluate"
        if not isinstance(returned, Mapping):
            raise TrainingError(
                f'{source} must return a dict, such as {{"accuracy": ...}}, '
                f"not a {type(returned).__name__}."
            )
        result = MicroBatchResult.of(returned, size, self.carry, source)
        carries[number] = result.carry
        self._results[offset, number] = replace(result, carry=None)

    @contextmanager
    def _eval_mode(self) -> Iterator[None]:
        tracked = self.state.tracked
        modes = {module: module.training for module in tracked.modules.values()}
        try:
            for thing in tracked.objects.values():
                if isinstance(thing, torch.nn.Module):
                    thing.eval()
            with torch.no_grad():
                yield
        finally:
            # Parents come first, and `train` is called because modules may override it.
            for module, training in modes.items():
                if module.training != training:
                    module.train(training)

    def means(self, messages: list[RoundMessage[_Summary]]) -> dict[str, float]:
        summaries = [message.body for message in messages]
        if len({summary.stream_checksum for summary in summaries}) > 1:
            raise TrainingError(stream_differs(type(self.batching.dataset).__name__))
        placed = sorted((row for it in summaries for row in it.rows), key=lambda row: row[:2])
        return means(row for _, _, row in placed)
