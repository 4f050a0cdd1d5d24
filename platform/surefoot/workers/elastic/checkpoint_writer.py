"""Writes checkpoints in the background. The supervisor commits them."""

import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from torch import Tensor

from surefoot.checkpoints import catalog
from surefoot.checkpoints.catalog import STATE
from surefoot.checkpoints.codec import Placeholder, Spares
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.checkpoints.writing import Slice, SnapshotWriter, file_name
from surefoot.protocol import messages as m
from surefoot.storage import Storage
from surefoot.training.state.training_state import objects_in
from surefoot.workers.elastic.blobs import Listing
from surefoot.workers.elastic.publisher import Publisher, warning_if_silent
from surefoot.workers.supervisor_channel import SupervisorChannel

# Training never waits for storage. Past this much backlog, older snapshots give way to the newest.
_BACKLOG_BYTES = 256 << 20
_BACKLOG_COUNT = 16


@dataclass(frozen=True)
class Draft:
    name: str
    step: int
    reason: str
    snapshot: Snapshot  # empty, but for the leader
    files: Listing = field(default_factory=lambda: Listing("", {}))
    asked: int | None = None
    # By folder, with None for those that this worker no longer holds.
    records: Mapping[str, Snapshot | None] = field(default_factory=dict)
    calls: int = 0
    final: bool = False
    slice: Slice = field(default_factory=dict)
    awaited: bool = False  # it must be written, since no other worker has its slice
    writers: int = 1  # each has a slice, and the leader all the rest
    # The folder of a record that the slices' first files are part of too, and how many those are.
    sliced_record: tuple[str, int] = ("", 0)

    @property
    def sliced_tensors(self) -> list[Tensor]:
        return [tensor for file in self.slice.values() for tensor in file.values()]

    @property
    def size(self) -> int:
        return self.snapshot.size + sum(tensor.nbytes for tensor in self.sliced_tensors)


def _room(size: int) -> int:
    """How many of this size may wait."""
    return min(_BACKLOG_COUNT, _BACKLOG_BYTES // (size + 1))


class CheckpointWriter:
    def __init__(self, job: Storage, channel: SupervisorChannel, publisher: Publisher) -> None:
        self._publisher = publisher
        self._job = job
        self._channel = channel
        self._snapshots = SnapshotWriter(job, self._write_file)
        self._slices = SnapshotWriter(job, self._write_file)
        self._waiting: deque[Draft] = deque()
        self._records: dict[str, Snapshot] = {}  # not yet written; they outlast their draft
        self._spot_check: tuple[str, bytes] | None = None
        self._deferred: Draft | None = None  # any later one takes its place
        self._deferred_check: bytes | None = None
        self._deferred_until = self._queued_at = 0.0
        self._best_step = -1  # its snapshot gives way to none
        self._writing = False
        self._spares = Spares()
        self._changed = threading.Condition()
        threading.Thread(
            target=self._keep_writing, name="surefoot-checkpoints", daemon=True
        ).start()

    @property
    def busy(self) -> bool:
        return self._writing or bool(self._waiting or self._spot_check)

    def save(self, draft: Draft, interval: float = 0.0) -> None:
        """It may be deferred until `interval` seconds after the last one that was not."""
        with self._changed:
            self._records = {
                folder: record
                for folder, held in draft.records.items()
                if (record := held or self._records.get(folder)) and not record.sliced_files
            }
            self._deferred, self._deferred_check = draft, None
            self._deferred_until = self._queued_at + interval
            must = draft.step == self._best_step or draft.size > _BACKLOG_BYTES
            if must or time.monotonic() >= self._deferred_until:
                self.hurry()
            self._changed.notify_all()

    def hurry(self) -> None:
        """Write the one that was deferred."""
        with self._changed:
            draft, self._deferred = self._deferred, None
            if draft is None:
                return
            room = _room(draft.size)
            others = [it for it in self._waiting if it.step != self._best_step and not it.awaited]
            dropped = set(map(id, others[: max(0, len(others) - room)]))
            self._waiting = deque(it for it in self._waiting if id(it) not in dropped)
            self._waiting.append(draft)
            self._queued_at = time.monotonic()
            if self._deferred_check is not None:
                self._spot_check = draft.name, self._deferred_check
            self._changed.notify_all()

    def has_room(self, size: int, timeout: float = 0.0) -> bool:
        """For one more of this size that is `awaited`."""
        with self._changed:
            return self._changed.wait_for(
                lambda: len(self._waiting) + self._writing <= _room(size), timeout
            )

    def keep(self, best_step: int) -> None:
        with self._changed:
            self._best_step = best_step
            if self._deferred is not None and self._deferred.step == best_step:
                self.hurry()

    def save_spot_check(self, checkpoint: str, data: bytes) -> None:
        with self._changed:
            if self._deferred is not None and self._deferred.name == checkpoint:
                self._deferred_check = data
            else:
                self._spot_check = checkpoint, data
                self._changed.notify_all()

    def take_spares(self) -> Spares:
        """The memory of the snapshot that was written last, for the next one."""
        with self._changed:
            spares, self._spares = self._spares, Spares()
        return spares

    def finish(self, timeout: float) -> None:
        with self._changed:
            self.hurry()
            self._changed.wait_for(lambda: not self.busy, timeout)

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._writing = False
                self._changed.notify_all()
                self._wait_for_work()
                self._writing = True
                spot_check, self._spot_check = self._spot_check, None
            if spot_check is None:
                self._write_oldest()
                continue
            with suppress(Exception):  # the checkpoint is whole without it
                catalog.require_present(self._job)
                self._job.write(f"{catalog.SPOT_CHECKS}/{spot_check[0]}", spot_check[1])

    def _wait_for_work(self) -> None:
        self._changed.wait_for(lambda: self.busy or self._deferred)
        while not self._changed.wait_for(
            lambda: self.busy, self._deferred_until - time.monotonic()
        ):
            if time.monotonic() >= self._deferred_until:
                self.hurry()

    def _write_oldest(self) -> None:
        with self._changed:
            draft = self._waiting.popleft()
            records = {name: it or self._records.get(name) for name, it in draft.records.items()}
        self._channel.send(outcome := self._write(draft, records))
        with self._changed:
            if isinstance(outcome, m.Saved):
                self._records = {n: it for n, it in self._records.items() if n not in records}
            # A large record shares the memory of the snapshot that was taken with it.
            in_use = {id(tensor) for it in self._records.values() for tensor in it.tensors}
            written = [*draft.snapshot.tensors, *draft.sliced_tensors]
            self._spares = Spares(
                it for it in written if id(it) not in in_use and not isinstance(it, Placeholder)
            )

    def _write(self, draft: Draft, records: Mapping[str, Snapshot | None]) -> m.Message:
        started = time.monotonic()
        try:
            files = self._slices.write_slice(draft.name, draft.slice) if draft.slice else {}
            folder, count = draft.sliced_record
            files |= {
                file_name(folder, n): files[file_name("", n)] for n in draft.slice if n < count
            }
            if draft.snapshot.parts:
                self._publisher.store(draft.files, self._warn)
                files |= self._snapshots.write(draft.name, draft.snapshot, records)
        except Exception as error:  # each kind of storage has errors of its own
            with suppress(Exception):
                self._job.remove(f"checkpoints/{draft.name}")
            return m.NotSaved(f"{type(error).__name__}: {error}", draft.asked, draft.name)
        manifest = catalog.Manifest(
            name=draft.name,
            step=draft.step,
            created=time.time(),
            reason=draft.reason,
            objects=objects_in(draft.snapshot),
            files=files,
            artifacts=draft.files.artifacts,
            calls=draft.calls,
            unstored=[it.rpartition("/")[2] for it in records if f"{it}/{STATE}" not in files],
            final=draft.final,
        )
        return m.Saved(manifest, time.monotonic() - started, draft.asked, draft.writers)

    def _write_file(self, path: str, data: catalog.Content) -> None:
        with warning_if_silent(self._warn):
            catalog.write_file(self._job, path, data)

    def _warn(self, why: str) -> None:
        self._channel.send(m.NotSaved(why))
