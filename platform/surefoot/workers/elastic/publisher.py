"""Uploads the leader's output files in the background, so that storage never holds up a step."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from surefoot.checkpoints import catalog
from surefoot.protocol import messages as m
from surefoot.storage import STORAGE_SILENCE, Storage
from surefoot.workers.elastic.blobs import Blob, Listing
from surefoot.workers.elastic.stamps import Stamper
from surefoot.workers.supervisor_channel import SupervisorChannel
from surefoot.workers.time_budget import TimeBudget

_RETRY_EVERY = 2.0


@contextmanager
def warning_if_silent(warn: Callable[[str], None]) -> Iterator[None]:
    """A write to a lost mount may neither end nor fail."""
    why = f"the storage has not answered for {STORAGE_SILENCE} s"
    alarm = threading.Timer(STORAGE_SILENCE, warn, [why])
    alarm.daemon = True
    alarm.start()
    try:
        yield
    finally:
        alarm.cancel()


class Publisher:
    """If files change faster than they are stored, older listings give way to the newest."""

    def __init__(self, job: Storage, channel: SupervisorChannel, stamp: Stamper) -> None:
        self._job = job
        self._channel = channel
        self._stamp = stamp
        self._wanted: tuple[Listing, str] | None = None  # and the stamp to publish it under
        self._urgent = self._failing = False
        self._changed = threading.Condition()
        self._uploading = threading.Lock()
        threading.Thread(target=self._serve, name="surefoot-publisher", daemon=True).start()

    def publish(self, listing: Listing) -> None:
        """It gets a new stamp, and so replaces whatever an earlier leader has published."""
        with self._changed:
            self._wanted = listing, self._stamp()
            self._changed.notify_all()

    def finish(self, timeout: float) -> bool:
        """Whether the newest listing was stored in time."""
        with self._changed:
            self._urgent = True
            self._changed.notify_all()
            return self._changed.wait_for(lambda: self._wanted is None, timeout)

    def store(self, listing: Listing, warn: Callable[[str], None]) -> None:
        """Upload its blobs on this thread. If it is the newest, tell the supervisor."""
        with self._uploading:
            published: m.Published | None = self._channel.latest(m.Published)
            listed = {it.blob for it in published.artifacts.values()} if published else set()
            for blob in listing.blobs.values():
                if not blob.stored and blob.artifact.blob not in listed:
                    with warning_if_silent(warn):
                        self._upload(blob)
                blob.stored = True
        with self._changed:
            if self._wanted is not None and self._wanted[0] is listing:
                self._channel.send(m.Published(self._wanted[1], listing.artifacts))
                self._wanted, self._failing = None, False
                self._changed.notify_all()

    def _upload(self, blob: Blob) -> None:
        """A mount that is lost takes every write, and has none of them once it is back."""
        job, location = self._job, blob.artifact.location
        catalog.require_present(job)
        with job.create(location) as file:
            file.writelines(blob.read())
        catalog.require_present(job)
        if not job.exists(location):
            raise FileNotFoundError(f"{location} was written, and is not there")

    def _serve(self) -> None:
        budget = TimeBudget()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._wanted)
                self._changed.wait_for(lambda: self._urgent, budget.delay)
            try:
                with budget.spending():
                    self._store_newest()
            except Exception as error:  # each kind of storage has errors of its own
                self._warn(str(error))
                time.sleep(_RETRY_EVERY)

    def _store_newest(self) -> None:
        if wanted := self._wanted:
            self.store(wanted[0], self._warn)

    def _warn(self, why: str) -> None:
        if not self._failing:
            self._failing = True
            self._channel.event("storage_failed", f"Could not store the output files: {why}")
