"""Folders that are being filled for a job or a sweep that is not in the database yet.

Each has a mark in the storage meanwhile, so that one whose server died can be found and removed.
A folder without a mark is never touched, whatever the database has forgotten.
"""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

from surefoot.checkpoints import catalog
from surefoot.storage import Storage
from surefoot.store import jobs, marks, sweeps
from surefoot.store.backend import Backend

Kind = Literal["jobs", "sweeps"]

_MARKS = "drafts"


@contextmanager
def drafting(service: Backend, kind: Kind, new_id: str) -> Iterator[Storage]:
    """The folder stays only if its row is in the database when the block has ended."""
    path, mark = f"{_MARKS}/{kind}-{new_id}", {"server": service.id, "time": time.time()}
    service.storage.write(path, json.dumps(mark).encode())
    try:
        yield service.storage.within(f"{kind}/{new_id}")
    finally:
        with suppress(Exception):  # the mark then stays, and `tidy` tries again
            # The database is asked, since a commit that seemed to fail may have gone through.
            if not _has_row(service, kind, new_id):
                service.storage.remove(f"{kind}/{new_id}")
            service.storage.remove(path)


def tidy(service: Backend) -> None:
    """Remove the folders that a server was killed in the middle of filling."""

    def finish(path: str, mark: dict[str, Any]) -> None:
        if marks.abandoned(service, mark):
            kind, _, new_id = path.removeprefix(f"{_MARKS}/").partition("-")
            # The mark may have outlived the commit, and the row been lost to a restore since.
            if not _has_row(service, kind, new_id) and not _has_run(service.storage, kind, new_id):
                service.storage.remove(f"{kind}/{new_id}")
            service.storage.remove(path)

    marks.for_each(service, _MARKS, finish)


def _has_row(service: Backend, kind: str, new_id: str) -> bool:
    try:
        with service.database.read() as connection:
            (jobs.get_job if kind == "jobs" else sweeps.get_sweep)(connection, new_id)
    except jobs.NoSuchJob:
        return False
    return True


def _has_run(storage: Storage, kind: str, new_id: str) -> bool:
    """Whether a supervisor has started this job, or a trial of this sweep."""
    if kind == "jobs":
        return bool(storage.job(new_id).names("attempts"))
    return any(
        job.exists(catalog.INPUTS)
        and job.read(catalog.INPUTS).decode() == f"sweeps/{new_id}"
        and job.names("attempts")
        for job in map(storage.job, storage.names("jobs"))
    )
