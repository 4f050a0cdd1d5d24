"""Metrics as a chart needs them."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import Field
from pydantic_core import to_json

from surefoot.store.metrics import Series, metric_names, read_series, read_undone
from surefoot_api import schemas
from surefoot_api.service import AnyJob, Served
from surefoot_dashboard.curves import Axis, smooth, thin, window

router = APIRouter(tags=["Events, logs and metrics"])

Bound = Annotated[
    float | None, Query(ge=-1e18, le=1e18, description="A step, or seconds since the epoch")
]
_ROLLBACKS = 20


class Means(schemas.Schema):
    step: list[float]
    time: list[float]
    value: list[schemas.MetricValue]


class MetricCurve(schemas.MetricSeries):
    name: str
    count: int = Field(description="Points before thinning")
    means: Means | None = Field(description="Of each bucket; null if no point was left out")
    smoothed: list[schemas.MetricValue] | None = Field(description="At each of these points")
    undone: list[schemas.MetricSeries] = Field(description="By each of the last rollbacks")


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
    smoothing: Annotated[float, Query(ge=0, lt=1, description="The average's weight")] = 0,
) -> Response:
    """Series thinned to each bucket's lowest, highest and first non-finite point."""
    steps = (start, end) if axis == "step" and not smoothing else (None, None)
    items: list[dict[str, Any]] = []
    with service.database.read() as connection:
        for each in dict.fromkeys(name):
            series = read_series(connection, job.id, each, *steps)
            undone = read_undone(connection, job.id, each, _ROLLBACKS)
            if not len(series) and not undone:
                continue
            curve = thin(window(series, axis, start, end), buckets)
            means = curve.means and {c: column.tolist() for c, column in curve.means.items()}
            smoothed = smooth(series, smoothing, curve.points["step"])
            parts = (thin(window(part, axis, start, end), buckets).points for part in undone)
            items.append(
                {
                    "name": each,
                    "count": curve.count,
                    **_columns(curve.points),
                    "means": means,
                    "smoothed": None if smoothed is None else smoothed.tolist(),
                    "undone": list(map(_columns, parts)),
                }
            )
    body = to_json({"items": items, "next": None}, inf_nan_mode="strings")
    return Response(body, media_type="application/json")


def _columns(points: Series) -> dict[str, list[float]]:
    return {column: points[column].tolist() for column in ("step", "time", "value")}
