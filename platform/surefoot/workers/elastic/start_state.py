"""What a job's first worker starts from: a checkpoint, another job's state, or nothing."""

import json
from dataclasses import dataclass, field, replace

from surefoot.checkpoints import catalog
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.jobs.spec import JobSpec
from surefoot.storage import Storage
from surefoot.training.errors import TrainingError


@dataclass(frozen=True)
class StartState:
    snapshot: Snapshot | None = None
    only: list[str] | None = None  # take just these objects, and start at step 0
    step: int = 0
    checkpoint: str | None = None
    artifacts: catalog.Artifacts = field(default_factory=dict)
    invalid: tuple[str, ...] = ()
    metrics: list[list[object]] = field(default_factory=list)


def find_start_state(storage: Storage, job_id: str, spec: JobSpec) -> StartState:
    job = storage.job(job_id)
    invalid: list[str] = []
    for found in catalog.committed(job):
        try:
            if isinstance(found, catalog.InvalidCheckpoint):
                raise found
            origin = _read(job, job, found.folder, found)
            metrics = catalog.read_file(
                job, f"{found.folder}/{catalog.METRICS}", found.files[catalog.METRICS]
            )
        except catalog.InvalidCheckpoint as problem:
            invalid.append(str(problem))
        else:
            passed_over = (*invalid, *_half_written(job, found.name))
            if invalid:
                _check_present(job)
            return replace(
                origin, checkpoint=found.name, invalid=passed_over, metrics=json.loads(metrics)
            )
    _check_present(job)
    if invalid:
        raise TrainingError(
            f"None of the job's checkpoints is valid: {'; '.join(invalid)}. It will not start "
            "afresh by itself: put the files back and resume it, or submit it again."
        )
    if spec.start_from is None:
        return StartState(invalid=_half_written(job, ""))
    inputs = catalog.inputs_of(storage, job_id)
    origin = _read(job, inputs, catalog.START, catalog.read_manifest(inputs, catalog.START))
    if spec.start_from.only is not None:
        return StartState(origin.snapshot, spec.start_from.only)
    assert origin.snapshot is not None
    # The last loop is opened again even if it had ended, since the new code may make it longer.
    parts, call = origin.snapshot.parts, origin.snapshot.part("position")["call"]
    parts["journal"] = parts["journal"][:call]
    return origin


def _half_written(job: Storage, after: str) -> tuple[str, ...]:
    names = [name for name in catalog.unfinished(job) if name > after]
    more = f", nor were {len(names) - 1} before it" if len(names) > 1 else ""
    return (f"checkpoints/{names[-1]} was never finished{more}",) if names else ()


def _check_present(job: Storage) -> None:
    if not catalog.is_present(job):
        raise FileNotFoundError(f"the job's files are no longer at {job.url}")


def _read(job: Storage, holder: Storage, folder: str, manifest: catalog.Manifest) -> StartState:
    for name, artifact in manifest.artifacts.items():
        if not job.exists(artifact.location):
            raise catalog.InvalidCheckpoint(f"{folder} lacks the output file {name}")
    snapshot = Snapshot.read(holder, folder, manifest)
    return StartState(snapshot, step=manifest.step, artifacts=manifest.artifacts)
