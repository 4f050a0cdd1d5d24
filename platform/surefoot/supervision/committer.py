"""Commits checkpoints and output files, on a thread of its own since storage can stall."""

import json
import queue
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from surefoot.checkpoints import catalog
from surefoot.checkpoints.catalog import STATE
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
    """Another attempt has this number or a higher one, so this one must change nothing more."""

    last_attempt: int  # the highest number in the storage


@dataclass(frozen=True)
class Unshared:
    """The storage answers, but this node does not see the job in it."""

    url: str


Result = Committed | m.NotSaved | Superseded | Unshared


class Committer:
    def __init__(self, launch: Launch) -> None:
        self.results: queue.SimpleQueue[Result] = queue.SimpleQueue()
        self.problem = ""  # why the claim, or the listing of output files, is not stored yet
        self.claimed = False  # the attempt's number is its alone, so workers may write under it
        self.working_since: float | None = None
        self._launch = launch
        self._job = Storage(launch.storage_url).job(launch.job_id)
        self._token = secrets.token_hex(8)
        self._sole_claimant = self._fenced_out = False
        self._wanted: m.Published | None = None
        self._published: m.Published | None = None
        self._checked_at = 0.0
        self._written: dict[str, list[m.Saved]] = {}  # of checkpoints that some still write
        self._queued = 0
        self._newest = ""
        self._scores: dict[int, float] = {}  # by step, until its checkpoint is committed
        self._invalid: list[tuple[str, str]] = []
        self._tasks: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._tasks.put(self._try_publishing)
        threading.Thread(target=self._serve, name="surefoot-committer", daemon=True).start()

    @property
    def settled(self) -> bool:
        """Everything is stored, and every result has been taken."""
        published = self._fenced_out or self._published is self._wanted
        return published and not self._tasks.unfinished_tasks and self.results.empty()

    def commit(self, saved: m.Saved, metrics: Sequence[MetricPoint]) -> None:
        """`metrics` are the points that the database may lack; a resume records them again."""
        name = saved.manifest.name
        written = self._written[name] = [*self._written.get(name, []), saved]
        if len(written) < saved.writers:
            return
        self._written = {later: it for later, it in self._written.items() if later > name}
        self._queued += not saved.manifest.final
        self._tasks.put(partial(self._commit, self._queued, _merged(written), metrics))

    def score(self, best: m.Best) -> None:
        """It comes before the checkpoint of its step, or before any later one."""
        self._tasks.put(partial(self._score, best))

    def publish(self, published: m.Published) -> None:
        self._wanted = published
        self._tasks.put(self._try_publishing)

    def remove_unfinished(self, failed: str) -> None:
        """Remove unfinished checkpoints up to this name. They may be what fills the disk."""
        self._tasks.put(partial(self._remove_unfinished, failed))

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
        """The fence: each attempt stores its number, and stops once it sees a higher one."""
        if self._fenced_out:
            return False
        job, mine = self._job, f"{self._launch.attempt:05}"
        if not self.claimed and (refusal := self._claim(mine)):
            return self._fence_out(refusal)
        attempts = job.names("attempts")
        if later := [int(name) for name in attempts if name.isdigit() and name > mine]:
            return self._fence_out(Superseded(max(later)))
        if mine not in attempts:  # writing would only fill the folder under a lost mount
            raise FileNotFoundError(f"the job's files are no longer at {job.url}")
        self._checked_at = time.monotonic()
        return True

    def _claim(self, mine: str) -> Superseded | Unshared | None:
        """The database gives out the numbers, and one restored from a backup repeats them.

        The storage has no compare-and-swap, so each claimant writes a file of its own and then
        looks for others. Of two that do so at once, at least one sees the other.
        """
        job, claim = self._job, f"{mine}-{self._token}"
        if not catalog.is_present(job):
            return Unshared(job.url)
        if not self._sole_claimant:
            job.write(f"attempts/{claim}", b"")
            if (last := catalog.last_attempt(job, ignoring=claim)) >= self._launch.attempt:
                return Superseded(last)
            self._sole_claimant = True  # the next write may arrive, and still raise
        job.write(f"attempts/{mine}", str(time.time()).encode())
        self.claimed = True
        return None

    def _fence_out(self, why: Superseded | Unshared) -> bool:
        self.results.put(why)
        self._fenced_out = True
        return False

    def _try_publishing(self) -> None:
        wanted = self._wanted
        try:
            due = not self.claimed or time.monotonic() - self._checked_at >= _FENCE_EVERY
            if (due or wanted is not self._published) and self._may_write():
                if wanted is not None and wanted is not self._published:
                    catalog.write_artifacts(self._job, wanted.artifacts)
                self._published, self.problem = wanted, ""
        except Exception as error:  # each kind of storage has errors of its own
            self.problem = f"{type(error).__name__}: {error}"

    def _commit(self, number: int, saved: m.Saved, metrics: Sequence[MetricPoint]) -> None:
        manifest = saved.manifest
        # Skip a former leader's checkpoint, which may be pruned already, and one with `keep` newer
        # ones queued behind it, which soon would be.
        outnumbered = self._queued - number >= self._launch.spec.checkpoint.keep
        outnumbered &= manifest.step not in self._scores
        if self._launch.spec.shard is not None:  # no later one could store its loop's record
            outnumbered = False
        if (manifest.name < self._newest or outnumbered) and saved.asked is None:
            return
        try:
            if not self._may_write():
                return
            manifest = self._with_earlier_records(manifest)
            if missing := self._missing(manifest):
                raise FileNotFoundError(f"the supervisor's node cannot see {', '.join(missing)}")
            rows = json.dumps([(it.time, it.name, it.step, it.value) for it in metrics]).encode()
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
            self._choose_best()
            self._prune(manifest.name)
        self.results.put(Committed(saved))

    def _with_earlier_records(self, manifest: catalog.Manifest) -> catalog.Manifest:
        """No one worker knows all files of a record whose tensors are sharded."""
        if not manifest.unstored or (before := catalog.newest_resumable(self._job)) is None:
            return manifest
        folders = {path: path.split("/")[-2] for path in before.files if "/" in path}
        found = {
            path: before.files[path] for path, it in folders.items() if it in manifest.unstored
        }
        unstored = [it for it in manifest.unstored if it not in folders.values()]
        return manifest.model_copy(update={"files": found | manifest.files, "unstored": unstored})

    def _score(self, best: m.Best) -> None:
        self._scores[best.step] = best.value
        with suppress(Exception):  # the next checkpoint tries again
            if self._may_write():
                self._choose_best()

    def _choose_best(self) -> None:
        if not self._scores or (policy := self._launch.spec.checkpoint.keep_best) is None:
            return
        manifests = catalog.list_checkpoints(self._job)
        before = best = catalog.read_best(self._job)
        if best is not None and all(it.name != best.name for it in manifests):
            best = None
        by_step = {it.step: it for it in reversed(manifests) if not it.final}
        for step in sorted(self._scores.keys() & by_step.keys()):
            if policy.prefers(value := self._scores[step], best.value if best else None):
                best = catalog.Best(name=by_step[step].name, metric=policy.metric, value=value)
        if best is not None and best != before:
            self._job.write(catalog.BEST, best.model_dump_json().encode())
        newest = max(by_step, default=-1)
        self._scores = {step: value for step, value in self._scores.items() if step > newest}

    def _missing(self, manifest: catalog.Manifest) -> list[str]:
        job, files = self._job, manifest.files
        shared = set(job.names(catalog.SHARED)) if manifest.shared else set()
        return [
            location
            for name, file in files.items()
            if file.shared not in shared
            and not job.exists(location := file.location(manifest.folder, name))
        ]

    def _remove_unfinished(self, failed: str) -> None:
        with suppress(Exception):
            if self._may_write():
                for name in catalog.unfinished(self._job):
                    if name <= failed:
                        self._job.remove(f"checkpoints/{name}")
                listed = catalog.list_checkpoints(self._job)
                newest = listed[0].name if listed else ""
                for name in self._job.names(catalog.SHARED):
                    if newest < name.rpartition("-")[0] <= failed:
                        self._job.remove(f"{catalog.SHARED}/{name}")

    def _prune(self, newest: str) -> None:
        """Later names may still be in the writing, so only earlier ones are touched."""
        job = self._job
        usable = [
            manifest
            for manifest in catalog.list_checkpoints(job)
            if not any(after < manifest.name < before for after, before in self._invalid)
        ]
        kept = [it for it in usable if not it.final][: self._launch.spec.checkpoint.keep]
        kept += [it for it in usable[:1] if it.final]
        if self._launch.spec.checkpoint.keep_best and (best := catalog.read_best(job)):
            kept += [it for it in usable if it.name == best.name]
        names = {manifest.name for manifest in kept}
        if newest not in names:  # a listing that lacks it cannot be trusted with the others
            return
        for name in job.names("checkpoints"):
            if name < newest and name not in names:
                job.remove(f"checkpoints/{name}/manifest.json")
                job.remove(f"checkpoints/{name}")
        listings = [held.artifacts for held in (self._published, self._wanted, *kept) if held]
        needed = {
            "blobs": {artifact.blob for listing in listings for artifact in listing.values()},
            catalog.SHARED: {name for manifest in kept for name in manifest.shared},
            catalog.SPOT_CHECKS: names,
        }
        for folder, in_use in needed.items():
            for name in job.names(folder):
                if name < newest and name not in in_use:
                    job.remove(f"{folder}/{name}")


def _merged(written: list[m.Saved]) -> m.Saved:
    """The manifest of the worker that wrote the state, with the files of all."""
    first = max(written, key=lambda saved: STATE in saved.manifest.files)
    files = {name: file for saved in written for name, file in saved.manifest.files.items()}
    return replace(
        first,
        manifest=first.manifest.model_copy(update={"files": files}),
        seconds=max(saved.seconds for saved in written),
    )
