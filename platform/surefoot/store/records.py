"""A job's events and log lines, each numbered from 1 in the order they were stored."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from sqlalchemy import Connection, Row, case, delete, func, insert, select, update

from surefoot.jobs.states import ACTIVE
from surefoot.protocol.reports import Event, LogLine, MediaItem, MetricPoint, Record
from surefoot.settings import DEFAULT_LOG_BYTES
from surefoot.store.columns import AnyText, storable
from surefoot.store.media import write_media
from surefoot.store.metrics import latest_values, undo_points, write_points
from surefoot.store.tables import events, jobs, logs

MAX_LINE = 16_384  # characters; only a backstop, since workers split lines at half of this
_LINE_OVERHEAD = 64  # about what a row costs, so that empty lines count toward the cap too
_COLOUR_CODE = r"\x1b\[[0-9;?]*[A-Za-z]"


def append_records(
    connection: Connection,
    job_id: str,
    records: Sequence[Record],
    *,
    max_log_bytes: int = DEFAULT_LOG_BYTES,
) -> None:
    """Store a batch in the caller's write transaction, dropping the oldest lines past the cap."""
    start = 0
    for at, record in enumerate(records):
        if isinstance(record, Event) and record.kind == "rollback":
            _append(connection, job_id, records[start : at + 1], max_log_bytes)
            _roll_back(connection, job_id, record)
            start = at + 1
    _append(connection, job_id, records[start:], max_log_bytes)


def _roll_back(connection: Connection, job_id: str, event: Event) -> None:
    own = jobs.c.id == job_id
    changes: dict[str, Any] = {"steps_redone": jobs.c.steps_redone + event.data["steps"]}
    if (step := event.data.get("to")) is not None:
        job = connection.execute(select(jobs.c.event_count, jobs.c.latest).where(own)).one()
        changes["latest"] = undo_points(connection, job_id, step, job.event_count, job.latest)
    connection.execute(update(jobs).where(own).values(**changes))


def _append(
    connection: Connection, job_id: str, records: Sequence[Record], max_log_bytes: int
) -> None:
    if not records:
        return
    counters = select(
        jobs.c.event_count, jobs.c.log_count, jobs.c.log_bytes, jobs.c.metric_count, jobs.c.latest
    )
    job = connection.execute(counters.where(jobs.c.id == job_id).with_for_update()).one()
    happened = [record for record in records if isinstance(record, Event)]
    lines = [record for record in records if isinstance(record, LogLine)]
    points = [record for record in records if isinstance(record, MetricPoint)]
    changes: dict[str, Any] = {}
    if happened:
        numbered = enumerate(happened, start=job.event_count + 1)
        rows = [{"job_id": job_id, "id": number, **asdict(event)} for number, event in numbered]
        connection.execute(insert(events), rows)
        changes["event_count"] = job.event_count + len(happened)
    if stalls := [it.data.get("seconds", 0) for it in happened if it.kind == "recovered"]:
        changes["recoveries"] = jobs.c.recoveries + len(stalls)
        changes["seconds_lost"] = jobs.c.seconds_lost + sum(stalls)
    if lines:
        changes["log_bytes"] = _write_lines(connection, job_id, job, lines, max_log_bytes)
        changes["log_count"] = job.log_count + len(lines)
    if points:
        write_points(connection, job_id, points, after=job.metric_count)
        changes["metric_count"] = job.metric_count + len(points)
        changes["latest"] = latest_values(job.latest, points)
    if items := [record for record in records if isinstance(record, MediaItem)]:
        write_media(connection, job_id, items)
    if changes:
        connection.execute(update(jobs).where(jobs.c.id == job_id).values(**changes))


def _write_lines(
    connection: Connection, job_id: str, job: Row, lines: list[LogLine], cap: int
) -> int:
    position: int = job.log_bytes
    rows: list[dict[str, Any]] = []
    for number, line in enumerate(lines, start=job.log_count + 1):
        text = storable(line.text[:MAX_LINE])
        if len(line.text) > MAX_LINE:
            text += f" [{len(line.text) - MAX_LINE} more characters were cut]"
        position += len(text.encode()) + _LINE_OVERHEAD
        row = {"id": number, "position": position, "time": line.time, "worker": line.worker}
        rows.append({"job_id": job_id, "text": text, **row})
    connection.execute(insert(logs), rows)
    if position > cap:
        own = logs.c.job_id == job_id
        kept = select(logs.c.id).where(own, logs.c.position > position - cap).order_by(logs.c.id)
        connection.execute(delete(logs).where(own, logs.c.id < connection.scalar(kept.limit(1))))
    return position


def read_events(
    connection: Connection,
    job_id: str,
    *,
    after: int = 0,
    limit: int = 1000,
    kinds: Sequence[str] = (),
) -> Sequence[Row]:
    query = select(events).where(events.c.job_id == job_id, events.c.id > after)
    if kinds:
        query = query.where(events.c.kind.in_(kinds))
    return connection.execute(query.order_by(events.c.id).limit(limit)).all()


def count_events(connection: Connection, kinds: Sequence[str]) -> dict[tuple[str, str], int]:
    """Of the active jobs, by job id and kind."""
    active = select(jobs.c.id).where(jobs.c.state.in_(ACTIVE))
    key = events.c.job_id, events.c.kind
    query = select(*key, func.count()).where(key[0].in_(active), key[1].in_(kinds)).group_by(*key)
    return {(job_id, kind): count for job_id, kind, count in connection.execute(query)}


def read_logs(
    connection: Connection,
    job_id: str,
    *,
    after: int = 0,
    before: int | None = None,
    limit: int = 1000,
    tail: bool = False,
    worker: str | None = None,
    search: str | None = None,
) -> Sequence[Row]:
    """The first `limit` matching lines, or with `tail` the last. Either way, oldest first."""
    query = select(logs).where(logs.c.job_id == job_id, logs.c.id > after)
    if before is not None:
        query = query.where(logs.c.id < before)
    if worker:
        query = query.where(logs.c.worker == worker)
    if search:
        plain = func.regexp_replace(logs.c.text, _COLOUR_CODE, "", "g", type_=AnyText)
        shown = case((logs.c.text.contains("\x1b"), plain), else_=logs.c.text)
        query = query.where(shown.icontains(search, autoescape=True))
    query = query.order_by(logs.c.id.desc() if tail else logs.c.id).limit(limit)
    rows = connection.execute(query).all()
    return rows[::-1] if tail else rows
