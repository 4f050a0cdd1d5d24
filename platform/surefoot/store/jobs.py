"""Job rows: reading them, and changing their state."""

import secrets
import time
from dataclasses import asdict, dataclass, fields
from typing import Any

from sqlalchemy import Connection, Row, Table, delete, func, insert, or_, select, update

from surefoot.jobs.spec import JobSpec
from surefoot.jobs.states import ACTIVE, FINISHED, NEXT, IllegalTransition, State, Wanted
from surefoot.protocol.reports import Event, WorkerInfo
from surefoot.store.columns import AnyText
from surefoot.store.records import append_records
from surefoot.store.tables import jobs, sweeps

SPEC_FORMAT = 1
_ID_LETTERS = "abcdefghjkmnpqrstuvwxyz"


class NoSuchJob(LookupError):
    pass


class AmbiguousJob(LookupError):
    pass


@dataclass(frozen=True)
class Job:
    """A row of `tables.jobs`, where the columns are explained."""

    id: str
    name: str
    priority: int
    owner: str
    spec: JobSpec
    sweep_id: str | None
    request_hash: str | None
    wanted: Wanted
    state: State
    reason: str
    created_at: float
    queued_at: float
    started_at: float | None
    finished_at: float | None
    attempt: int
    acked: int
    seconds_run: float
    timeout_from: float
    gpu_seconds: float
    step: int
    total_steps: int | None
    step_seconds: float | None
    recoveries: int
    steps_redone: int
    seconds_lost: float
    useful_workers: int | None
    digest: str | None
    error: str | None
    workers: tuple[WorkerInfo, ...]
    latest: dict[str, Any]
    event_count: int
    log_count: int
    metric_count: int

    @property
    def seconds_left(self) -> float | None:
        if self.state != State.RUNNING or not self.total_steps or not self.step:
            return None
        _, lately = self.latest.get("sys/step_seconds", (0, 0))
        pace = self.step_seconds or float(lately) or self.seconds_run / self.step
        return max(0, self.total_steps - self.step) * pace

    @classmethod
    def from_row(cls, row: Row) -> "Job":
        """From a row of `select(tables.jobs)`."""
        columns = row._mapping
        if row.spec_format != SPEC_FORMAT:
            raise RuntimeError(f"job {row.id} has spec format {row.spec_format}; upgrade Surefoot")
        values = {field.name: columns[field.name] for field in fields(cls)}
        values.update(
            spec=JobSpec.model_validate(row.spec),
            wanted=Wanted(row.wanted),
            state=State(row.state),
            workers=tuple(WorkerInfo(**worker) for worker in row.workers),
        )
        return cls(**values)


def new_job_id() -> str:
    # It starts with a letter so that no YAML reader or spreadsheet takes it for a number.
    rest = "".join(secrets.choice(_ID_LETTERS + "23456789") for _ in range(11))
    return secrets.choice(_ID_LETTERS) + rest


def create_job(
    connection: Connection,
    spec: JobSpec,
    *,
    owner: str,
    job_id: str | None = None,
    sweep_id: str | None = None,
    idempotency_key: str | None = None,
    request_hash: str | None = None,
) -> Job:
    """Queue a job. Its code must be in storage already, since it may start at once."""
    assert spec.resources.cpu is not None and spec.resources.gpu is not None
    job_id = job_id or new_job_id()
    now = time.time()
    connection.execute(
        insert(jobs).values(
            id=job_id,
            owner=owner,
            sweep_id=sweep_id,
            idempotency_key=idempotency_key,
            request_hash=request_hash,
            wanted=Wanted.RUNNING,
            state=State.QUEUED,
            reason="Waiting for the scheduler",
            created_at=now,
            queued_at=now,
            **_spec_columns(spec),
        )
    )
    each = f"{spec.resources.gpu} GPU and {spec.resources.cpu:g} CPU"
    message = f"Submitted by {owner}. Workers: {spec.workers}, each with {each}."
    data = {"state": State.QUEUED, "previous": None}
    append_records(connection, job_id, [Event(now, "state", message, data=data)])
    return get_job(connection, job_id)


def get_job(connection: Connection, job_id: str, *, lock: bool = False) -> Job:
    """With `lock`, nobody else changes the job until this write transaction ends."""
    query = select(jobs).where(jobs.c.id == job_id)
    row = connection.execute(query.with_for_update() if lock else query).first()
    if row is None:
        raise NoSuchJob(f"There is no job {job_id!r}.")
    return Job.from_row(row)


def resolve_job(connection: Connection, reference: str) -> str:
    try:
        return resolve(connection, jobs, "job", reference)
    except NoSuchJob as error:
        named = or_(sweeps.c.id == reference, sweeps.c.name == reference)
        if sweep_id := connection.scalar(select(sweeps.c.id).where(named).limit(1)):
            hint = f"That is a sweep; for its trials: surefoot sweep status {sweep_id}"
            raise NoSuchJob(f"{error} {hint}") from None
        raise


def resolve(connection: Connection, table: Table, noun: str, reference: str) -> str:
    """The id of the one row that has this id; or else this name; or else an id that starts so."""
    prefix = func.substr(table.c.id, 1, len(reference), type_=AnyText) == reference
    for match in (table.c.id == reference, table.c.name == reference, prefix) if reference else ():
        query = select(table.c.id, table.c.state).where(match).order_by(table.c.created_at.desc())
        found = connection.execute(query.limit(6)).all()
        if len(found) == 1:
            return found[0].id
        if found:
            listed = ", ".join(f"{job.id} ({job.state})" for job in found[:5])
            raise AmbiguousJob(
                f"{reference!r} matches several {noun}s; give one's id. "
                f"Newest first: {listed}{' and more' if found[5:] else ''}."
            )
    raise NoSuchJob(f"No {noun} has the name or id {reference[:200]!r}.")


def find_submission(connection: Connection, owner: str, idempotency_key: str) -> Job | None:
    query = select(jobs).where(jobs.c.owner == owner, jobs.c.idempotency_key == idempotency_key)
    row = connection.execute(query).first()
    return Job.from_row(row) if row else None


def update_job(connection: Connection, job_id: str, **columns: Any) -> None:
    """Set columns other than the state. `spec` is a JobSpec and `workers` are WorkerInfo."""
    assert "state" not in columns
    connection.execute(update(jobs).where(jobs.c.id == job_id).values(**_encoded(columns)))


def change_state(
    connection: Connection, job_id: str, state: State, reason: str, **columns: Any
) -> Job:
    """Move a job to another state, set its timestamps and any other columns, and write the event.

    A caller that decides from the job's row must read it with `lock=True` in this transaction.
    """
    job = get_job(connection, job_id, lock=True)
    if state not in NEXT[job.state]:
        raise IllegalTransition(f"A job that is {job.state} cannot become {state}.")
    now = time.time()
    implied: dict[str, Any] = {"finished_at": now if state in FINISHED else None}
    if state in ACTIVE:
        implied["started_at"] = job.started_at or now
    else:
        implied["workers"] = ()
    if state == State.QUEUED:
        implied["queued_at"] = now
    values = _encoded({**implied, **columns, "state": state, "reason": reason})
    connection.execute(update(jobs).where(jobs.c.id == job_id).values(**values))
    label = "" if reason.lower().startswith(state) else f"{state.capitalize()}: "
    message = f"{label}{reason.rstrip('.')}."
    data = {"state": state, "previous": job.state}
    step = columns.get("step", job.step)
    append_records(connection, job_id, [Event(now, "state", message, step=step, data=data)])
    return get_job(connection, job_id)


def delete_job(connection: Connection, job_id: str) -> None:
    """With its events, logs, metrics and secrets."""
    connection.execute(delete(jobs).where(jobs.c.id == job_id))


def _spec_columns(spec: JobSpec) -> dict[str, Any]:
    # Defaults are written out, so a job keeps its meaning when a later version changes one.
    return {
        "spec": spec.model_dump(mode="json"),
        "spec_format": SPEC_FORMAT,
        "name": spec.name,
        "priority": spec.priority,
    }


def _encoded(columns: dict[str, Any]) -> dict[str, Any]:
    values = dict(columns)
    if "spec" in values:
        values.update(_spec_columns(values["spec"]))
    if "workers" in values:
        values["workers"] = [asdict(worker) for worker in values["workers"]]
    return values
