"""Writes checkpoints in the background. The supervisor commits them."""

import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from surefoot.checkpoints import catalog
from surefoot.checkpoints.codec import Spares
from surefoot.checkpoints.snapshot import Snapshot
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
    snapshot: Snapshot
    files: Listing
    asked: int | None = None


class CheckpointWriter:
    def __init__(self, job: Storage, channel: SupervisorChannel, publisher: Publisher) -> None:
        self._publisher = publisher
        self._job = job
        self._channel = channel
        self._waiting: deque[Draft] = deque()
        self._writing = False
        self._spares = Spares()
        self._changed = threading.Condition()
        threading.Thread(
            target=self._keep_writing, name="surefoot-checkpoints", daemon=True
        ).start()

    @property
    def busy(self) -> bool:
        return self._writing or bool(self._waiting)

    def save(self, draft: Draft) -> None:
        room = min(_BACKLOG_COUNT, _BACKLOG_BYTES // (draft.snapshot.size + 1))
        with self._changed:
            while len(self._waiting) > room:
                self._waiting.popleft()
            self._waiting.append(draft)
            self._changed.notify_all()

    def take_spares(self) -> Spares:
        """The memory of the snapshot that was written last, for the next one."""
        with self._changed:
            spares, self._spares = self._spares, Spares()
        return spares

    def finish(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self.busy, timeout)

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting)
                self._writing = True
                draft = self._waiting.popleft()
            self._channel.send(self._write(draft))
            with self._changed:
                self._spares = Spares(draft.snapshot.tensors)
            del draft

    def _write(self, draft: Draft) -> m.Message:
        started, folder = time.monotonic(), f"checkpoints/{draft.name}"
        try:
            self._publisher.store(draft.files, self._warn)
            files = {
                name: self._write_file(f"{folder}/{name}", data)
                for name, data in draft.snapshot.files()
            }
        except Exception as error:  # each kind of storage has errors of its own
            with suppress(Exception):
                self._job.remove(folder)
            return m.NotSaved(f"{type(error).__name__}: {error}", draft.asked, draft.name)
        manifest = catalog.Manifest(
            name=draft.name,
            step=draft.step,
            created=time.time(),
            reason=draft.reason,
            objects=objects_in(draft.snapshot),
            files=files,
            artifacts=draft.files.artifacts,
        )
        return m.Saved(manifest, time.monotonic() - started, draft.asked)

    def _write_file(self, path: str, data: list[memoryview]) -> catalog.StoredFile:
        with warning_if_silent(self._warn):
            return catalog.write_file(self._job, path, data)

    def _warn(self, why: str) -> None:
        self._channel.send(m.NotSaved(why))
