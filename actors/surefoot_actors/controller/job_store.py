"""The controller's writes. Each is one transaction under the lease, and reads its job afresh."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from sqlalchemy import Connection
from sqlalchemy.exc import DataError, DBAPIError, IntegrityError

from surefoot.jobs.states import ACTIVE, State
from surefoot.protocol.reports import Event, Launch, Record
from surefoot.scheduling.model import Allocation
from surefoot.scheduling.reasons import count
from surefoot.scheduling.view import ClusterView
from surefoot.settings import ServerSettings
from surefoot.store import control
from surefoot.store.control import Lease, OpenJob
from surefoot.store.database import OUTAGES, Database
from surefoot.store.jobs import change_state, update_job
from surefoot.store.records import append_records
from surefoot.store.snapshots import read_snapshot, write_snapshot
from surefoot.store.vault import UnreadableSecrets, Vault
from surefoot_actors.controller.transitions import Transition, sentences

log = logging.getLogger(__name__)


class JobStore:
    """`jobs` holds every queued or active job, as last read or written."""

    def __init__(self, database: Database, lease: Lease, settings: ServerSettings) -> None:
        self.jobs: dict[str, OpenJob] = {}
        self._database, self._lease, self._settings = database, lease, settings
        self._vault = Vault(settings.encryption_key())

    def refresh(self, *, all_rows: bool = False) -> bool:
        """Returns whether anything had changed."""
        with self._database.read() as connection:
            before, self.jobs = (
                self.jobs,
                control.read_open_jobs(connection, {} if all_rows else self.jobs),
            )
        return len(before) != len(self.jobs) or any(
            before.get(job_id) is not job for job_id, job in self.jobs.items()
        )

    def start(self, seen: OpenJob, nodes: dict[str, int]) -> Launch | None:
        """Number the job's next attempt, unless a user has changed it since it was scheduled."""
        job_id, now, launch = seen.row.id, time.time(), None
        with self._lease.write() as connection:
            job = control.read_job(connection, job_id, lock=True)
            if job is None or job.row.event_count != seen.row.event_count:
                return None
            try:
                secrets = self._vault.read(connection, job_id)
            except UnreadableSecrets as problem:
                reason = "Its secrets cannot be read"
                change_state(connection, job_id, State.FAILED, reason, error=str(problem))
            else:
                attempt, settings = job.row.attempt + 1, self._settings
                notes = replace(job.notes, nodes=nodes, since=now, counted_at=now, requeue=None)
                where = f"{count(sum(nodes.values()), 'worker')} on {count(len(nodes), 'node')}"
                columns = {"attempt": attempt, "acked": 0, "notes": notes.column()}
                change_state(connection, job_id, State.STARTING, f"Given {where}", **columns)
                launch = Launch(
                    job_id,
                    attempt,
                    job.row.spec,
                    settings.storage_url,
                    settings.cache_dir,
                    secrets,
                    step=job.row.step,
                )
                if notes.lost_at is not None:
                    launch = replace(launch, lost=(max(0, now - notes.lost_at), job.row.step))
            job = control.read_job(connection, job_id)
        self._cache(job_id, job)
        return launch

    def reallocate(self, job: OpenJob, allocation: Allocation) -> None:
        """Stored before it is ordered, so that the next controller goes on from the same orders."""
        before, after = sum(job.notes.nodes.values()), sum(allocation.nodes.values())
        if allocation.requeue:
            notes, message = replace(job.notes, requeue=allocation.reason), allocation.reason
        else:
            notes = replace(job.notes, nodes=allocation.nodes)
            change = f"now gives it {count(after, 'worker')}, not {before}"
            if before == after:
                change = "moves some of its workers to other nodes"
            message = f"The scheduler {change}. {allocation.reason}"
        data = {"workers": after, "nodes": allocation.nodes}
        event = Event(time.time(), "scheduled", message, step=job.row.step, data=data)
        self.record(
            job.row.id,
            job.row.attempt,
            lambda now: Transition(now.row.state, now.row.reason, {"notes": notes.column()}),
            [event],
        )

    def record(
        self,
        job_id: str,
        attempt: int,
        decide: Callable[[OpenJob], Transition | None],
        records: Sequence[Record] = (),
    ) -> None:
        """Store an attempt's records and its job's transition together, or neither."""
        with self._lease.write() as connection:
            job = control.read_job(connection, job_id, lock=True)
            current = job and job.row.state in ACTIVE and job.row.attempt == attempt
            if job and current and (transition := decide(job)):
                if refused := self._append(connection, job_id, records):
                    log.error("Could not store records of job %s", job_id, exc_info=refused[0])
                    lost = f"{count(len(refused), 'record')} of logs and metrics"
                    why = f"{lost} could not be stored: {type(refused[0]).__name__}."
                    append_records(connection, job_id, [Event(time.time(), "warning", why)])
                _apply(connection, job, transition)
                job = control.read_job(connection, job_id)
        self._cache(job_id, job)

    def _append(
        self, connection: Connection, job_id: str, records: Sequence[Record]
    ) -> list[Exception]:
        """Returns an error for each record that cannot be stored. It holds up no other."""
        if not records:
            return []
        try:
            with connection.begin_nested():
                cap = self._settings.max_log_bytes
                append_records(connection, job_id, records, max_log_bytes=cap)
            return []
        except Exception as error:
            of_database = isinstance(error, (DBAPIError, *OUTAGES))
            if of_database and not isinstance(error, DataError | IntegrityError):
                raise  # the supervisor keeps the batch, and sends it again
            if len(records) == 1:
                return [error]
        halves = records[: len(records) // 2], records[len(records) // 2 :]
        return [error for half in halves for error in self._append(connection, job_id, half)]

    def explain_waiting(self, allocations: Mapping[str, Allocation]) -> None:
        reasons = {}
        for job_id, allocation in allocations.items():
            job = self.jobs.get(job_id)
            if job and job.row.state == State.QUEUED and not allocation.nodes:
                # Why it was requeued no longer applies once its owner has paused and resumed it.
                put_back = job.notes.requeue if job.notes.since > job.row.queued_at else None
                reason = sentences(put_back, allocation.reason)
                if reason != job.row.reason:
                    reasons[job_id] = reason
        if reasons:
            with self._lease.write() as connection:
                control.explain_waiting(connection, reasons)
        for job_id, reason in reasons.items():
            job = self.jobs[job_id]
            self.jobs[job_id] = replace(job, row=replace(job.row, reason=reason))

    def warn_active_jobs(self, message: str) -> None:
        with self._lease.write() as connection:
            for job in control.read_open_jobs(connection, self.jobs).values():
                if job.row.state in ACTIVE:
                    append_records(connection, job.row.id, [Event(time.time(), "warning", message)])

    def last_view(self) -> ClusterView | None:
        with self._database.read() as connection:
            return read_snapshot(connection)

    def publish(self, view: ClusterView) -> None:
        with self._lease.write() as connection:
            write_snapshot(connection, view)

    def _cache(self, job_id: str, job: OpenJob | None) -> None:
        if job:
            self.jobs[job_id] = job
        else:
            self.jobs.pop(job_id, None)


def _apply(connection: Connection, job: OpenJob, transition: Transition) -> None:
    if transition.state == job.row.state:
        update_job(connection, job.row.id, reason=transition.reason, **transition.columns)
    else:
        change_state(
            connection, job.row.id, transition.state, transition.reason, **transition.columns
        )
