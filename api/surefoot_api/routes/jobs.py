"""Submitting, listing and steering jobs."""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from sqlalchemy import Connection

from surefoot.jobs.parsing import revalidate
from surefoot.jobs.states import State
from surefoot.store import deletions, jobs, listing, steering
from surefoot.store.tokens import Identity
from surefoot_api import forms, schemas
from surefoot_api.auth import Caller, OwnJob
from surefoot_api.problems import invalid, reaching_storage
from surefoot_api.routes import speedup
from surefoot_api.service import AnyJob, Served, Service
from surefoot_api.submission import submit

router = APIRouter(tags=["Jobs"])
router.include_router(speedup.router)


@router.post("/jobs", status_code=201, openapi_extra=forms.OPENAPI)
def submit_job(
    submission: forms.Submitted,
    request: Request,
    response: Response,
    service: Served,
    caller: Caller,
) -> schemas.Job:
    """Sent again with the same `Idempotency-Key`, it returns the job that the first call made."""
    job = submit(service, submission)
    response.headers["Location"] = f"{request.url.path}/{job.id}"
    return schemas.Job.of(job, caller)


@router.get("/jobs")
def list_jobs(
    service: Served,
    caller: Caller,
    ids: Annotated[tuple[str, ...], Query(alias="id", max_length=1000)] = (),
    state: Annotated[tuple[State, ...], Query()] = (),
    owner: str | None = None,
    name: str | None = None,
    search: Annotated[
        str | None, Query(max_length=1000, description="Words, each in the id, name or owner")
    ] = None,
    sort: listing.Sort = "-created_at",
    cursor: str | None = None,
    offset: schemas.Offset = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> schemas.JobPage:
    with service.database.read() as connection:
        try:
            found, following, total = listing.list_jobs(
                connection,
                ids=ids,
                states=state,
                owner=owner,
                name=name,
                search=search,
                sort=sort,
                cursor=cursor,
                offset=offset,
                limit=limit,
            )
        except listing.BadCursor as error:
            raise invalid("cursor", str(error)) from None
    items = [schemas.Job.of(job, caller) for job in found]
    return schemas.JobPage(items=items, next=following, total=total)


@router.get("/owners")
def list_owners(service: Served) -> schemas.Page[str]:
    """All who have a job."""
    with service.database.read() as connection:
        return schemas.Page(items=listing.list_owners(connection))


@router.get("/jobs/{id}")
async def get_job(job: AnyJob, caller: Caller) -> schemas.Job:
    return schemas.Job.of(job, caller)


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
        spec = revalidate(data)
        job = steering.amend(
            connection,
            job.id,
            caller.name,
            workers=spec.workers,
            priority=spec.priority,
            resources=spec.resources,
        )
    return schemas.Job.of(job, caller)


@router.delete("/jobs/{id}", status_code=204)
def delete_job(job: OwnJob, service: Served) -> None:
    """Removes a finished job for good, with its logs, metrics, checkpoints and artifacts."""
    steering.check_deletable(job)
    with reaching_storage():
        deletion = deletions.begin(service, jobs=[job.id])
    with deletion, service.database.write() as connection:
        steering.delete(connection, job.id)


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
        return schemas.Job.of(action(connection, job.id, caller.name), caller)
