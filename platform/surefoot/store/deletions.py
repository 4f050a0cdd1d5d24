"""Removing the folders of deleted jobs and sweeps, whatever fails on the way.

A mark in the storage lists the folders, then the rows are deleted, then the folders, and last the
mark. A folder goes only if it is marked and its row is gone, so a job that can still be resumed
keeps its files, and so does one that a restored database never knew.
"""

import json
import logging
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from sqlalchemy import select

from surefoot.store import marks, tables
from surefoot.store.backend import Backend

log = logging.getLogger(__name__)

_MARKS = "deletions"
_TABLES = {"sweeps": tables.sweeps, "jobs": tables.jobs}  # in the order that others lock them


def begin(
    service: Backend, *, jobs: Sequence[str], sweeps: Sequence[str] = ()
) -> AbstractContextManager[None]:
    """Mark these ids' folders, or raise the storage's error. Delete their rows in the block."""
    storage, folder = service.storage, "sweeps" if sweeps else "jobs"
    # The empty folder under a lost mount would take the mark, and have nothing to remove.
    if storage.local_path and not storage.exists(folder):
        raise FileNotFoundError(
            f"{storage.url} has no {folder}/ folder. Mount the storage again, "
            "or make that folder if its files are gone for good."
        )
    path = f"{_MARKS}/{secrets.token_hex(8)}"
    mark = {"server": service.id, "time": time.time(), "jobs": jobs, "sweeps": sweeps}
    storage.write(path, json.dumps(mark).encode())
    return _finishing(service, path, mark)


def tidy(service: Backend) -> None:
    """Finish the deletions that any server was interrupted in."""

    def finish(path: str, mark: dict[str, Any]) -> None:
        _finish(service, path, mark, request_ended=marks.abandoned(service, mark))

    marks.for_each(service, _MARKS, finish)


@contextmanager
def _finishing(service: Backend, path: str, mark: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    finally:
        try:
            _finish(service, path, mark, request_ended=True)
        except Exception as error:  # each kind of storage has errors of its own
            log.warning("Could not finish a deletion, and will try again later: %s", error)


def _finish(service: Backend, path: str, mark: dict[str, Any], *, request_ended: bool) -> None:
    # With locks, to wait for a commit that seemed to fail and is still going through.
    with service.database.write() as connection:
        remaining = {
            (kind, row_id)
            for kind, table in _TABLES.items()
            for row_id in connection.scalars(
                select(table.c.id)
                .where(table.c.id.in_(mark[kind]))
                .order_by(table.c.id)
                .with_for_update()
            )
        }
    for kind in _TABLES:
        for row_id in mark[kind]:
            if (kind, row_id) not in remaining:
                service.storage.remove(f"{kind}/{row_id}")
    if request_ended or not remaining:
        service.storage.remove(path)
