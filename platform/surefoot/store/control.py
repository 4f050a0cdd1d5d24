"""The controller's use of the store: the lease that makes it the only one, and its view of jobs."""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from sqlalchemy import Connection, bindparam, func, select, update

from surefoot.jobs.states import ACTIVE, State
from surefoot.protocol.reports import Request
from surefoot.store import requests
from surefoot.store.database import Database
from surefoot.store.jobs import Job
from surefoot.store.tables import jobs, lease

_OPEN = jobs.c.state.in_([State.QUEUED, *sorted(ACTIVE)])
_VERSIONS = select(jobs.c.id, jobs.c.event_count).where(_OPEN)


class LeaseLost(Exception):
    """Another controller has taken over."""


class Lease:
    """The right to act on a database's jobs. Every write checks it in the same transaction.

    Machines' clocks are never compared: a lease has lapsed when a standby controller has itself
    seen it go unrenewed for `seconds`. `server` names the home folder. A lock there keeps a
    server to one controller, so a new one takes over from its predecessor at once.
    """

    def __init__(
        self,
        database: Database,
        server: str,
        seconds: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.seconds = seconds
        self.installation = ""
        self._database, self._clock = database, clock
        self._server = f"{server}/"
        self._holder = self._server + secrets.token_hex(8)
        self._renewed_at = -float("inf")
        self._watched: tuple[tuple[Any, ...], float] | None = None

    @property
    def age(self) -> float:
        """Nobody else can hold the lease while this is under `seconds`."""
        return self._clock() - self._renewed_at

    def try_to_take(self) -> bool:
        # Forgotten if the database fails, since the holder could not have renewed it either.
        watched, self._watched = self._watched, None
        with self._database.read() as connection:
            row = connection.execute(select(lease.c.holder, lease.c.expires_at)).one()
        now = self._clock()
        if row.holder is not None and not row.holder.startswith(self._server):
            since = watched[1] if watched and watched[0] == tuple(row) else now
            if now - since < self.seconds:
                self._watched = tuple(row), since
                return False
        with self._database.write() as connection:
            unchanged = lease.c.holder.is_not_distinct_from(row.holder)
            installation = connection.scalar(
                update(lease)
                .where(unchanged, lease.c.expires_at == row.expires_at)
                .values(
                    holder=self._holder,
                    expires_at=time.time() + self.seconds,
                    installation=func.coalesce(lease.c.installation, secrets.token_hex(4)),
                )
                .returning(lease.c.installation)
            )
        if installation is None:
            return False
        self.installation, self._renewed_at = installation, now
        return True

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """A transaction that renews the lease, or raises `LeaseLost` and changes nothing."""
        now = self._clock()
        with self._database.write() as connection:
            if connection.dialect.name == "postgresql":
                # Or a holder that froze here would keep its locks, and so the lease, for ever.
                limit = "idle_in_transaction_session_timeout", f"{self.seconds * 1000:.0f}", True
                connection.execute(select(func.set_config(*limit)))
            renewal = update(lease).values(expires_at=time.time() + self.seconds)
            if not connection.execute(renewal.where(lease.c.holder == self._holder)).rowcount:
                raise LeaseLost("another server has taken over this database's jobs")
            yield connection
        self._renewed_at = now

    def release(self) -> None:
        with self._database.write() as connection:
            connection.execute(
                update(lease).where(lease.c.holder == self._holder).values(holder=None)
            )
        self._renewed_at = -float("inf")

    def explain_absence(self, reason: str) -> None:
        """Tell every open job why nothing happens, unless another server is in charge."""
        with self._database.write() as connection:
            holder = connection.scalar(select(lease.c.holder).with_for_update())
            if holder is None or holder.startswith(self._server):
                connection.execute(update(jobs).where(_OPEN).values(reason=reason))


@dataclass(frozen=True)
class Notes:
    """What the next controller must know of a job to carry on where this one left off."""

    nodes: dict[str, int] = field(default_factory=dict)  # the supervisor's last orders
    since: float = 0  # when it last started, or the controller last put it back in the queue
    requeue: str | None = None  # why it is being, or was, put back in the queue
    counted_at: float = 0  # `seconds_run` and `gpu_seconds` are counted up to this time
    losses: int = 0  # supervisors lost since the job last finished a step
    lost_at: float | None = None  # when a lost supervisor last reported, until another one trains
    timed_from: tuple[int, float] | None = None  # the `step` and `seconds_run` of `step_seconds`

    def column(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class OpenJob:
    row: Job
    notes: Notes
    requests: tuple[Request, ...] = ()


def read_job(connection: Connection, job_id: str, *, lock: bool = False) -> OpenJob | None:
    """None unless the job is queued or active."""
    query = select(jobs).where(jobs.c.id == job_id, _OPEN)
    row = connection.execute(query.with_for_update() if lock else query).first()
    if row is None:
        return None
    job = Job.from_row(row)
    return OpenJob(job, Notes(**row.notes), requests.recent(connection, job))


def read_open_jobs(connection: Connection, known: Mapping[str, OpenJob]) -> dict[str, OpenJob]:
    """Every queued or active job. Whatever a user does writes an event, so only those are read."""
    found = {}
    for job_id, event_count in connection.execute(_VERSIONS).all():
        job = known.get(job_id)
        if job is None or job.row.event_count != event_count:
            job = read_job(connection, job_id)
        if job:
            found[job_id] = job
    return found


def explain_waiting(connection: Connection, reasons: Mapping[str, str]) -> None:
    """Set the reasons of jobs that are still queued."""
    if reasons:
        queued = update(jobs).where(jobs.c.id == bindparam("job"), jobs.c.state == State.QUEUED)
        rows = [{"job": job_id, "why": reason} for job_id, reason in sorted(reasons.items())]
        connection.execute(queued.values(reason=bindparam("why")), rows)
