"""A job's records as files. Files are named after the job's id, which needs no escaping."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query
from fastapi.responses import StreamingResponse

from surefoot.protocol.reports import MediaItem
from surefoot.store.media import list_media, read_media
from surefoot.store.metrics import SYSTEM_PREFIX, metric_names, read_series
from surefoot.store.records import read_logs
from surefoot_api.auth import Caller
from surefoot_api.disclosure import shown_spec
from surefoot_api.routes.records import Search, System
from surefoot_api.service import AnyJob, Served
from surefoot_dashboard import exports

router = APIRouter(tags=["Export"])

Names = Annotated[tuple[str, ...], Query(max_length=1000)]


def _file(media_type: str) -> dict[str, Any]:
    return {"response_class": StreamingResponse, "responses": {200: {"content": {media_type: {}}}}}


def _attachment(chunks: Iterable[bytes], filename: str, media_type: str) -> StreamingResponse:
    headers = {"Content-Disposition": f'attachment; filename="{filename}"'}
    return StreamingResponse(chunks, headers=headers, media_type=media_type)


def _chosen_series(
    job: AnyJob,
    service: Served,
    name: Names = (),
    system: System = False,
) -> exports.Named:
    with service.database.read() as connection:
        stored = metric_names(connection, job.id)

    def one_by_one() -> exports.Named:  # a slow download must not hold a transaction open
        for each in stored:
            if each in name if name else system or not each.startswith(SYSTEM_PREFIX):
                with service.database.read() as connection:
                    series = read_series(connection, job.id, each)
                yield each, series

    return one_by_one()


Chosen = Annotated[exports.Named, Depends(_chosen_series)]


@router.get("/jobs/{id}/export/metrics.csv", **_file("text/csv"))
def export_csv(job: AnyJob, series: Chosen) -> StreamingResponse:
    """Every point, as `name,step,time,value`."""
    return _attachment(exports.metrics_csv(series), f"{job.id}.csv", "text/csv")


@router.get("/jobs/{id}/export/metrics.tfevents", **_file("application/octet-stream"))
def export_tensorboard(
    job: AnyJob, service: Served, series: Chosen, name: Names = ()
) -> StreamingResponse:
    """Every point, image, text and histogram, as a file for a folder under `--logdir`."""

    def items() -> Iterator[MediaItem]:
        with service.database.read() as connection:
            stored = list_media(connection, job.id)
        for each, rows in stored.items():
            for row in rows if each in name or not name else ():
                with service.database.read() as connection:
                    item = read_media(connection, job.id, each, row.step)
                if item is not None:
                    yield item

    filename = f"events.out.tfevents.{job.created_at:.0f}.{job.id}"
    chunks = exports.metrics_tfevents(series, items(), job.created_at)
    return _attachment(chunks, filename, "application/octet-stream")


@router.get("/jobs/{id}/export/logs.txt", **_file("text/plain"))
def export_logs(
    job: AnyJob, service: Served, worker: str | None = None, search: Search = None
) -> StreamingResponse:
    """The lines stored so far, each after its time and worker."""

    def chunks() -> Iterator[bytes]:
        after, before = 0, job.log_count + 1
        while True:
            with service.database.read() as connection:
                rows = read_logs(
                    connection, job.id, after=after, before=before, worker=worker, search=search
                )
            if not rows:
                return
            after = rows[-1].id
            yield "".join(f"{_stamp(r.time)} [{r.worker}] {r.text}\n" for r in rows).encode()

    return _attachment(chunks(), f"{job.id}.log", "text/plain")


def _stamp(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds")


@router.get("/jobs/{id}/export/spec.yaml", **_file("application/yaml"))
def export_spec(job: AnyJob, caller: Caller) -> StreamingResponse:
    """The spec with its defaults written out, ready to submit again."""
    text = exports.spec_yaml(shown_spec(job.spec, job.owner, caller))
    return _attachment([text.encode()], f"{job.id}.yaml", "application/yaml")
