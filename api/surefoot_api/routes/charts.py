"""Metrics as a chart needs them."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import Field
from pydantic_core import to_json

from surefoot.store.metrics import metric_names, read_series
from surefoot_api import schemas
from surefoot_api.service import AnyJob, Served
from surefoot_dashboard.curves import Axis, thin, window

router = APIRouter(tags=["Events, logs and metrics"])

Bound = Annotated[
    float | None, Query(ge=-1e18, le=1e18, description="A step, or seconds since the epoch")
]


class Means(schemas.Schema):
    step: list[float]
    time: list[float]
    value: list[schemas.MetricValue]


class MetricCurve(schemas.MetricSeries):
    name: str
    count: int = Field(description="Points before thinning")
    means: Means | None = Field(description="Of each bucket; null if no point was left out")


@router.get("/jobs/{id}/metrics/names")
def list_metric_names(job: AnyJob, service: Served) -> schemas.Page[str]:
    """Surefoot's own `sys/` series are among them."""
    with service.database.read() as connection:
        return schemas.Page(items=metric_names(connection, job.id))


@router.get("/jobs/{id}/metrics/curves", response_model=schemas.Page[MetricCurve])
def get_metric_curves(
    job: AnyJob,
    service: Served,
    name: Annotated[tuple[str, ...], Query(min_length=1, max_length=100)],
    buckets: Annotated[int, Query(ge=1, le=5000)] = 500,
    axis: Axis = "step",
    start: Bound = None,
    end: Bound = None,
) -> Response:
    """Series thinned to each bucket's lowest, highest and first non-finite point."""
    steps = (start, end) if axis == "step" else (None, None)
    items: list[dict[str, Any]] = []
    with service.database.read() as connection:
        for each in dict.fromkeys(name):
            series = read_series(connection, job.id, each, *steps)
            if len(series):
                curve = thin(window(series, axis, start, end), buckets)
                points = {c: curve.points[c].tolist() for c in ("step", "time", "value")}
                means = curve.means and {c: column.tolist() for c, column in curve.means.items()}
                items.append({"name": each, "count": curve.count, **points, "means": means})
    body = to_json({"items": items, "next": None}, inf_nan_mode="strings")
    return Response(body, media_type="application/json")
