"""Pages of jobs: filtered, searched and sorted."""

import base64
import json
from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, FiniteFloat, TypeAdapter
from sqlalchemy import ColumnElement, Connection, Row, func, literal, or_, select, tuple_

from surefoot.jobs.states import ACTIVE, State
from surefoot.store.columns import AnyText
from surefoot.store.jobs import Job
from surefoot.store.tables import jobs

Sort = Literal[
    "created_at", "-created_at", "name", "-name", "owner", "-owner", "state", "-state",
    "priority", "-priority", "step", "-step", "seconds_run", "-seconds_run",
]  # fmt: skip


Version = tuple[Any, ...]  # it differs once a job has anything new to show
_VERSION = ("event_count", "log_count", "metric_count", "state", "reason", "step", "seconds_run")


def version_of(job: Job) -> Version:
    return tuple(getattr(job, name) for name in _VERSION)


def read_versions(connection: Connection, job_ids: Collection[str]) -> dict[str, Version]:
    query = select(jobs.c.id, *(jobs.c[name] for name in _VERSION)).where(jobs.c.id.in_(job_ids))
    return {job_id: tuple(version) for job_id, *version in connection.execute(query)}


class BadCursor(ValueError):
    pass


def list_jobs(
    connection: Connection,
    *,
    ids: Sequence[str] = (),
    states: Sequence[State] = (),
    owner: str | None = None,
    name: str | None = None,
    search: str | None = None,
    sort: Sort = "-created_at",
    cursor: str | None = None,
    offset: int = 0,
    limit: int = 100,
) -> tuple[list[Job], str | None, int]:
    """A page, the next page's cursor, and how many jobs match in all."""
    filters: list[ColumnElement[bool]] = []
    if ids:
        filters.append(jobs.c.id.in_(ids))
    if states:
        filters.append(jobs.c.state.in_(states))
    if owner:
        filters.append(jobs.c.owner == owner)
    if name:
        filters.append(jobs.c.name == name)
    for word in set((search or "").split()):
        searched = (jobs.c.id, jobs.c.name, jobs.c.owner)
        filters.append(or_(*(column.icontains(word, autoescape=True) for column in searched)))
    total = connection.execute(select(func.count()).select_from(jobs).where(*filters)).scalar_one()

    descending = sort.startswith("-")
    names = list(dict.fromkeys([sort.lstrip("-"), "created_at", "id"]))
    key = [_sort_key(name) for name in names]
    if cursor:
        values = _decode(cursor, sort, names)
        last = tuple_(*(literal(v, c.type) for v, c in zip(values, key, strict=True)))
        filters.append(tuple_(*key) < last if descending else tuple_(*key) > last)
    query = select(jobs, *(c.label(f"key_{at}") for at, c in enumerate(key))).where(*filters)
    query = query.order_by(*(c.desc() if descending else c for c in key))
    rows = connection.execute(query.offset(offset).limit(limit + 1)).all()
    following = None
    if len(rows) > limit:
        position = [sort, *rows[limit - 1][-len(key) :]]
        following = base64.urlsafe_b64encode(json.dumps(position).encode()).decode()
    return [Job.from_row(row) for row in rows[:limit]], following, total


def _sort_key(name: str) -> ColumnElement[Any]:
    column = jobs.c[name]
    return func.lower(column, type_=AnyText) if name in ("name", "owner") else column


def list_owners(connection: Connection) -> list[str]:
    return sorted(connection.scalars(select(jobs.c.owner).distinct()), key=str.lower)


def queued_jobs(connection: Connection) -> Sequence[Row]:
    """By priority, and then the longest in the queue first."""
    columns = (jobs.c[name] for name in ("id", "name", "owner", "priority", "reason", "spec"))
    query = select(*columns).where(jobs.c.state == State.QUEUED)
    return connection.execute(query.order_by(jobs.c.priority.desc(), jobs.c.queued_at)).all()


def count_jobs(connection: Connection) -> dict[str, int]:
    """By state."""
    query = select(jobs.c.state, func.count()).group_by(jobs.c.state)
    return dict(connection.execute(query).all())


def active_jobs(connection: Connection) -> list[Job]:
    rows = connection.execute(select(jobs).where(jobs.c.state.in_(ACTIVE)))
    return [Job.from_row(row) for row in rows]


_KEY_TYPES: dict[str, TypeAdapter[Any]] = {
    **dict.fromkeys(["created_at", "seconds_run"], TypeAdapter(FiniteFloat)),
    "priority": TypeAdapter(Annotated[int, Field(ge=-(2**31), lt=2**31)]),
    "step": TypeAdapter(Annotated[int, Field(ge=0, lt=2**63)]),
    **dict.fromkeys(["id", "name", "owner"], TypeAdapter(str)),
    "state": TypeAdapter(State),
}


def _decode(cursor: str, sort: Sort, columns: list[str]) -> list[Any]:
    try:
        made_for, *values = TypeAdapter(list[Any]).validate_json(base64.urlsafe_b64decode(cursor))
        if made_for == sort:
            return [_KEY_TYPES[c].validate_python(v) for c, v in zip(columns, values, strict=True)]
    except ValueError:
        pass
    raise BadCursor("is not the `next` of a list with this sort order")
