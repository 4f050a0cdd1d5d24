"""Shares out the micro-batches of a dataset, and gives every worker what they all gave."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor

from surefoot.training import outputs
from surefoot.training.comm.group import WorkerGroup
from surefoot.training.comm.rounds import RoundMessage, stream_differs
from surefoot.training.data.batching import Batch, Batching, Source
from surefoot.training.data.indexed import IndexedSource
from surefoot.training.data.seeding import derive, reseed
from surefoot.training.data.streams import StreamSource
from surefoot.training.errors import TrainingError
from surefoot.training.evaluation import results
from surefoot.training.evaluation.results import Result
from surefoot.training.forward import changes
from surefoot.training.forward.changes import Changes
from surefoot.training.forward.modules import Modules, eval_mode
from surefoot.training.forward.side_effects import SideEffects
from surefoot.training.forward.state import ForwardState, needs_rule, without_rule
from surefoot.training.gradients import divisors
from surefoot.training.gradients.results import Row, means, read_rows
from surefoot.training.nested import checksum, copy_to
from surefoot.training.state.training_state import TrainingState

Place = tuple[int, int]  # a batch's number, and a micro-batch's within that


@dataclass
class _Summary:
    rows: list[tuple[int, int, Row]]  # each with its place
    stream_checksum: int


@dataclass
class _Done:
    samples: int
    result: Result
    changes: Changes


@dataclass(kw_only=True)
class OnePass:
    state: TrainingState
    group: WorkerGroup
    batching: Batching
    seed: int
    repeat: tuple[int, ...]  # tells it from earlier evaluations in the same step
    fn: Callable[..., Any]
    predicting: bool
    carry: bool
    harmless: set[str]  # variables that `fn` only overwrites
    most_steps: int | None = None
    # Kept across a failure, so that only the lost worker's part is done twice.
    _done: dict[Place, _Done] = field(default_factory=dict)
    _counts: Changes = field(default_factory=dict)  # whole numbers, which add up in any order

    def __post_init__(self) -> None:
        self._effects = SideEffects("fn", self.fn)
        self._modules = Modules(self.state.tracked, self.state.merge_rules, self._effects.reached)

    def compute(self) -> RoundMessage[_Summary]:
        if self._counts or self.carry:
            self._done, self._counts = {}, {}
        forward_state = ForwardState(self._modules, self.state.position.written)
        with eval_mode(self._modules.named.values()), torch.no_grad():
            mine, crc = self._run_share(forward_state, keep=True)
            forward_state.parameters.refuse_other_changes()
            self._refuse_collecting(forward_state, sum(self._done[it].samples for it in mine))
        done = {place: self._done[place] for place in mine}
        with self.group.doing("compute"):
            scalars = {at: it.result.scalars for at, it in done.items() if it.result.scalars}
            placed = zip(scalars, read_rows(scalars.values()), strict=True)
        more = {
            place: [it.samples, it.result.outputs, it.changes]
            for place, it in done.items()
            if it.result.outputs or it.changes
        }
        summary = _Summary([(*place, row) for place, row in placed], crc)
        return RoundMessage(summary, [more, self._counts] if more or self._counts else None)

    def _run_share(self, forward_state: ForwardState, keep: bool) -> tuple[list[Place], int]:
        mine, crc, carries = [], 0, dict[int, Any]()
        with closing(self._source()) as source:
            for offset, batch in self._batches(source):
                crc = checksum(batch.checksum, crc) if batch.checksum else crc
                for number in self._share(offset, len(batch.sizes)):
                    mine.append(place := (offset, number))
                    if not keep or place not in self._done:
                        done = self._run(batch, place, carries, forward_state)
                        if keep:
                            self._keep(place, done)
        return mine, crc

    def _batches(self, source: Source) -> Iterator[tuple[int, Batch]]:
        for offset in range(self.most_steps) if self.most_steps else count():
            self.group.raise_if_outdated()
            with self.group.doing("data"):
                batch = source.batch(0, offset)
            yield offset, batch
            if batch.ends_epoch:
                return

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
        self, batch: Batch, place: Place, carries: dict[int, Any], forward_state: ForwardState
    ) -> _Done:
        number, size = place[1], batch.sizes[place[1]]
        with self.group.doing("data"):
            arguments = [copy_to(batch.micro_batch(number), self.state.device)]
        arguments += [carries.get(number)] * self.carry
        with self.group.doing("compute"), forward_state.micro_batch():
            reseed(derive(self.seed, "evaluate", self.state.position.step, *place, *self.repeat))
            with divisors.recording(not self.predicting) as terms:
                returned = self.fn(*arguments)
            self._effects.note_call()
            if returned is None:
                result = Result()
            elif self.predicting:
                result = Result(outputs=outputs.take_apart(returned))
            else:
                result = results.for_evaluate(returned, size, self.carry, terms)
            changed = forward_state.take_for_evaluation()
        if returned is not None:
            carries[number], result.carry = result.carry, None
        return _Done(size, result, changed | (result.tensors or {}))

    def _keep(self, place: Place, done: _Done) -> None:
        for name in without_rule(done.changes):
            if name not in self.state.position.alike:
                raise needs_rule(name)
            del done.changes["same", "buffer", name]
        counts = [key for key, it in done.changes.items() if key[0] == "sum" and _is_whole(it)]
        changes.add(self._counts, {key: done.changes.pop(key) for key in counts})
        self._done[place], done.result.tensors = done, None

    def _refuse_collecting(self, forward_state: ForwardState, samples: int) -> None:
        def again() -> int:
            return len(self._run_share(forward_state, keep=False)[0])

        if name := self._effects.collector(self._modules, samples, again, self.harmless):
            raise TrainingError(
                f"The function given to run.{'predict' if self.predicting else 'evaluate'} adds "
                f"to {name}, but each worker calls it only for its own part of the data. Return "
                "the values instead: outputs = run.predict(dataset, fn, micro_batch_size=...) "
                "gives every worker all of them, in order."
            )

    def outcome(self, messages: list[RoundMessage[_Summary]]) -> tuple[outputs.Tree, Changes]:
        """The call's result, taken apart, and what the forward passes have changed."""
        summaries = [message.body for message in messages]
        if len({summary.stream_checksum for summary in summaries}) > 1:
            raise TrainingError(stream_differs(type(self.batching.dataset).__name__))
        merged: Changes = {}
        more: dict[Place, Any] = {}
        for own, counts in (message.tensors for message in messages if message.tensors):
            more |= own
            changes.add(merged, counts)
        for _, (_, _, changed) in sorted(more.items()):
            changes.add(merged, changed)
        if self.predicting:
            given = [(size, tree) for _, (size, tree, _) in sorted(more.items()) if tree]
            if not given:
                return ["value", None], merged
            sizes, trees = zip(*given, strict=True)
            return outputs.join(
                trees, sizes, "What the function given to run.predict returns"
            ), merged
        placed = sorted((row for it in summaries for row in it.rows), key=lambda row: row[:2])
        found = means([Row(*row) for _, _, row in placed]) | results.tensors_of(merged)
        return outputs.take_apart(found), {k: v for k, v in merged.items() if k[1] != "result"}

    def commit(self, changed: Changes) -> None:
        if changed:
            ForwardState(self._modules, ()).commit(changed, 1.0)


def _is_whole(tensor: Tensor) -> bool:
    return tensor.dtype == torch.int64
