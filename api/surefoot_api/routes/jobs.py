"""Submitting, listing and steering jobs."""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Header, HTTPException, Query, Request, Response
from sqlalchemy import Connection
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile
from starlette.requests import ClientDisconnect

from surefoot.jobs.parsing import MAX_SPEC_BYTES, validate_spec
from surefoot.jobs.states import State
from surefoot.store import jobs, listing, steering
from surefoot.store.tokens import Identity
from surefoot_api import schemas
from surefoot_api.auth import Caller, OwnJob
from surefoot_api.problems import invalid, reaching_storage
from surefoot_api.service import AnyJob, Served, Service
from surefoot_api.submission import Submission, submit

router = APIRouter(tags=["Jobs"])

# The form is read by hand, because `spec` may come as a file or as text.
_FIELDS = {
    "spec": {"type": "string", "description": "YAML or JSON, as a file or as text"},
    "code": {"type": "string", "format": "binary", "description": "One .py file or a .zip"},
    "secrets": {"type": "string", "description": "A JSON object with a value for each secret"},
}
_FORM = {"schema": {"type": "object", "required": ["spec", "code"], "properties": _FIELDS}}


@router.post(
    "/jobs",
    status_code=201,
    openapi_extra={"requestBody": {"required": True, "content": {"multipart/form-data": _FORM}}},
)
async def submit_job(
    request: Request,
    response: Response,
    service: Served,
    caller: Caller,
    idempotency_key: Annotated[str | None, Header(max_length=200)] = None,
) -> schemas.Job:
    """Sent again with the same `Idempotency-Key`, it returns the job that the first call made."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(415, "Send a form, as in: curl -F spec=@job.yaml -F code=@train.py")
    try:
        async with request.form(max_files=8, max_fields=8) as form:
            submission = await _read(form, caller, idempotency_key or None)
            job = await run_in_threadpool(submit, service, submission)
    except ClientDisconnect:
        raise HTTPException(400, "The upload was cut short.") from None
    response.headers["Location"] = f"{request.url.path}/{job.id}"
    return schemas.Job.of(job)


async def _read(form: FormData, caller: Identity, key: str | None) -> Submission:
    for name in form:
        if name not in _FIELDS:
            raise invalid(name[:80], "unknown field; the form takes spec, code and secrets")
        if len(form.getlist(name)) > 1:
            raise invalid(name, "is given twice; send several files as one zip")

    async def text(name: str) -> str | bytes | None:
        part = form.get(name)
        return await part.read(MAX_SPEC_BYTES + 1) if isinstance(part, UploadFile) else part

    spec, code = await text("spec"), form.get("code")
    if spec is None:
        raise invalid("spec", "is required")
    if not isinstance(code, UploadFile):
        raise invalid("code", "is required, as a file: curl -F code=@train.py")
    return Submission(caller.name, spec, code.file, code.filename or "", await text("secrets"), key)


@router.get("/jobs")
def list_jobs(
    service: Served,
    state: Annotated[tuple[State, ...], Query()] = (),
    owner: str | None = None,
    name: str | None = None,
    search: Annotated[
        str | None, Query(max_length=1000, description="Part of an id, name or owner")
    ] = None,
    sort: listing.Sort = "-created_at",
    cursor: str | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> schemas.JobPage:
    with service.database.read() as connection:
        try:
            found, following, total = listing.list_jobs(
                connection,
                states=state,
                owner=owner,
                name=name,
                search=search,
                sort=sort,
                cursor=cursor,
                limit=limit,
            )
        except listing.BadCursor as error:
            raise invalid("cursor", str(error)) from None
    items = [schemas.Job.of(job) for job in found]
    return schemas.JobPage(items=items, next=following, total=total)


@router.get("/jobs/{id}")
async def get_job(job: AnyJob) -> schemas.Job:
    return schemas.Job.of(job)


@router.patch("/jobs/{id}")
def change_job(
    change: schemas.JobChange, job: OwnJob, service: Served, caller: Caller
) -> schemas.Job:
    """A running job follows a change of `workers` at a step boundary."""
    with service.database.write() as connection:
        data: dict[str, Any] = jobs.get_job(connection, job.id, lock=True).spec.model_dump()
        for key, value in change:
            if value is not None:
                is_section = isinstance(value, dict) and isinstance(data[key], dict)
                data[key] = data[key] | value if is_section else value
        spec = validate_spec(data)
        job = steering.amend(
            connection,
            job.id,
            caller.name,
            workers=spec.workers,
            priority=spec.priority,
            resources=spec.resources,
        )
    return schemas.Job.of(job)


@router.delete("/jobs/{id}", status_code=204)
def delete_job(job: OwnJob, service: Served) -> None:
    """Removes a finished job for good, with its logs, metrics, checkpoints and artifacts."""
    # The row goes first: with the files gone first, the job could still be resumed without them.
    with service.database.write() as connection:
        steering.delete(connection, job.id)
    with reaching_storage():
        service.storage.job(job.id).remove()


@router.post("/jobs/{id}/pause")
def pause_job(job: OwnJob, service: Served, caller: Caller) -> schemas.Job:
    """A running job stays `running`, with `wanted` set, until its checkpoint is saved."""
    return _steer(steering.pause, job, service, caller)


@router.post("/jobs/{id}/resume")
def resume_job(job: OwnJob, service: Served, caller: Caller) -> schemas.Job:
    """Queues a paused, failed or cancelled job, to go on from its newest checkpoint."""
    return _steer(steering.resume, job, service, caller)


@router.post("/jobs/{id}/cancel")
def cancel_job(job: OwnJob, service: Served, caller: Caller) -> schemas.Job:
    """A running job stays `running`, with `wanted` set, until its workers are gone."""
    return _steer(steering.cancel, job, service, caller)


def _steer(
    action: Callable[[Connection, str, str], jobs.Job],
    job: jobs.Job,
    service: Service,
    caller: Identity,
) -> schemas.Job:
    with service.database.write() as connection:
        return schemas.Job.of(action(connection, job.id, caller.name))
