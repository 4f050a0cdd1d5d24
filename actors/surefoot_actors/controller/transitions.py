"""When an active job must stop, and what state it is in after a report. Pure decisions."""

from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from surefoot.jobs.spec import Workers
from surefoot.jobs.states import State, Wanted
from surefoot.protocol.reports import Event, Record, Report, Stop
from surefoot.store.control import OpenJob

MAX_LOSSES = 5
# A timeout counts the time spent training. One start may take as long again, or at least this.
MIN_TIME_TO_START = 60.0
# A job that is out of time and cannot write its checkpoint is stopped without one after this.
TIMEOUT_GRACE = 300.0
_LEAST_TIMED = 10.0  # seconds of training, before a new pace replaces the old


@dataclass(frozen=True)
class Halt:
    """An order to stop, and what the job becomes once it has."""

    stop: Stop
    state: State
    meanwhile: str
    reason: str


@dataclass(frozen=True)
class Transition:
    state: State
    reason: str
    columns: dict[str, Any] = field(default_factory=dict)


def halt(job: OpenJob, now: float, *, has_run: bool, closing: str | None) -> Halt | None:
    """`has_run`: this attempt has trained. `closing`: why all of Ray is about to end."""
    row = job.row
    if row.wanted == Wanted.CANCELLED:
        return Halt("cancel", State.CANCELLED, "Cancelling", "Cancelled on request")
    if timeout := row.spec.timeout:
        over = row.seconds_run - row.timeout_from - timeout
        why = f"Ran past its timeout of {_duration(timeout)}; resume it to allow as much again"
        if not has_run and over < 0:
            over = now - job.notes.since - max(timeout, MIN_TIME_TO_START)
            why = f"Did not start training within its timeout of {_duration(timeout)}"
        if over >= 0:
            stop: Stop = "checkpoint" if over < TIMEOUT_GRACE else "cancel"
            return Halt(stop, State.FAILED, "Out of time, and stopping", why)
    if row.wanted == Wanted.PAUSED:
        return Halt("checkpoint", State.PAUSED, "Pausing", "Paused on request")
    if why_not := job.notes.requeue:
        return Halt("checkpoint", State.QUEUED, why_not, why_not)
    if closing:
        return Halt(
            "checkpoint", State.QUEUED, closing, f"{closing}; the job will resume by itself"
        )
    return None


def after_report(
    job: OpenJob, report: Report, now: float, halted: Halt | None, remark: str | None
) -> Transition:
    """`remark` is the scheduler's, on why the job has the workers it has."""
    row = job.row
    elapsed = max(0, now - job.notes.counted_at)
    progressed = report.step is not None and report.step > row.step
    notes = replace(job.notes, counted_at=now, losses=0 if progressed else job.notes.losses)
    if report.phase == "running":
        notes = replace(notes, lost_at=None)
    seconds_run = row.seconds_run + elapsed * (row.state == State.RUNNING)
    timed_from, step_seconds = _pace(job, report, seconds_run)
    notes = replace(notes, timed_from=timed_from)
    known = {
        "step_seconds": step_seconds,
        "step": report.step,
        "total_steps": report.total_steps,
        "useful_workers": report.useful_workers,
        "digest": report.digest,
    }
    columns: dict[str, Any] = {
        **{name: value for name, value in known.items() if value is not None},
        "acked": row.acked + report.skipped + len(report.records),
        "attempt": max(row.attempt, report.last_attempt),
        "workers": report.workers,
        "seconds_run": seconds_run,
        "gpu_seconds": row.gpu_seconds + elapsed * len(row.workers) * (row.spec.resources.gpu or 0),
        "notes": notes.column(),
    }
    if report.phase == "running" and report.step is not None:
        columns["total_steps"] = report.total_steps  # a loop of unknown length may follow
    if (least := report.least_workers or 0) > row.spec.workers.min:
        workers = Workers(min=least, max=max(least, row.spec.workers.max))
        columns["spec"] = row.spec.model_copy(update={"workers": workers})
    match report.phase:
        case "succeeded":
            return Transition(State.SUCCEEDED, sentences(report.reason), columns)
        case "failed":
            columns["error"] = report.error
            return Transition(State.FAILED, sentences(report.reason), columns)
        case "stopped":
            state, why = (halted.state, halted.reason) if halted else (State.QUEUED, report.reason)
            return _ended(OpenJob(row, notes), now, state, why, columns)
    reason = (
        sentences(halted.meanwhile, report.reason) if halted else sentences(report.reason, remark)
    )
    return Transition(State(report.phase), reason, columns)


def _pace(
    job: OpenJob, report: Report, seconds_run: float
) -> tuple[tuple[int, float] | None, float | None]:
    """Since when steps are timed, and what one has taken since, with the pauses between steps."""
    row, since, step = job.row, job.notes.timed_from, report.step
    before, now = (
        {worker.id for worker in it.workers if worker.state == "training"} for it in (row, report)
    )
    if step is None or step < row.step or before != now or row.total_steps != report.total_steps:
        return None, None
    if step == row.step:
        return since, None
    if since is None:
        return (step, seconds_run), None
    steps, seconds = step - since[0], seconds_run - since[1]
    return since, seconds / steps if seconds >= _LEAST_TIMED else None


def records_to_store(report: Report, now: float) -> tuple[Record, ...]:
    if not report.skipped:
        return report.records
    message = (
        f"The database was restored from a backup, and lacks {report.skipped} of this job's log "
        "lines, metric points and events. Training was not affected."
    )
    return Event(now, "warning", message, step=report.step), *report.records


def after_loss(
    job: OpenJob, now: float, halted: Halt | None, cause: str, *, counts: bool
) -> Transition:
    """For a job whose supervisor is gone. `counts`: whether this loss adds toward MAX_LOSSES."""
    lost_at = job.notes.counted_at if job.row.state == State.RUNNING else job.notes.lost_at
    job = OpenJob(job.row, replace(job.notes, losses=job.notes.losses + counts, lost_at=lost_at))
    if halted and halted.state != State.QUEUED:
        return _ended(job, now, halted.state, halted.reason, {})
    if job.notes.losses >= MAX_LOSSES:
        why = f"Its supervisor was lost {MAX_LOSSES} times without a step being finished"
        error = f"{why}. The last time: {cause}"
        return _ended(job, now, State.FAILED, why, {"error": error})
    summary = cause.strip().partition("\n")[0].rstrip(".")
    return _ended(job, now, State.QUEUED, f"{summary}; it resumes from its newest checkpoint", {})


def sentences(*parts: str | None) -> str:
    """Joined into one reason, which like all reasons has no full stop."""
    return ". ".join(part.rstrip(".") for part in parts if part)


def _ended(job: OpenJob, now: float, state: State, why: str, columns: dict[str, Any]) -> Transition:
    reason = sentences(why)
    if state == State.QUEUED:
        notes = replace(job.notes, nodes={}, since=now, requeue=reason)
        columns = {**columns, "queued_at": job.row.queued_at}  # it keeps its place in the queue
    else:
        notes = replace(job.notes, nodes={}, requeue=None, losses=0, lost_at=None)
    return Transition(state, reason, {**columns, "workers": (), "notes": notes.column()})


def _duration(seconds: float) -> str:
    return f"{seconds:g} s" if seconds < 120 else str(timedelta(seconds=round(seconds)))
