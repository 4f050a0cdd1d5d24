"""What a job's first worker starts from: a checkpoint, another job's state, or nothing."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from surefoot.checkpoints import catalog
from surefoot.checkpoints.snapshot import Snapshot, files_within
from surefoot.jobs.spec import JobSpec
from surefoot.storage import Storage
from surefoot.training.errors import TrainingError
from surefoot.training.sharding.on_disk import read_lazily
from surefoot.training.state.records import HELD_BYTES
from surefoot.workers.elastic.blobs import Blob
from surefoot.workers.synced_folder import DamagedCopy

Download = Callable[[catalog.Artifacts], dict[str, Blob]]


@dataclass(frozen=True)
class Stored:
    """A checkpoint, and where it lies."""

    holder: Storage
    folder: str
    manifest: catalog.Manifest
    sharded: bool  # this job is, so the weights may not fit in memory

    def read(self, within: str = "") -> Snapshot:
        size = sum(file.size for file in files_within(self.manifest, within).values())
        has_weights = within in ("", catalog.FINAL) or ("-weights-" in within and size > HELD_BYTES)
        read = read_lazily if self.sharded and has_weights else Snapshot.read
        return read(self.holder, self.folder, self.manifest, within)


@dataclass(frozen=True)
class StartState:
    snapshot: Snapshot | None = None
    only: list[str] | None = None  # take just these objects, and start at step 0
    step: int = 0
    checkpoint: str | None = None
    files: dict[str, Blob] = field(default_factory=dict)  # of `run.output_dir`
    invalid: tuple[str, ...] = ()
    metrics: list[list[object]] = field(default_factory=list)
    stored: Stored | None = None
    spot_check: str | None = None
    new_code: bool = False  # the state is another job's
    settings: str | None = None  # whose win, if the spec says
    final: Snapshot | None = None  # as that job's script left it, if that changed the weights


def find_start_state(
    storage: Storage, job_id: str, spec: JobSpec, download: Download
) -> StartState:
    job, sharded = storage.job(job_id), spec.shard is not None
    invalid: list[str] = []
    for found in catalog.committed(job):
        try:
            if isinstance(found, catalog.InvalidCheckpoint):
                raise found
            if found.final:
                continue
            start = _read(Stored(job, found.folder, found, sharded), download)
            metrics = catalog.read_file(
                job, f"{found.folder}/{catalog.METRICS}", found.files[catalog.METRICS]
            )
        except catalog.InvalidCheckpoint as problem:
            invalid.append(str(problem))
        else:
            passed_over = (*invalid, *_half_written(job, found.name))
            if invalid:
                catalog.require_present(job)
            return replace(
                start,
                checkpoint=found.name,
                invalid=passed_over,
                metrics=json.loads(metrics),
                spot_check=_spot_check(job, found.name),
            )
    catalog.require_present(job)
    if invalid:
        raise TrainingError(
            f"None of the job's checkpoints is valid: {'; '.join(invalid)}. It will not start "
            "afresh by itself: put the files back and resume it, or submit it again."
        )
    if spec.start_from is None:
        return StartState(invalid=_half_written(job, ""))
    inputs = catalog.inputs_of(storage, job_id)
    stored = Stored(inputs, catalog.START, catalog.read_manifest(inputs, catalog.START), sharded)
    start = _read(stored, download)
    final = stored.read(catalog.FINAL) if files_within(stored.manifest, catalog.FINAL) else None
    if spec.start_from.only is not None:
        return StartState(
            start.snapshot, spec.start_from.only, final=final, settings=spec.start_from.settings
        )
    return replace(start, new_code=True, final=final, settings=spec.start_from.settings)


def _spot_check(job: Storage, checkpoint: str) -> str | None:
    """The job may have ended before it was written."""
    with suppress(FileNotFoundError, ValueError):
        return json.dumps(json.loads(job.read(f"{catalog.SPOT_CHECKS}/{checkpoint}")))
    return None


def _half_written(job: Storage, after: str) -> tuple[str, ...]:
    names = [name for name in catalog.unfinished(job) if name > after]
    more = f", nor were {len(names) - 1} before it" if len(names) > 1 else ""
    return (f"checkpoints/{names[-1]} was never finished{more}",) if names else ()


def _read(stored: Stored, download: Download) -> StartState:
    folder, manifest = stored.folder, stored.manifest
    try:
        files = download(manifest.artifacts)
    except FileNotFoundError as error:
        raise catalog.InvalidCheckpoint(f"{folder} lacks an output file: {error}") from None
    except DamagedCopy as error:
        raise catalog.InvalidCheckpoint(f"in {folder}, {error}") from None
    return StartState(stored.read(), step=manifest.step, files=files, stored=stored)
