"""Commits checkpoints and output files, on a thread of its own since storage can stall."""

import json
import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import partial

from surefoot.checkpoints import catalog
from surefoot.jobs.reports import Launch, MetricPoint
from surefoot.storage import Storage
from surefoot.supervision import messages as m

_RETRY_EVERY = 1.0


@dataclass(frozen=True)
class Committed:
    saved: m.Saved


@dataclass(frozen=True)
class Superseded:
    """A later attempt at this job has begun, so this one must change nothing more."""


class Keeper:
    def __init__(self, launch: Launch) -> None:
        self.results: queue.SimpleQueue[Committed | m.NotSaved | Superseded] = queue.SimpleQueue()
        self.unpublished: m.Published | None = None
        self._launch = launch
        self._job = Storage(launch.storage_url).job(launch.job_id)
        self._claimed = False
        self._published: catalog.Artifacts = {}
        self._invalid_before = ""
        self._valid = ""
        self._tasks: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._tasks.put(self._try_publishing)
        threading.Thread(target=self._serve, name="surefoot-keeper", daemon=True).start()

    @property
    def busy(self) -> bool:
        return bool(self._tasks.unfinished_tasks) or not self.results.empty()

    def commit(self, saved: m.Saved, metrics: Sequence[MetricPoint]) -> None:
        """`metrics` are those not yet in the database, which a resume would otherwise lack."""
        self._tasks.put(partial(self._commit, saved, metrics))

    def publish(self, published: m.Published) -> None:
        self.unpublished = published
        self._tasks.put(self._try_publishing)

    def passed_over(self, restored: str, stamp: str) -> None:
        """Checkpoints between these names are invalid, and must not count among those kept."""
        self._valid, self._invalid_before = restored, stamp

    def close(self) -> None:
        self._tasks.put(None)

    def _serve(self) -> None:
        while True:
            try:
                task = self._tasks.get(timeout=_RETRY_EVERY)
            except queue.Empty:
                self._try_publishing()
                continue
            if task is None:
                return
            task()
            self._tasks.task_done()

    def _is_current(self) -> bool:
        mine = f"{self._launch.attempt:05}"
        if not self._claimed:
            self._job.write(f"attempts/{mine}", str(time.time()).encode())
            self._claimed = True
        if any(name.isdigit() and name > mine for name in self._job.names("attempts")):
            self.results.put(Superseded())
            return False
        return True

    def _try_publishing(self) -> None:
        published = self.unpublished
        with suppress(Exception):  # tried again every second
            if (published or not self._claimed) and self._is_current() and published:
                catalog.write_artifacts(self._job, published.artifacts)
                self._published = published.artifacts
                if self.unpublished is published:
                    self.unpublished = None

    def _commit(self, saved: m.Saved, metrics: Sequence[MetricPoint]) -> None:
        manifest = saved.manifest
        try:
            if not self._is_current():
                return
            rows = json.dumps([astuple(point) for point in metrics]).encode()
            file = catalog.write_file(self._job, f"{manifest.folder}/{catalog.METRICS}", rows)
            if missing := manifest.files.keys() - set(self._job.names(manifest.folder)):
                raise FileNotFoundError(f"the supervisor's node cannot see {', '.join(missing)}")
            manifest = manifest.model_copy(
                update={"files": {**manifest.files, catalog.METRICS: file}}
            )
            catalog.write_manifest(self._job, manifest.folder, manifest)
        except Exception as error:  # each kind of storage has errors of its own
            self.results.put(m.NotSaved(f"{type(error).__name__}: {error}", saved.asked))
            return
        with suppress(Exception):  # the next checkpoint prunes again
            self._prune(manifest.name)
        self.results.put(Committed(saved))

    def _prune(self, newest: str) -> None:
        """Later names may still be in the writing, so only earlier ones are touched."""
        job = self._job
        usable = [
            manifest
            for manifest in catalog.list_checkpoints(job)
            if not self._valid < manifest.name < self._invalid_before
        ]
        kept = usable[: self._launch.spec.checkpoint.keep]
        names = {manifest.name for manifest in kept}
        for name in job.names("checkpoints"):
            if name < newest and name not in names:
                job.remove(f"checkpoints/{name}/manifest.json")
                job.remove(f"checkpoints/{name}")
        listings = [self._published, *(manifest.artifacts for manifest in kept)]
        needed = {artifact.blob for listing in listings for artifact in listing.values()}
        for blob in job.names("blobs"):
            if blob < newest and blob not in needed:
                job.remove(f"blobs/{blob}")
