"""What a user can ask of an existing job.

For an active job the request is only stored, and the controller carries it out. Any other job
changes at once. The controller starts a job under the same row lock, so one of the two goes first.
"""

import time
from typing import Any

from sqlalchemy import Connection

from surefoot.jobs.methods import conflict
from surefoot.jobs.spec import Resources, Workers
from surefoot.jobs.states import ACTIVE, FINISHED, IllegalTransition, State, Wanted
from surefoot.protocol.reports import Event
from surefoot.store.jobs import Job, change_state, delete_job, get_job, update_job
from surefoot.store.records import append_records


def pause(connection: Connection, job_id: str, by: str) -> Job:
    job = get_job(connection, job_id, lock=True)
    if job.state in ACTIVE and job.wanted != Wanted.CANCELLED:
        return _request(connection, job, Wanted.PAUSED, f"{by} asked to pause the job.")
    if job.state != State.QUEUED:
        raise _refusal(job, "paused")
    return change_state(connection, job_id, State.PAUSED, f"Paused by {by}", wanted=Wanted.PAUSED)


def cancel(connection: Connection, job_id: str, by: str) -> Job:
    job = get_job(connection, job_id, lock=True)
    if job.state in ACTIVE:
        return _request(connection, job, Wanted.CANCELLED, f"{by} asked to cancel the job.")
    if job.state in FINISHED:
        raise _refusal(job, "cancelled")
    reason = f"Cancelled by {by}"
    return change_state(connection, job_id, State.CANCELLED, reason, wanted=Wanted.CANCELLED)


def resume(connection: Connection, job_id: str, by: str) -> Job:
    job = get_job(connection, job_id, lock=True)
    if job.state in ACTIVE and job.wanted == Wanted.PAUSED:
        return _request(connection, job, Wanted.RUNNING, f"{by} took back the request to pause.")
    if job.state not in (State.PAUSED, State.FAILED, State.CANCELLED):
        raise _refusal(job, "resumed")
    return change_state(
        connection,
        job_id,
        State.QUEUED,
        f"Resumed by {by}",
        wanted=Wanted.RUNNING,
        error=None,
        # A job that ran out of time would otherwise do so again at once.
        timeout_from=job.seconds_run if job.state in FINISHED else job.timeout_from,
    )


def amend(
    connection: Connection,
    job_id: str,
    by: str,
    *,
    workers: Workers | None = None,
    priority: int | None = None,
    resources: Resources | None = None,
) -> Job:
    """Of `resources`, only the fields that were given change."""
    job = get_job(connection, job_id, lock=True)
    if job.state == State.SUCCEEDED:
        raise _refusal(job, "changed")
    if resources is not None:
        given = resources.model_dump(exclude_unset=True)
        given = {k: v for k, v in given.items() if v is not None or k == "accelerator"}
        resources = job.spec.resources.model_copy(update=given)
    asked: dict[str, Any] = {"workers": workers, "priority": priority, "resources": resources}
    changes = {k: v for k, v in asked.items() if v is not None and v != getattr(job.spec, k)}
    if "resources" in changes and job.state in ACTIVE:
        raise IllegalTransition("A job's resources cannot change while it runs; pause it first.")
    if not changes:
        return job
    spec = job.spec.model_copy(update=changes)
    if why := conflict("workers_per_node", spec.workers_per_node, vars(spec)):
        raise IllegalTransition(f"The job's workers_per_node {why}.")
    update_job(connection, job_id, spec=spec)
    message = f"{by} set {' and '.join(f'{key} to {value}' for key, value in changes.items())}."
    data = spec.model_dump(mode="json", include=set(changes))
    event = Event(time.time(), "changed", message, step=job.step, data=data)
    append_records(connection, job_id, [event])
    return get_job(connection, job_id)


def check_deletable(job: Job) -> None:
    if job.state not in FINISHED:
        raise IllegalTransition(f"The job is {job.state}; cancel it before deleting it.")


def delete(connection: Connection, job_id: str) -> None:
    check_deletable(get_job(connection, job_id, lock=True))
    delete_job(connection, job_id)


def _request(connection: Connection, job: Job, wanted: Wanted, message: str) -> Job:
    if job.wanted != wanted:
        update_job(connection, job.id, wanted=wanted)
        event = Event(time.time(), "requested", message, step=job.step, data={"wanted": wanted})
        append_records(connection, job.id, [event])
    return get_job(connection, job.id)


def _refusal(job: Job, done: str) -> IllegalTransition:
    if job.state in ACTIVE and job.wanted == Wanted.CANCELLED:
        return IllegalTransition(f"The job is being cancelled, so it cannot be {done} now.")
    if job.state == done:
        return IllegalTransition(f"The job is already {done}.")
    verb = "has" if job.state in (State.SUCCEEDED, State.FAILED) else "is"
    return IllegalTransition(f"The job {verb} {job.state}, so it cannot be {done}.")
