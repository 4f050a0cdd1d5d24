"""Metric points, packed by the block of steps they fall in.

A row per point would take seconds to read at a million points, and SQLite would turn NaN into
NULL. Each point carries the number of the write that set it, so a reader that remembers the job's
`metric_count` can later ask for just the points that were added or overwritten since.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection, delete, func, insert, select
from sqlalchemy.dialects import postgresql, sqlite

from surefoot.protocol.reports import MetricPoint
from surefoot.store.columns import storable
from surefoot.store.tables import metrics, undone_metrics

SYSTEM_PREFIX = "sys/"
MAX_NAME = 256  # characters; PostgreSQL cannot index a key of any length
MAX_LATEST = 64
_HELD_OUT = re.compile(r"val|test|dev")

# These two are part of the database's format.
BLOCK_STEPS = 256
POINT = np.dtype([("step", "<i8"), ("value", "<f8"), ("time", "<f8"), ("number", "<i8")])

Series = NDArray[np.void]  # of POINT, ordered by step


def write_points(
    connection: Connection, job_id: str, points: Sequence[MetricPoint], *, after: int
) -> None:
    """For `append_records`, which holds the job's lock and advances its count."""
    blocks: defaultdict[tuple[str, int], list[Any]] = defaultdict(list)
    for number, point in enumerate(points, start=after + 1):
        key = _stored_name(point.name), point.step // BLOCK_STEPS
        blocks[key].append((point.step, point.value, point.time, number))
    stored = _read_blocks(connection, job_id, list(blocks))
    rows = []
    for (name, block), new in blocks.items():
        both = stored.get((name, block), b"") + np.array(new, POINT).tobytes()
        merged = np.frombuffer(both, POINT)
        if (np.diff(merged["step"]) <= 0).any():
            newest_first = merged[::-1]
            merged = newest_first[np.unique(newest_first["step"], return_index=True)[1]]
        rows.append(_row(job_id, name, block, merged))
    dialect: Any = sqlite if connection.dialect.name == "sqlite" else postgresql
    upsert = dialect.insert(metrics)
    replaced = {key: upsert.excluded[key] for key in ("first_number", "last_number", "points")}
    connection.execute(
        upsert.on_conflict_do_update(index_elements=metrics.primary_key, set_=replaced), rows
    )


def latest_values(latest: dict[str, Any], points: Sequence[MetricPoint]) -> dict[str, Any]:
    """The last `[step, value]` written to each of a job's first few metrics, for lists of jobs."""
    latest = dict(latest)
    for point in points:
        name = _stored_name(point.name)
        if name in latest or len(latest) < _room_for(name):
            latest[name] = [point.step, point.value]
    return latest


@lru_cache(maxsize=1 << 14)
def _room_for(name: str) -> int:
    """A script with many metrics must not crowd out those that a list of jobs shows."""
    if name == "loss":
        return 4 * MAX_LATEST
    if name.startswith(SYSTEM_PREFIX):
        return 3 * MAX_LATEST
    return 2 * MAX_LATEST if "loss" in name.lower() else MAX_LATEST


def loss_name(names: Iterable[str]) -> str | None:
    """The metric that stands for a job's loss: `loss`, or else one such as `train/loss`."""
    losses = [name for name in names if "loss" in name.lower()]
    return min(losses, key=lambda it: (bool(_HELD_OUT.search(it.lower())), len(it)), default=None)


def undo_points(
    connection: Connection, job_id: str, step: int, event_id: int, latest: dict[str, Any]
) -> dict[str, Any]:
    """Set aside the points after this step. Returns `latest` as it was then."""
    own, first = metrics.c.job_id == job_id, step // BLOCK_STEPS
    later = select(metrics.c.name, metrics.c.points).where(own, metrics.c.block >= first)
    parts = defaultdict(list)
    for name, points in connection.execute(later.order_by(metrics.c.block)):
        parts[name].append(points)
    connection.execute(delete(metrics).where(own, metrics.c.block >= first))
    kept, undone = [], []
    for name, blocks in parts.items():
        series = np.frombuffer(b"".join(blocks), POINT)
        before, after = np.split(series, [np.count_nonzero(series["step"] <= step)])
        if len(before):
            kept.append(_row(job_id, name, first, before))
        if len(after):
            key = {"job_id": job_id, "name": name, "event_id": event_id}
            undone.append({**key, "points": after.tobytes()})
    for table, rows in ((metrics, kept), (undone_metrics, undone)):
        if rows:
            connection.execute(insert(table), rows)
    then = dict(latest)
    for name in [name for name, (at, _) in latest.items() if at > step]:
        if len(series := read_series(connection, job_id, name, first_step=step)):
            then[name] = list(series[["step", "value"]][-1].tolist())
        else:
            del then[name]
    return then


def read_undone(connection: Connection, job_id: str, name: str, most: int) -> list[Series]:
    """What each of the last rollbacks took from a series, oldest first."""
    own = undone_metrics.c.job_id == job_id, undone_metrics.c.name == name
    query = select(undone_metrics.c.points).where(*own).order_by(undone_metrics.c.event_id.desc())
    return [np.frombuffer(points, POINT) for points in connection.scalars(query.limit(most))][::-1]


def read_metrics(
    connection: Connection,
    job_id: str,
    names: Sequence[str] = (),
    *,
    system: bool = False,
    after: int = 0,
    upto: int | None = None,
) -> dict[str, Series]:
    """Points whose write numbers are in `(after, upto]`.

    Without `names`, all series; Surefoot's own are among them only with `system`.
    """
    query = select(metrics.c.name, metrics.c.block, metrics.c.points)
    query = query.where(metrics.c.job_id == job_id)
    if names:
        query = query.where(metrics.c.name.in_(names))
    elif not system:
        query = query.where(func.substr(metrics.c.name, 1, len(SYSTEM_PREFIX)) != SYSTEM_PREFIX)
    if after:
        query = query.where(metrics.c.last_number > after)
    if upto is not None:
        query = query.where(metrics.c.first_number <= upto)
    blocks = defaultdict(list)
    for name, _, points in sorted(connection.execute(query)):
        blocks[name].append(points)
    found = {}
    for name, parts in blocks.items():
        series = np.frombuffer(b"".join(parts), POINT)
        if after or upto is not None:
            numbers = series["number"]
            series = series[(numbers > after) & (numbers <= (np.inf if upto is None else upto))]
        if len(series):
            found[name] = series
    return found


def read_series(
    connection: Connection,
    job_id: str,
    name: str,
    first_step: float | None = None,
    last_step: float | None = None,
) -> Series:
    """One series. Given a range of steps: at least those, and the nearest point on each side."""
    own = metrics.c.job_id == job_id, metrics.c.name == name
    block = metrics.c.block
    query = select(metrics.c.points).where(*own).order_by(block)
    if first_step is not None:
        first = int(first_step // BLOCK_STEPS)
        before = connection.scalar(select(func.max(block)).where(*own, block < first))
        query = query if before is None else query.where(block >= before)
    if last_step is not None:
        last = int(last_step // BLOCK_STEPS)
        beyond = connection.scalar(select(func.min(block)).where(*own, block > last))
        query = query if beyond is None else query.where(block <= beyond)
    return np.frombuffer(b"".join(connection.scalars(query).all()), POINT)


def metric_names(connection: Connection, job_id: str) -> list[str]:
    query = select(metrics.c.name).where(metrics.c.job_id == job_id).distinct()
    return sorted(connection.scalars(query))


@lru_cache(maxsize=1 << 14)
def _stored_name(name: str) -> str:
    return storable(name[:MAX_NAME])


def _row(job_id: str, name: str, block: int, points: Series) -> dict[str, Any]:
    return {
        "job_id": job_id,
        "name": name,
        "block": block,
        "first_number": int(points["number"].min()),
        "last_number": int(points["number"].max()),
        "points": points.tobytes(),
    }


def _read_blocks(
    connection: Connection, job_id: str, keys: list[tuple[str, int]]
) -> dict[tuple[str, int], bytes]:
    found = {}
    for start in range(0, len(keys), 500):  # a statement takes only so many parameters
        some = keys[start : start + 500]
        query = select(metrics.c.name, metrics.c.block, metrics.c.points).where(
            metrics.c.job_id == job_id,
            metrics.c.name.in_({name for name, _ in some}),
            metrics.c.block.in_({block for _, block in some}),
        )
        found.update({(name, block): points for name, block, points in connection.execute(query)})
    return found
