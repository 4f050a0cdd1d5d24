"""From a submitted form to a queued job or a sweep. Whatever is refused leaves nothing behind."""

import hashlib
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import IO, Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from sqlalchemy import Connection
from sqlalchemy.exc import IntegrityError

from surefoot.checkpoints import catalog
from surefoot.checkpoints.start import copy_start
from surefoot.jobs.parsing import MAX_SPEC_BYTES, dump_spec, parse_spec, revalidate
from surefoot.jobs.spec import JobSpec, Resources
from surefoot.storage import Storage
from surefoot.store import jobs, sweeps
from surefoot.store.drafts import Kind, drafting
from surefoot.store.snapshots import read_snapshot
from surefoot_api.archives import repack
from surefoot_api.problems import invalid, reaching_storage
from surefoot_api.service import Service

MAX_SECRETS_BYTES = MAX_SPEC_BYTES


@dataclass(frozen=True)
class Submission:
    owner: str
    spec: str | bytes
    code: IO[bytes]
    filename: str
    secrets: str | bytes | None = field(repr=False)
    idempotency_key: str | None


Created = TypeVar("Created", jobs.Job, sweeps.Sweep)


def submit(service: Service, submission: Submission) -> jobs.Job:
    def create(
        connection: Connection, job_id: str, spec: JobSpec, secrets: dict[str, str], **columns: Any
    ) -> jobs.Job:
        job = jobs.create_job(connection, spec, job_id=job_id, **columns)
        service.vault.write(connection, job_id, secrets)
        return job

    spec = parse_spec(submission.spec)
    if spec.search:
        raise invalid("search", "makes this a sweep: send it to /api/v1/sweeps")
    return _accept(service, submission, spec, "jobs", jobs.find_submission, create)


def submit_sweep(service: Service, submission: Submission) -> sweeps.Sweep:
    def create(
        connection: Connection,
        sweep_id: str,
        spec: JobSpec,
        secrets: dict[str, str],
        **columns: Any,
    ) -> sweeps.Sweep:
        sealed = service.vault.seal(secrets)
        return sweeps.create_sweep(connection, sweep_id, spec, secrets=sealed, **columns)

    spec = parse_spec(submission.spec)
    if not spec.search:
        raise invalid("search", "is required for a sweep; send a single job to /api/v1/jobs")
    return _accept(service, submission, spec, "sweeps", sweeps.find_submission, create)


def _accept(
    service: Service,
    submission: Submission,
    spec: JobSpec,
    kind: Kind,
    find: Callable[[Connection, str, str], Created | None],
    create: Callable[..., Created],
) -> Created:
    def earlier(request_hash: str) -> Created | None:
        if not submission.idempotency_key:
            return None
        with service.database.read() as connection:
            made = find(connection, submission.owner, submission.idempotency_key)
        if made and made.request_hash != request_hash:
            raise invalid("Idempotency-Key", f"was used for {made.id}, with another spec or code")
        return made

    secrets = _secrets(submission.secrets, spec)
    with tempfile.TemporaryFile() as code:
        left_out = repack(
            submission.code, submission.filename, spec.command, code, service.settings
        )
        code.seek(0)
        digest = hashlib.file_digest(code, "sha256")
        digest.update(dump_spec(spec).encode())
        request_hash = digest.hexdigest()
        if made := earlier(request_hash):
            return made

        # Only now, or a log that appeared between two tries would make them differ.
        with zipfile.ZipFile(code, "a") as packed:
            packed.comment = left_out
        spec, new_id = _with_defaults(service, spec), jobs.new_job_id()
        try:
            with ExitStack() as stack:
                with reaching_storage():
                    folder = stack.enter_context(drafting(service, kind, new_id))
                    _copy_start(service, spec, folder)
                    code.seek(0)
                    with folder.create(catalog.CODE) as stored:
                        shutil.copyfileobj(code, stored)
                with service.database.write() as connection:
                    return create(
                        connection,
                        new_id,
                        spec,
                        secrets,
                        owner=submission.owner,
                        idempotency_key=submission.idempotency_key,
                        request_hash=request_hash,
                    )
        except IntegrityError:
            if made := earlier(request_hash):
                return made
            raise


def _secrets(text: str | bytes | None, spec: JobSpec) -> dict[str, str]:
    if len(text.encode() if isinstance(text, str) else text or b"") > MAX_SECRETS_BYTES:
        raise invalid("secrets", f"are larger than {MAX_SECRETS_BYTES // 1024} KiB")
    try:
        values = TypeAdapter(dict[str, str]).validate_json(text or "{}")
    except ValidationError:
        raise invalid("secrets", 'must be a JSON object such as {"HF_TOKEN": "..."}') from None
    if missing := [name for name in spec.secrets if not values.get(name)]:
        raise invalid("secrets", f"no value was sent for {', '.join(missing)}")
    if unlisted := [name[:80] for name in values if name not in spec.secrets]:
        raise invalid("secrets", f"the spec does not list {', '.join(unlisted[:10])}")
    if unusable := [name for name, value in values.items() if "\0" in value]:
        raise invalid("secrets", f"the value of {', '.join(unusable)} holds a NUL")
    return values


def _with_defaults(service: Service, spec: JobSpec) -> JobSpec:
    """With the default resources filled in, and `start_from` naming its job by id."""
    settings, start = service.settings, spec.start_from
    with service.database.read() as connection:
        view = read_snapshot(connection)
        if start:
            try:
                start = start.model_copy(update={"job": jobs.resolve_job(connection, start.job)})
            except (jobs.NoSuchJob, jobs.AmbiguousJob) as error:
                raise invalid("start_from.job", str(error)) from None
    has_gpus = any(node.gpus for node in view.nodes) if view else bool(settings.gpus)
    defaults = {
        "cpu": settings.default_cpu,
        "gpu": int(has_gpus) if settings.default_gpu is None else settings.default_gpu,
    }
    resources = Resources.model_validate(defaults | spec.resources.model_dump(exclude_none=True))
    return revalidate({**dict(spec), "resources": resources, "start_from": start})


def _copy_start(service: Service, spec: JobSpec, folder: Storage) -> None:
    if not (start := spec.start_from):
        return
    if spec.kind == "torchrun":
        raise invalid("start_from", "a torchrun job loads its own checkpoints, so it cannot use it")
    source = service.storage.job(start.job)
    try:
        manifest = copy_start(source, folder, with_artifacts=start.only is None, step=start.step)
    except catalog.InvalidCheckpoint as error:
        key = "start_from.job" if start.step is None else "start_from.step"
        raise invalid(key, f"cannot start from {start.job}: {error}") from None
    if unknown := [name for name in start.only or () if name not in manifest.objects]:
        raise invalid(
            "start_from.only",
            f"job {start.job} did not track {', '.join(unknown)}; "
            f"its checkpoint holds {', '.join(manifest.objects)}",
        )
