"""The text, images and histograms that a job has logged."""

from collections.abc import Sequence

from sqlalchemy import Connection, Row, delete, func, insert, select

from surefoot.protocol.reports import MediaItem
from surefoot.store.columns import storable
from surefoot.store.tables import media

MOST_BYTES = 256 << 20  # of one job; the oldest go first
_OVERHEAD = 1024  # so that short texts count too


def write_media(connection: Connection, job_id: str, items: Sequence[MediaItem]) -> None:
    """Under the lock on the job's row. An item replaces an earlier one of its name and step."""
    own = media.c.job_id == job_id
    position = connection.scalar(select(func.max(media.c.position)).where(own)) or 0
    for item in items:
        position, name = position + len(item.data) + _OVERHEAD, storable(item.name)
        connection.execute(
            delete(media).where(own, media.c.name == name, media.c.step == item.step)
        )
        row = vars(item) | {"job_id": job_id, "name": name, "position": position}
        connection.execute(insert(media).values(row))
    connection.execute(delete(media).where(own, media.c.position <= position - MOST_BYTES))


def list_media(connection: Connection, job_id: str) -> dict[str, list[Row]]:
    """By name, each item's step, kind and position, in the order of their steps."""
    columns = select(media.c.name, media.c.step, media.c.kind, media.c.position)
    found: dict[str, list[Row]] = {}
    for row in connection.execute(columns.where(media.c.job_id == job_id).order_by(media.c.step)):
        found.setdefault(row.name, []).append(row)
    return dict(sorted(found.items()))


def read_media(connection: Connection, job_id: str, name: str, step: int) -> MediaItem | None:
    columns = select(media.c.time, media.c.name, media.c.step, media.c.kind, media.c.data)
    query = columns.where(media.c.job_id == job_id, media.c.name == name, media.c.step == step)
    row = connection.execute(query).first()
    return None if row is None else MediaItem(*row)
