"""A user's requests for stacks and profiles. They are events, which the controller passes on."""

import time
from typing import Literal

from sqlalchemy import Connection, select

from surefoot.jobs.states import ACTIVE, IllegalTransition
from surefoot.protocol.reports import Event, Request
from surefoot.store.jobs import Job, get_job
from surefoot.store.records import append_records
from surefoot.store.tables import events

_KIND = "inspection"
_RECENT = 200  # events; a request is passed on long before so many follow it


def ask(
    connection: Connection, job_id: str, by: str, what: Literal["stack", "profile"], steps: int = 0
) -> tuple[int, list[str]]:
    """The request's number, and the workers that should answer it."""
    job = get_job(connection, job_id, lock=True)
    workers = [
        it.id for it in job.workers if it.pid and (what == "stack" or it.state == "training")
    ]
    if job.state not in ACTIVE or not workers:
        raise IllegalTransition(f"The job is {job.state}, and has no worker to take a {what} of.")
    data = {"what": what, "steps": steps, "attempt": job.attempt}
    message = f"{by} asked for a {what} of each worker."
    append_records(connection, job_id, [Event(time.time(), _KIND, message, None, job.step, data)])
    return job.event_count + 1, workers


def recent(connection: Connection, job: Job) -> tuple[Request, ...]:
    """Those that were made of its present attempt."""
    if job.state not in ACTIVE:
        return ()
    lately = events.c.job_id == job.id, events.c.id > job.event_count - _RECENT
    query = select(events.c.id, events.c.data).where(*lately, events.c.kind == _KIND)
    return tuple(
        Request(number, data["what"], data["steps"])
        for number, data in connection.execute(query.order_by(events.c.id))
        if data["attempt"] == job.attempt
    )
