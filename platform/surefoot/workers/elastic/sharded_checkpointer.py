"""A sharded job's checkpoints. One holder of each shard writes it, and the leader all the rest.

The files are those of any other checkpoint, so it opens at any level and on any number of workers.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from surefoot import placement
from surefoot.checkpoints.codec import Spares, in_memory_order
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.checkpoints.writing import ALONE, ALONE_FROM, PACKED_BYTES
from surefoot.protocol import messages as m
from surefoot.storage import STORAGE_SILENCE
from surefoot.training.comm.rounds import Call, RoundMessage
from surefoot.training.errors import Interrupted
from surefoot.training.sharded_tensor import ShardedTensor, ShardStorage
from surefoot.training.state import divergence
from surefoot.training.state.records import folder_of
from surefoot.training.strategies.sharded import Sharded
from surefoot.workers.elastic.checkpoint_writer import Draft
from surefoot.workers.elastic.checkpointer import LOOP_END, PERIODIC, SCRIPT_END, Checkpointer


@dataclass
class _Offer:
    worker: str
    generation: int
    name: str  # the first member's counts
    has_room: bool
    finite: bool


@dataclass
class _Standing:
    """At the script's end."""

    worker: str
    last: str  # the name of the last checkpoint that it took part in
    changed: bool  # the leader's weights, since the last loop


class _Files:
    """Which file each sharded tensor goes to, and who writes that. The weights' come first."""

    def __init__(self, strategy: Sharded, workers: Sequence[str]) -> None:
        table = strategy.shards.table
        holders = {n: [it for it in shard.holders if it in workers] for n, shard in table.items()}
        writers = placement.senders(strategy.shards.sizes, holders)
        self.places: dict[int, tuple[int, str]] = {}  # by storage
        self.contents: list[tuple[str, list[ShardStorage]]] = []  # by number, with its writer
        for of_weights in (True, False):
            self.of_weights = len(self.contents)
            packs, sizes = dict[str, int](), defaultdict[int, int](int)
            for number, shard in table.items():
                for storage in (it for it in shard.storages if (it is shard.values) == of_weights):
                    writer, alone = writers[number], storage.meta.nbytes >= ALONE_FROM
                    if alone or writer not in packs or sizes[packs[writer]] >= PACKED_BYTES:
                        self.contents.append((writer, []))
                        packs |= {} if alone else {writer: len(self.contents) - 1}
                    file = len(self.contents) - 1 if alone else packs[writer]
                    sizes[file] += storage.meta.nbytes
                    self.contents[file][1].append(storage)
                    self.places[storage.number] = file, ALONE if alone else f"s{storage.number}"

    def pointed_to(self, snapshot: Snapshot, files: int) -> Snapshot:
        numbered = enumerate(snapshot.tensors)
        sliced = {
            place: self.places[it.shard_view.storage.number]
            for place, it in numbered
            if isinstance(it, ShardedTensor)
        }
        return replace(snapshot, sliced=sliced, sliced_files=files)


@dataclass(eq=False)
class ShardedCheckpointer(Checkpointer):
    strategy: Sharded

    def __post_init__(self) -> None:
        super().__post_init__()
        self._last: tuple[str, int, set[str]] = "", -1, set()  # its name, step and writers

    def save_periodic(self) -> str | None:
        offers = self._agree(must=self._is_best)
        if not all(offer.has_room for offer in offers):
            self._slice_may_be_lost = True  # and so it is due again
            return None
        self._sliced_in = offers[0].generation
        return self._prepare(offers, PERIODIC, self.writer.take_spares())()

    def at_loop_end(self, record: Callable[[Spares | None], None]) -> Callable[[], str | None]:
        offers, spares = self._agree(must=True), self.writer.take_spares()
        record(spares if offers[0].worker == self.channel.worker else None)
        return self._prepare(offers, LOOP_END, spares)

    def save_as_ordered(self, order: m.Save) -> str | None:
        """All members get the order. With no round to agree in, the name is a fixed one."""
        group, name = self._group, self.stamp().rpartition("-")[0] + "-999999999"
        self.leader.take_over_if_first()
        if not self.strategy.holding().placed:  # so there is nothing that the last one lacks
            self.channel.send(m.NothingToSave(order.generation))
        elif divergence.bad_tensors(self._state, only_held=True):
            self._give_up("the state is not finite", order.generation)
        else:
            try:
                self.strategy.shards.senders()
            except Interrupted:
                return None
            offers = [_Offer(it, group.generation, name, True, True) for it in group.members]
            return self._prepare(
                offers, order.reason, self.writer.take_spares(), order.generation
            )()
        return None

    def save_final(self, loop_end_weights: list[int] | None, timeout: float) -> None:
        """The script may have changed the leader's model alone, as `model.cpu()` does."""
        state, worker = self._state, self.channel.worker
        state.tracked, changed = state.tracked.refreshed(), None

        def work() -> RoundMessage[_Standing]:
            differ = False
            if self._group.rank == 0 and changed is None:
                self.leader.take_over()
                divergence.require_finite_weights(state)
                differ = loop_end_weights is not None and self._differ(loop_end_weights)
            self._group.confirm_call()
            self._finish_writing(timeout)
            return RoundMessage(_Standing(worker, self._last[0], differ))

        while True:
            messages = self.strategy.run_round(Call("the job's last checkpoint"), work)
            members, (name, step, writers) = [message.body for message in messages], self._last
            changed = changed is None and members[0].changed
            whole = writers <= {it.worker for it in members} and all(
                it.last == name for it in members
            )
            if loop_end_weights is None or (whole and step == state.position.step and not changed):
                return
            self._prepare(
                self._agree(must=True, final=True), SCRIPT_END, self.writer.take_spares()
            )()

    def _agree(self, must: bool, final: bool = False) -> list[_Offer]:
        """A copy cannot give way to a later one, so one that `must` be taken waits for room."""
        size = self.strategy.holding().bytes // self.strategy.shards.copies

        def work() -> RoundMessage[_Offer]:
            self.strategy.shards.senders()
            with self._group.doing("compute"):
                finite = final or not divergence.bad_tensors(self._state, only_held=True)
                for _ in range(STORAGE_SILENCE * 10 if must else 0):
                    if self.writer.has_room(size, 1.0):
                        break
                    self._group.tick()
            has_room = final or self.writer.has_room(size)
            return RoundMessage(
                _Offer(self.channel.worker, self._group.generation, self.stamp(), has_room, finite)
            )

        messages = self.strategy.run_round(Call("a checkpoint's shards"), work)
        self.leader.take_over_if_first()
        return [message.body for message in messages]

    def _prepare(
        self, offers: list[_Offer], reason: str, spares: Spares, asked: int | None = None
    ) -> Callable[[], str | None]:
        """Copies this worker's part. The first of `offers` is the leader's."""
        state, me, first = self._state, self.channel.worker, offers[0].worker
        records = {}
        if reason == LOOP_END and self.strategy.shards.full:
            name = next(it.name for it in state.records.kept[::-1] if "-weights-" in it.name)
            records[folder_of(name)] = state.records.held.pop(name, None)  # the leader has it
        if not all(it.has_room and it.finite for it in offers):
            finite = all(it.finite for it in offers)
            why = (
                "the storage is still busy with the one before"
                if finite
                else "the state is not finite"
            )
            return lambda: self._give_up(why) if me == first else None
        files = _Files(self.strategy, [offer.worker for offer in offers])
        own = {
            number: {
                files.places[it.number][1]: spares.copy(in_memory_order(it.here()))
                for it in storages
            }
            for number, (writer, storages) in enumerate(files.contents)
            if writer == me
        }
        writers = {first} | {writer for writer, _ in files.contents}
        draft = Draft(offers[0].name, state.position.step, reason, Snapshot({}, []), asked=asked)
        draft = replace(
            draft, slice=own, writers=len(writers), awaited=True, final=reason == SCRIPT_END
        )
        if records:
            draft = replace(draft, sliced_record=(next(iter(records)), files.of_weights))
        if me == first:
            snapshot = (
                self._capture_final(spares)
                if draft.final
                else self.strategy.export_state(copy=True, spares=spares)
            )
            draft = replace(
                draft,
                snapshot=files.pointed_to(snapshot, len(files.contents)),
                records={
                    it: files.pointed_to(record, files.of_weights)
                    for it, record in records.items()
                    if record
                },
            )

        def save() -> str | None:
            self._last = draft.name, draft.step, writers
            if me == first:
                return self._save(draft)
            if own:
                self.writer.save(draft)
            return None

        return save
