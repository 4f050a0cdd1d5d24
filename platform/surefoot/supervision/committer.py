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
from surefoot.protocol import messages as m
from surefoot.protocol.reports import Launch, MetricPoint
from surefoot.storage import Storage

_RETRY_EVERY = 1.0
_FENCE_EVERY = 10.0  # or an attempt that saves nothing would never learn of its successor


@dataclass(frozen=True)
class Committed:
    saved: m.Saved


@dataclass(frozen=True)
class Superseded:
    """A later attempt at this job has begun, so this one must change nothing more."""


@dataclass(frozen=True)
class Unshared:
    """The storage answers, but this node does not see the job in it."""

    url: str


Result = Committed | m.NotSaved | Superseded | Unshared


class Committer:
    def __init__(self, launch: Launch) -> None:
        self.results: queue.SimpleQueue[Result] = queue.SimpleQueue()
        self.problem = ""  # why the listing of output files is not stored yet
        self.working_since: float | None = None
        self._launch = launch
        self._job = Storage(launch.storage_url).job(launch.job_id)
        self._claimed = self._shut_out = False
        self._wanted: m.Published | None = None
        self._published: m.Published | None = None
        self._fenced_at = 0.0
        self._queued = 0
        self._newest = ""
        self._invalid: list[tuple[str, str]] = []
        self._tasks: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._tasks.put(self._try_publishing)
        threading.Thread(target=self._serve, name="surefoot-committer", daemon=True).start()

    @property
    def settled(self) -> bool:
        """Everything is stored, and every result has been taken."""
        published = self._shut_out or self._published is self._wanted
        return published and not self._tasks.unfinished_tasks and self.results.empty()

    def commit(self, saved: m.Saved, metrics: Sequence[MetricPoint]) -> None:
        """`metrics` are those not yet in the database, which a resume would otherwise lack."""
        self._queued += 1
        self._tasks.put(partial(self._commit, self._queued, saved, metrics))

    def publish(self, published: m.Published) -> None:
        self._wanted = published
        self._tasks.put(self._try_publishing)

    def tidy(self, failed: str) -> None:
        """Remove unfinished checkpoints up to this name. They may be what fills the disk."""
        self._tasks.put(partial(self._tidy, failed))

    def passed_over(self, restored: str, stamp: str) -> None:
        """Checkpoints between these names are invalid, and must not count among those kept."""
        self._invalid.append((restored, stamp))

    def close(self) -> None:
        self._tasks.put(None)

    def _serve(self) -> None:
        while True:
            try:
                task = self._tasks.get(timeout=_RETRY_EVERY)
            except queue.Empty:
                self._run(self._try_publishing)
                continue
            if task is None:
                return
            self._run(task)
            self._tasks.task_done()

    def _run(self, task: Callable[[], None]) -> None:
        self.working_since = time.monotonic()
        task()
        self.working_since = None

    def _may_write(self) -> bool:
        """The fence: each attempt leaves its number, and gives way to any higher one."""
        if self._shut_out:
            return False
        job, mine = self._job, f"{self._launch.attempt:05}"
        if not self._claimed:
            if not catalog.is_present(job):
                return self._shut(Unshared(job.url))
            job.write(f"attempts/{mine}", str(time.time()).encode())
            self._claimed = True
        attempts = job.names("attempts")
        if any(name.isdigit() and name > mine for name in attempts):
            return self._shut(Superseded())
        if mine not in attempts:  # writing would only fill the folder under a lost mount
            raise FileNotFoundError(f"the job's files are no longer at {job.url}")
        self._fenced_at = time.monotonic()
        return True

    def _shut(self, why: Superseded | Unshared) -> bool:
        self.results.put(why)
        self._shut_out = True
        return False

    def _try_publishing(self) -> None:
        wanted = self._wanted
        try:
            due = not self._claimed or time.monotonic() - self._fenced_at >= _FENCE_EVERY
            if (due or wanted is not self._published) and self._may_write():
                if wanted is not None and wanted is not self._published:
                    catalog.write_artifacts(self._job, wanted.artifacts)
                self._published, self.problem = wanted, ""
        except Exception as error:  # each kind of storage has errors of its own
            self.problem = f"{type(error).__name__}: {error}"

    def _commit(self, number: int, saved: m.Saved, metrics: Sequence[MetricPoint]) -> None:
        manifest = saved.manifest
        # A former leader's may be pruned already, and one with enough behind it soon would be.
        outnumbered = self._queued - number >= self._launch.spec.checkpoint.keep
        if (manifest.name < self._newest or outnumbered) and saved.asked is None:
            return
        try:
            if not self._may_write():
                return
            if missing := manifest.files.keys() - set(self._job.names(manifest.folder)):
                raise FileNotFoundError(f"the supervisor's node cannot see {', '.join(missing)}")
            rows = json.dumps([astuple(point) for point in metrics]).encode()
            file = catalog.write_file(self._job, f"{manifest.folder}/{catalog.METRICS}", rows)
            files = {**manifest.files, catalog.METRICS: file}
            manifest = manifest.model_copy(update={"files": files})
            catalog.write_manifest(self._job, manifest.folder, manifest)
        except Exception as error:
            why = f"{type(error).__name__}: {error}"
            self.results.put(m.NotSaved(why, saved.asked, manifest.name))
            return
        self._newest = max(self._newest, manifest.name)
        with suppress(Exception):  # the next checkpoint prunes again
            self._prune(manifest.name)
        self.results.put(Committed(saved))

    def _tidy(self, failed: str) -> None:
        with suppress(Exception):
            if self._may_write():
                for name in catalog.unfinished(self._job):
                    if name <= failed:
                        self._job.remove(f"checkpoints/{name}")

    def _prune(self, newest: str) -> None:
        """Later names may still be in the writing, so only earlier ones are touched."""
        job = self._job
        usable = [
            manifest
            for manifest in catalog.list_checkpoints(job)
            if not any(after < manifest.name < before for after, before in self._invalid)
        ]
        kept = usable[: self._launch.spec.checkpoint.keep]
        names = {manifest.name for manifest in kept}
        if newest not in names:  # a listing that lacks it cannot be trusted with the others
            return
        for name in job.names("checkpoints"):
            if name < newest and name not in names:
                job.remove(f"checkpoints/{name}/manifest.json")
                job.remove(f"checkpoints/{name}")
        listings = [held.artifacts for held in (self._published, self._wanted, *kept) if held]
        needed = {artifact.blob for listing in listings for artifact in listing.values()}
        for blob in job.names("blobs"):
            if blob < newest and blob not in needed:
                job.remove(f"blobs/{blob}")
