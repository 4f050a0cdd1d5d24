"""A sweep's trials, and keeping them in step with their jobs."""

from dataclasses import fields, replace
from typing import Any

from sqlalchemy import Connection, func, insert, select, update

from surefoot.jobs.search import with_values
from surefoot.jobs.states import FINISHED, State, Wanted
from surefoot.store import steering
from surefoot.store.jobs import create_job, get_job
from surefoot.store.metrics import read_metrics
from surefoot.store.sweeps import Sweep, claim, get_sweep
from surefoot.store.tables import events, jobs, secrets, sweeps, trials
from surefoot.sweeps.trials import Trial, extended

_FIELDS = [field.name for field in fields(Trial)]


def read_trials(connection: Connection, sweep_id: str, *, curves: bool = False) -> list[Trial]:
    """By number, as last saved."""
    columns = [trials.c[name] for name in _FIELDS if curves or name != "curve"]
    query = select(*columns).where(trials.c.sweep_id == sweep_id).order_by(trials.c.number)
    found = []
    for row in connection.execute(query).mappings():
        values = dict(row)  # in JSON, NaN is text
        values["value"] = None if row["value"] is None else float(row["value"])
        values["curve"] = tuple((step, float(value)) for step, value in row.get("curve", ()))
        found.append(Trial(**values))
    return found


def unread_params(connection: Connection, job_id: str) -> list[str]:
    """Those that the script had not read when it ended."""
    own = events.c.job_id == job_id, events.c.kind == "params_unread"
    data = connection.scalar(select(events.c.data).where(*own).order_by(events.c.id.desc()))
    return data["names"] if data else []


def observe(connection: Connection, sweep: Sweep) -> tuple[list[Trial], list[Trial]]:
    """The trials as saved, and as their jobs are now. Unchanged ones are the same objects.

    They come with their curves only if some job has logged something since.
    """
    columns = ("id", "state", "reason", "step", "total_steps", "gpu_seconds", "metric_count")
    query = select(*(jobs.c[name] for name in columns)).where(jobs.c.sweep_id == sweep.id)
    own = {job.id: job for job in connection.execute(query)}
    saved = read_trials(connection, sweep.id)
    if any(t.job_id and own[t.job_id].metric_count != t.points_seen for t in saved):
        saved = read_trials(connection, sweep.id, curves=True)
    metric, now = sweep.search.metric, []
    for trial in saved:
        changes: dict[str, Any] = {}
        if job := own.get(trial.job_id):
            changes = {name: getattr(job, name) for name in columns[1:-1]}
            if job.state == State.CANCELLED and trial.stopped_for:
                changes.update(state="stopped", reason=trial.stopped_for)
            if job.metric_count != trial.points_seen:
                changes["points_seen"] = job.metric_count
                found = read_metrics(connection, job.id, [metric], after=trial.points_seen)
                if metric in found:
                    curve = extended(trial.curve, found[metric][["step", "value"]].tolist())
                    changes.update(curve=curve, value=curve[-1][1])
        elif not trial.ended:
            changes = {"state": "cancelled", "reason": "Its job was deleted"}
        changed = any(getattr(trial, name) != value for name, value in changes.items())
        now.append(replace(trial, **changes) if changed else trial)
    return saved, now


def save(connection: Connection, sweep_id: str, before: Trial, after: Trial) -> None:
    """Call `claim` first, in the same transaction."""
    changed = [name for name in _FIELDS if getattr(after, name) is not getattr(before, name)]
    if changed:
        own = update(trials).where(trials.c.sweep_id == sweep_id, trials.c.number == after.number)
        connection.execute(own.values({name: getattr(after, name) for name in changed}))


def stop(connection: Connection, sweep: Sweep, trial: Trial, why: str) -> None:
    """Stop a trial early, unless it has just ended or a user has asked something of it."""
    assert trial.job_id
    job = get_job(connection, trial.job_id, lock=True)
    if job.state not in FINISHED and job.wanted == Wanted.RUNNING:
        steering.cancel(connection, job.id, f"Sweep {sweep.id}")
        save(connection, sweep.id, trial, replace(trial, stopped_for=why))


def launch(connection: Connection, sweep: Sweep, trial: Trial) -> bool:
    """Queue a trial's job, unless the sweep has ended or another server gave out the number."""
    count = select(func.count()).where(trials.c.sweep_id == sweep.id)
    if not claim(connection, sweep.id) or connection.scalar(count) != trial.number:
        return False
    if get_sweep(connection, sweep.id).state != "running":
        return False
    changes = {
        "name": f"{sweep.name[:190]}-{trial.number}",
        "params": with_values(sweep.spec.params, trial.params),
        "search": None,
    }
    spec = sweep.spec.model_copy(update=changes)
    job = create_job(connection, spec, owner=sweep.owner, job_id=trial.job_id, sweep_id=sweep.id)
    if encrypted := connection.scalar(select(sweeps.c.secrets).where(sweeps.c.id == sweep.id)):
        connection.execute(insert(secrets).values(job_id=job.id, encrypted=encrypted))
    connection.execute(insert(trials).values({**vars(trial), "sweep_id": sweep.id}))
    return True
