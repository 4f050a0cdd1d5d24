"""The text, images and histograms that a job has logged."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import Field

from surefoot.media import Kind
from surefoot.store import media
from surefoot_api import schemas
from surefoot_api.service import AnyJob, Served

router = APIRouter(tags=["Events, logs and metrics"])

_TYPES = {"text": "text/plain", "image": "image/png", "histogram": "application/json"}


class MediaSeries(schemas.Schema):
    name: str
    kind: Kind = Field(description="Of its last item")
    steps: list[int] = Field(description="Those with an item of that kind")


@router.get("/jobs/{id}/media")
def list_media(job: AnyJob, service: Served) -> schemas.Page[MediaSeries]:
    with service.database.read() as connection:
        found = media.list_media(connection, job.id)
    items = [
        MediaSeries(name=name, kind=kind, steps=[it.step for it in rows if it.kind == kind])
        for name, rows in found.items()
        if (kind := rows[-1].kind)
    ]
    return schemas.Page(items=items)


@router.get(
    "/jobs/{id}/media/item",
    response_class=Response,
    responses={200: {"content": {it: {} for it in _TYPES.values()}}},
)
def get_media_item(
    job: AnyJob, service: Served, name: str, step: Annotated[int, Query(ge=0, lt=2**63)]
) -> Response:
    """Text, a PNG, or a histogram's `edges` and `counts`."""
    with service.database.read() as connection:
        item = media.read_media(connection, job.id, name, step)
    if item is None:
        raise HTTPException(404, f"The job has logged no {name!r} at step {step}.")
    return Response(item.data, media_type=_TYPES[item.kind])
