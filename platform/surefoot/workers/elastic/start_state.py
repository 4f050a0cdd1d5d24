"""What a job's first worker starts from: a checkpoint, another job's state, or nothing."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from surefoot.checkpoints import catalog
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.jobs.spec import JobSpec
from surefoot.storage import Storage
from surefoot.training.errors import TrainingError
from surefoot.workers.elastic.blobs import Blob
from surefoot.workers.synced_folder import DamagedCopy

Download = Callable[[catalog.Artifacts], dict[str, Blob]]


@dataclass(frozen=True)
class StartState:
    snapshot: Snapshot | None = None
    only: list[str] | None = None  # take just these objects, and start at step 0
    step: int = 0
    checkpoint: str | None = None
    files: dict[str, Blob] = field(default_factory=dict)  # of `run.output_dir`
    invalid: tuple[str, ...] = ()
    metrics: list[list[object]] = field(default_factory=list)


def find_start_state(
    storage: Storage, job_id: str, spec: JobSpec, download: Download
) -> StartState:
    job = storage.job(job_id)
    invalid: list[str] = []
    for found in catalog.committed(job):
        try:
            if isinstance(found, catalog.InvalidCheckpoint):
                raise found
            start = _read(job, found.folder, found, download)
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
                start, checkpoint=found.name, invalid=passed_over, metrics=json.loads(metrics)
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
    start = _read(inputs, catalog.START, catalog.read_manifest(inputs, catalog.START), download)
    if spec.start_from.only is not None:
        return StartState(start.snapshot, spec.start_from.only)
    assert start.snapshot is not None
    # The last loop is opened again even if it had ended, since the new code may make it longer.
    parts, call = start.snapshot.parts, start.snapshot.part("position")["call"]
    parts["journal"] = parts["journal"][:call]
    return start


def _half_written(job: Storage, after: str) -> tuple[str, ...]:
    names = [name for name in catalog.unfinished(job) if name > after]
    more = f", nor were {len(names) - 1} before it" if len(names) > 1 else ""
    return (f"checkpoints/{names[-1]} was never finished{more}",) if names else ()


def _read(
    holder: Storage, folder: str, manifest: catalog.Manifest, download: Download
) -> StartState:
    try:
        files = download(manifest.artifacts)
    except FileNotFoundError as error:
        raise catalog.InvalidCheckpoint(f"{folder} lacks an output file: {error}") from None
    except DamagedCopy as error:
        raise catalog.InvalidCheckpoint(f"in {folder}, {error}") from None
    return StartState(Snapshot.read(holder, folder, manifest), step=manifest.step, files=files)
