"""Folders that are being filled for a job or a sweep that is not in the database yet.

Each has a mark in the storage meanwhile, so that one whose server died can be found and removed.
A folder without a mark is never touched, whatever the database has forgotten.
"""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from surefoot.storage import Storage
from surefoot.store import jobs, sweeps
from surefoot.store.backend import Backend

Kind = Literal["jobs", "sweeps"]

_MARKS = "drafts"
_ABANDONED_AFTER = 6 * 3600  # seconds: another server may be copying a very large checkpoint


@contextmanager
def drafting(service: Backend, kind: Kind, new_id: str) -> Iterator[Storage]:
    """The folder stays only if its row is in the database when the block has ended."""
    mark = {"server": service.id, "time": time.time()}
    service.storage.write(f"{_MARKS}/{kind}-{new_id}", json.dumps(mark).encode())
    try:
        yield service.storage.within(f"{kind}/{new_id}")
    finally:
        with suppress(Exception):  # the mark then stays, and `tidy` tries again
            _settle(service, f"{kind}-{new_id}")


def tidy(service: Backend) -> None:
    for name in service.storage.names(_MARKS):
        if name.endswith(".part"):  # a mark that is being written
            continue
        with suppress(FileNotFoundError):
            mark = json.loads(service.storage.read(f"{_MARKS}/{name}"))
            before_restart = mark["server"] == service.id and mark["time"] < service.started
            if before_restart or time.time() - mark["time"] > _ABANDONED_AFTER:
                _settle(service, name)


def _settle(service: Backend, name: str) -> None:
    """The database is asked, since a commit that seemed to fail may have gone through."""
    kind, _, new_id = name.partition("-")
    try:
        with service.database.read() as connection:
            (jobs.get_job if kind == "jobs" else sweeps.get_sweep)(connection, new_id)
    except jobs.NoSuchJob:
        service.storage.remove(f"{kind}/{new_id}")
    service.storage.remove(f"{_MARKS}/{name}")
