"""Sweep rows, and what a user can ask of a sweep.

Whatever changes a sweep or its trials raises its `version` first, which also locks its row. A
server that decided from an older version writes nothing, so any number of them may drive a sweep.
"""

import time
from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any

from sqlalchemy import Connection, Row, delete, insert, literal, select, tuple_, union, update

from surefoot.jobs.search import Search
from surefoot.jobs.spec import JobSpec
from surefoot.jobs.states import FINISHED, IllegalTransition, State, Wanted
from surefoot.store import steering
from surefoot.store.columns import AnyText
from surefoot.store.jobs import SPEC_FORMAT, NoSuchJob, delete_job, resolve
from surefoot.store.tables import jobs, sweeps, trials
from surefoot.sweeps.standing import Standing, SweepState
from surefoot.sweeps.trials import ENDED

_OPEN_JOB = jobs.c.state.in_(sorted(set(State) - FINISHED))
_OPEN_TRIAL = trials.c.state.in_(sorted(set(State) - set(ENDED)))


@dataclass(frozen=True)
class Sweep:
    id: str
    name: str
    owner: str
    spec: JobSpec
    request_hash: str | None
    state: SweepState
    reason: str
    created_at: float
    finished_at: float | None
    version: int

    @property
    def search(self) -> Search:
        assert self.spec.search
        return self.spec.search

    @classmethod
    def from_row(cls, row: Row) -> "Sweep":
        if row.spec_format != SPEC_FORMAT:
            raise RuntimeError(f"sweep {row.id} has format {row.spec_format}; upgrade Surefoot")
        values = {field.name: row._mapping[field.name] for field in fields(cls)}
        return cls(**{**values, "spec": JobSpec.model_validate(row.spec)})


def create_sweep(connection: Connection, sweep_id: str, spec: JobSpec, **columns: Any) -> Sweep:
    """Its code must be in storage already, since its first trial may start at once."""
    connection.execute(
        insert(sweeps).values(
            id=sweep_id,
            name=spec.name,
            spec=spec.model_dump(mode="json"),
            spec_format=SPEC_FORMAT,
            state="running",
            reason="Starting its first trials",
            created_at=time.time(),
            version=0,
            **columns,
        )
    )
    return get_sweep(connection, sweep_id)


def get_sweep(connection: Connection, sweep_id: str) -> Sweep:
    row = connection.execute(select(sweeps).where(sweeps.c.id == sweep_id)).first()
    if row is None:
        raise NoSuchJob(f"There is no sweep {sweep_id!r}.")
    return Sweep.from_row(row)


def resolve_sweep(connection: Connection, reference: str) -> str:
    return resolve(connection, sweeps, "sweep", reference)


def find_submission(connection: Connection, owner: str, key: str) -> Sweep | None:
    query = select(sweeps).where(sweeps.c.owner == owner, sweeps.c.idempotency_key == key)
    row = connection.execute(query).first()
    return Sweep.from_row(row) if row else None


def list_sweeps(
    connection: Connection, before: tuple[float, str] | None, limit: int, offset: int = 0
) -> list[Sweep]:
    """Newest first. `before` is the last one's `created_at` and `id`."""
    query = select(sweeps).order_by(sweeps.c.created_at.desc(), sweeps.c.id.desc()).limit(limit)
    if before:
        last = tuple_(literal(before[0]), literal(before[1], AnyText))
        query = query.where(tuple_(sweeps.c.created_at, sweeps.c.id) < last)
    return [Sweep.from_row(row) for row in connection.execute(query.offset(offset))]


def busy_sweeps(connection: Connection) -> list[str]:
    """Those that run, and those with a trial that is winding down or was resumed by hand."""
    return sorted(
        connection.scalars(
            union(
                select(sweeps.c.id).where(sweeps.c.state == "running"),
                select(trials.c.sweep_id).where(_OPEN_TRIAL),
                select(jobs.c.sweep_id).where(_OPEN_JOB, jobs.c.sweep_id.is_not(None)),
            )
        )
    )


def claim(connection: Connection, sweep_id: str, version: int | None = None) -> bool:
    """Lock a sweep for this transaction, unless it is gone or no longer at `version`."""
    query = update(sweeps).where(sweeps.c.id == sweep_id).values(version=sweeps.c.version + 1)
    if version is not None:
        query = query.where(sweeps.c.version == version)
    return bool(connection.execute(query).rowcount)


def set_standing(connection: Connection, sweep: Sweep, standing: Standing) -> None:
    """Call `claim` first, in the same transaction."""
    finished_at = None if standing.state == "running" else sweep.finished_at or time.time()
    values = {**standing._asdict(), "finished_at": finished_at}
    connection.execute(update(sweeps).where(sweeps.c.id == sweep.id).values(**values))


def cancel_trials(connection: Connection, sweep_id: str, by: str) -> None:
    for job in _locked_jobs(connection, sweep_id):
        if job.state not in FINISHED and job.wanted != Wanted.CANCELLED:
            steering.cancel(connection, job.id, by)
            connection.execute(
                update(trials).where(trials.c.job_id == job.id).values(interrupted=True)
            )


def cancel(connection: Connection, sweep_id: str, by: str) -> None:
    sweep = _claimed(connection, sweep_id)
    if sweep.state != "running":
        raise IllegalTransition(f"The sweep is not running; its state is {sweep.state}.")
    set_standing(connection, sweep, Standing("cancelled", f"Cancelled by {by}"))
    cancel_trials(connection, sweep_id, by)


def resume(connection: Connection, sweep_id: str, by: str) -> None:
    """The trials that were cancelled with it go on from their checkpoints."""
    sweep = _claimed(connection, sweep_id)
    if sweep.state != "cancelled":
        raise IllegalTransition(
            f"Only a cancelled sweep can be resumed, and the state of this one is {sweep.state}."
        )
    own = (trials.c.sweep_id == sweep_id) & trials.c.interrupted
    interrupted = set(connection.scalars(select(trials.c.job_id).where(own)))
    for job in _locked_jobs(connection, sweep_id):
        if job.id in interrupted and job.wanted == Wanted.CANCELLED:
            if job.state not in FINISHED:
                raise IllegalTransition("Its trials are still stopping; try again shortly.")
            if job.state == State.CANCELLED:
                steering.resume(connection, job.id, by)
    connection.execute(update(trials).where(own).values(interrupted=False))
    set_standing(connection, sweep, Standing("running", f"Resumed by {by}"))


def deletable_jobs(connection: Connection, sweep_id: str) -> list[str]:
    """The ids of its trials' jobs. Raises unless the sweep and all of them have finished."""
    if _claimed(connection, sweep_id).state == "running":
        raise IllegalTransition("The sweep is running; cancel it before deleting it.")
    own = _locked_jobs(connection, sweep_id)
    for job in own:
        if job.state not in FINISHED:
            raise IllegalTransition(f"Its job {job.id} is still {job.state}; let that end first.")
    return [job.id for job in own]


def delete_sweep(connection: Connection, sweep_id: str, job_ids: Collection[str]) -> None:
    """With its trials' jobs. `job_ids` are those whose files the caller will remove."""
    for job_id in deletable_jobs(connection, sweep_id):
        if job_id not in job_ids:
            raise IllegalTransition("The sweep has launched a trial meanwhile; try again.")
        delete_job(connection, job_id)
    connection.execute(delete(sweeps).where(sweeps.c.id == sweep_id))


def _claimed(connection: Connection, sweep_id: str) -> Sweep:
    claim(connection, sweep_id)
    return get_sweep(connection, sweep_id)


def _locked_jobs(connection: Connection, sweep_id: str) -> list[Row]:
    query = select(jobs.c.id, jobs.c.state, jobs.c.wanted).where(jobs.c.sweep_id == sweep_id)
    return list(connection.execute(query.order_by(jobs.c.id).with_for_update()))
