"""A job's events, logs and metrics, in pages and as a stream."""

from collections.abc import AsyncIterator
from typing import Annotated, get_args

from fastapi import APIRouter, Header, HTTPException, Query, Request, Response
from fastapi.sse import EventSourceResponse, ServerSentEvent
from starlette.concurrency import run_in_threadpool

from surefoot.store.database import OUTAGES
from surefoot.store.jobs import NoSuchJob, get_job
from surefoot.store.metrics import read_metrics
from surefoot.store.records import read_events, read_logs
from surefoot_api import schemas
from surefoot_api.auth import authenticate
from surefoot_api.service import AnyJob, Served
from surefoot_api.streaming import POSITION_PATTERN, Feed, Part, StreamPosition

router = APIRouter(tags=["Events, logs and metrics"])

Cursor = Annotated[int, Query(ge=0, lt=2**63, description="Only what is numbered above this")]
Limit = Annotated[int, Query(ge=1, le=10_000)]
Search = Annotated[str | None, Query(max_length=1000, description="Text in a line, in any case")]
System = Annotated[bool, Query(description="Include Surefoot's own `sys/` series")]


@router.get("/jobs/{id}/events")
def list_events(
    job: AnyJob,
    service: Served,
    kind: Annotated[tuple[str, ...], Query(max_length=100)] = (),
    cursor: Cursor = 0,
    limit: Limit = 1000,
) -> schemas.Page[schemas.Event]:
    with service.database.read() as connection:
        rows = read_events(connection, job.id, after=cursor, limit=limit + 1, kinds=kind)
    items = [schemas.Event.model_validate(row) for row in rows[:limit]]
    return schemas.Page(items=items, next=str(items[-1].id) if rows[limit:] else None)


@router.get("/jobs/{id}/logs")
def list_logs(
    job: AnyJob,
    service: Served,
    worker: str | None = None,
    search: Search = None,
    tail: Annotated[
        int | None, Query(ge=1, le=10_000, description="Only the last so many lines that match")
    ] = None,
    before: Annotated[
        int | None, Query(ge=0, lt=2**63, description="With `tail`, to page backward")
    ] = None,
    cursor: Cursor = 0,
    limit: Limit = 1000,
) -> schemas.Page[schemas.LogLine]:
    """Oldest first. If the first line's id is above 1, earlier lines were rotated out."""
    limit = tail or limit
    with service.database.read() as connection:
        rows = read_logs(
            connection,
            job.id,
            after=cursor,
            before=before,
            limit=tail or limit + 1,
            tail=tail is not None,
            worker=worker,
            search=search,
        )
    items = [schemas.LogLine.model_validate(row) for row in rows[:limit]]
    return schemas.Page(items=items, next=str(items[-1].id) if rows[limit:] else None)


@router.get("/jobs/{id}/metrics", response_model=dict[str, schemas.MetricSeries])
def get_metrics(
    job: AnyJob,
    service: Served,
    name: Annotated[tuple[str, ...], Query(max_length=1000)] = (),
    system: System = False,
    time: bool = False,
    cursor: Cursor = 0,
) -> Response:
    """Pass the `Surefoot-Cursor` header back as `cursor` for the points written since."""
    with service.database.read() as connection:
        reached = get_job(connection, job.id).metric_count
        found = read_metrics(connection, job.id, name, system=system, after=cursor)
    body = schemas.series_json(found, time=time)
    return Response(body, headers={"Surefoot-Cursor": str(reached)}, media_type="application/json")


@router.get("/jobs/{id}/stream", response_class=EventSourceResponse)
async def stream(
    request: Request,
    job: AnyJob,
    service: Served,
    include: Annotated[tuple[Part, ...], Query()] = get_args(Part),
    worker: str | None = None,
    search: Search = None,
    system: System = False,
    cursor: Annotated[
        str, Query(pattern=POSITION_PATTERN, description="EVENT-LOG-METRIC: start after these")
    ] = "0-0-0",
    last_event_id: Annotated[str | None, Header(pattern=POSITION_PATTERN)] = None,
) -> AsyncIterator[ServerSentEvent]:
    """Messages named `job`, `events`, `logs` and `metrics`; and `end` once the job has finished."""
    position = StreamPosition.parse(last_event_id or cursor)
    feed = Feed(job.id, request.state.caller, position, frozenset(include), worker, search, system)

    def poll() -> list[ServerSentEvent]:
        authenticate(service, request.state.token)  # a stream must not outlive its token
        with service.database.read() as connection:
            return feed.poll(connection)

    while not feed.ended and not service.closing.is_set():
        if feed.caught_up:
            await service.changes.wait(job.id, feed.version)
        try:
            messages = await run_in_threadpool(poll)
        except (HTTPException, NoSuchJob, *OUTAGES):
            return  # the client reconnects, and is then told why
        for message in messages:
            yield message
