"""Whether more workers would help a job."""

import math

import numpy as np
from fastapi import APIRouter
from pydantic import Field
from sqlalchemy import Connection

from surefoot.scheduling.advice import advise
from surefoot.scheduling.steptime import RECENT, SERIES, Sample, StepModel, Timings
from surefoot.store.metrics import read_series
from surefoot_api.schemas import Page, Schema
from surefoot_api.service import AnyJob, Served

router = APIRouter()

_EVERY_COUNT_UP_TO = 16
_MOST_COUNTS = 32


class Prediction(Schema):
    workers: int
    step_seconds: float
    speedup: float = Field(description="Relative to 1 worker")
    cost: float = Field(description="Worker-seconds per step, relative to 1 worker")
    measured: bool = Field(description="Whether the job has run on so many, at today's batch")


class Speedup(Page[Prediction]):
    advice: str
    noise_scale: float | None = Field(default=None, description="Of the gradient, in samples")
    batch_size: int | None = Field(default=None, description="Global, after scaling")


@router.get("/jobs/{id}/speedup")
def get_speedup(job: AnyJob, service: Served) -> Speedup:
    """The step time, speed-up and cost at each worker count. Empty until the job has trained."""
    if job.spec.kind == "torchrun":
        return Speedup(items=[], advice="The steps of a torchrun job are not measured.")
    with service.database.read() as connection:
        timings = _timings(connection, job.id)
        since = job.latest.get("sys/noise_scale", [job.step])[0]
        noise = read_series(connection, job.id, "sys/noise_scale", since)["value"][-RECENT:]
    model = timings.fit(job.useful_workers) if job.useful_workers else None
    if model is None:
        return Speedup(items=[], advice="Nothing is known until it has trained for a few seconds.")
    noise_scale = float(np.median(noise)) if len(noise) else math.nan
    known_scale = noise_scale if 0 <= noise_scale < math.inf else None
    alone = model.seconds(1)
    items = [
        Prediction(
            workers=workers,
            step_seconds=model.seconds(workers),
            speedup=alone / model.seconds(workers),
            cost=workers * model.seconds(workers) / alone,
            measured=workers in model.measured,
        )
        for workers in _counts(model)
    ]
    return Speedup(
        items=items,
        advice=advise(model, job.spec, timings.batch_size, known_scale),
        noise_scale=known_scale,
        batch_size=round(timings.batch_size),
    )


def _timings(connection: Connection, job_id: str) -> Timings:
    """Only one series is read whole; the others just around each count's latest samples."""
    pool = read_series(connection, job_id, SERIES[0])[::-1]
    newest = np.sort(np.unique(pool["value"], return_index=True)[1])[:_MOST_COUNTS]
    timings = Timings()
    for workers in pool["value"][newest[::-1]].tolist():
        steps = pool["step"][pool["value"] == workers][:RECENT][::-1].tolist()
        if not steps:  # NaN
            continue
        found = [read_series(connection, job_id, name, steps[0], steps[-1]) for name in SERIES[1:]]
        columns = [dict(s[np.isin(s["step"], steps)][["step", "value"]].tolist()) for s in found]
        for step in steps:
            timings.add(Sample(workers, *(column.get(step, math.nan) for column in columns)))
    return timings


def _counts(model: StepModel) -> list[int]:
    cap = model.micro_batches
    larger = model.sizes(_EVERY_COUNT_UP_TO, cap)[1:]
    some = larger[:: -max(1, math.ceil(len(larger) / _MOST_COUNTS))]
    return sorted({*range(1, min(cap, _EVERY_COUNT_UP_TO) + 1), *some, *model.measured})
