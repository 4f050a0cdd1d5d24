"""Submitting, reading and steering sweeps."""

from collections import Counter
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request, Response
from pydantic import Field, field_validator
from sqlalchemy import Connection

from surefoot.credentials import mask_urls_within
from surefoot.jobs.spec import JobSpec
from surefoot.store import deletions, sweeps
from surefoot.store.tokens import Identity
from surefoot.store.trials import read_trials
from surefoot.sweeps.standing import SweepState
from surefoot.sweeps.trials import TrialState, best_of
from surefoot_api import forms
from surefoot_api.auth import Caller
from surefoot_api.disclosure import owns, shown_spec
from surefoot_api.problems import reaching_storage
from surefoot_api.schemas import MetricValue, Offset, Page, Schema, metric_value
from surefoot_api.service import Served
from surefoot_api.submission import submit_sweep

router = APIRouter(tags=["Sweeps"])


class Trial(Schema):
    number: int
    job_id: str | None = Field(description="Null once the job is deleted")
    state: TrialState = Field(description="Its job's; `stopped` if it was stopped early")
    reason: str
    params: dict[str, Any] = Field(description="The values that the search chose")
    value: MetricValue | None = Field(description="The metric's last")
    step: int
    gpu_seconds: float

    _spelled = field_validator("value", mode="before")(metric_value)
    _masked = field_validator("params", "reason")(mask_urls_within)


class Sweep(Schema):
    id: str
    name: str
    owner: str
    state: SweepState
    reason: str
    spec: JobSpec
    created_at: datetime
    finished_at: datetime | None
    total_trials: int
    counts: dict[str, int] = Field(description="Trials by state")
    gpu_seconds: float
    best: Trial | None = Field(
        description="Of those that succeeded; until one has, of all not failed"
    )


class SweepDetail(Sweep):
    trials: list[Trial]


class Curve(Schema):
    number: int
    job_id: str | None
    step: list[int]
    value: list[MetricValue]


class Curves(Page[Curve]):
    metric: str


def _described(connection: Connection, sweep: sweeps.Sweep, caller: Identity) -> dict[str, Any]:
    trials = read_trials(connection, sweep.id)
    return {
        **vars(sweep),
        "spec": shown_spec(sweep.spec, sweep.owner, caller),
        "total_trials": sweep.search.total_trials,
        "counts": Counter(trial.state for trial in trials),
        "gpu_seconds": sum(trial.gpu_seconds for trial in trials),
        "best": best_of(sweep.search, trials),
        "trials": trials,
    }


def _detail(service: Served, sweep_id: str, caller: Identity) -> SweepDetail:
    with service.database.read() as connection:
        return SweepDetail(**_described(connection, sweeps.get_sweep(connection, sweep_id), caller))


def _sweep(
    service: Served,
    reference: Annotated[str, Path(alias="id", description="A sweep's id, name or id prefix")],
) -> sweeps.Sweep:
    with service.database.read() as connection:
        return sweeps.get_sweep(connection, sweeps.resolve_sweep(connection, reference))


AnySweep = Annotated[sweeps.Sweep, Depends(_sweep)]


async def _own_sweep(sweep: AnySweep, caller: Caller) -> sweeps.Sweep:
    if not owns(caller, sweep.owner):
        raise HTTPException(403, f"Only its owner, {sweep.owner}, or an admin can change it.")
    return sweep


OwnSweep = Annotated[sweeps.Sweep, Depends(_own_sweep)]


@router.post("/sweeps", status_code=201, openapi_extra=forms.OPENAPI)
def create_sweep(
    submission: forms.Submitted,
    request: Request,
    response: Response,
    service: Served,
    caller: Caller,
) -> SweepDetail:
    """As for a job, with a spec that has a `search` section. Honours `Idempotency-Key`."""
    sweep = submit_sweep(service, submission)
    response.headers["Location"] = f"{request.url.path}/{sweep.id}"
    return _detail(service, sweep.id, caller)


@router.get("/sweeps")
def list_sweeps(
    service: Served,
    caller: Caller,
    cursor: Annotated[str | None, Query(pattern=r"^[0-9]{1,12}\.[0-9]{1,20}-[a-z0-9]+$")] = None,
    offset: Offset = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Page[Sweep]:
    """Newest first."""
    moment, _, last = (cursor or "").partition("-")
    before = (float(moment), last) if last else None
    with service.database.read() as connection:
        found = sweeps.list_sweeps(connection, before, limit + 1, offset)
        items = [Sweep(**_described(connection, sweep, caller)) for sweep in found[:limit]]
    following = f"{found[-2].created_at!r}-{found[-2].id}" if found[limit:] else None
    return Page(items=items, next=following)


@router.get("/sweeps/{id}")
def get_sweep(sweep: AnySweep, service: Served, caller: Caller) -> SweepDetail:
    return _detail(service, sweep.id, caller)


@router.get("/sweeps/{id}/curves")
def get_sweep_curves(sweep: AnySweep, service: Served) -> Curves:
    """The sweep's metric in each trial, thinned to 256 points."""
    with service.database.read() as connection:
        trials = read_trials(connection, sweep.id, curves=True)
    items = [
        Curve(
            number=trial.number,
            job_id=trial.job_id,
            step=[step for step, _ in trial.curve],
            value=[metric_value(value) for _, value in trial.curve],
        )
        for trial in trials
    ]
    return Curves(metric=sweep.search.metric, items=items)


@router.post("/sweeps/{id}/cancel")
def cancel_sweep(sweep: OwnSweep, service: Served, caller: Caller) -> SweepDetail:
    """Launches no more trials, and cancels those under way."""
    with service.database.write() as connection:
        sweeps.cancel(connection, sweep.id, caller.name)
    return _detail(service, sweep.id, caller)


@router.post("/sweeps/{id}/resume")
def resume_sweep(sweep: OwnSweep, service: Served, caller: Caller) -> SweepDetail:
    """Goes on with a cancelled sweep, and with the trials that were cancelled with it."""
    with service.database.write() as connection:
        sweeps.resume(connection, sweep.id, caller.name)
    return _detail(service, sweep.id, caller)


@router.delete("/sweeps/{id}", status_code=204)
def delete_sweep(sweep: OwnSweep, service: Served) -> None:
    """Removes a finished sweep for good, with all its trials' jobs and files."""
    with service.database.write() as connection:
        job_ids = sweeps.deletable_jobs(connection, sweep.id)
    with reaching_storage():
        deletion = deletions.begin(service, jobs=job_ids, sweeps=[sweep.id])
    with deletion, service.database.write() as connection:
        sweeps.delete_sweep(connection, sweep.id, job_ids)
