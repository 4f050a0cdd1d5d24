"""A job's checkpoints and artifacts, in any state."""

import posixpath
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, HTTPException
from fastapi.responses import StreamingResponse
from starlette.convertors import PathConvertor, register_url_convertor

from surefoot.checkpoints import catalog
from surefoot.store.jobs import Job
from surefoot.store.tokens import Identity
from surefoot.store.vault import UnreadableSecrets
from surefoot_api import disclosure, schemas
from surefoot_api.auth import Caller
from surefoot_api.problems import reaching_storage
from surefoot_api.service import AnyJob, Served, Service


class _FilePath(PathConvertor):
    regex = "(?s:.+)"  # a file's name may hold a line break


register_url_convertor("file", _FilePath())
router = APIRouter(tags=["Files"])

_BYTES = "application/octet-stream"
_DOWNLOAD: dict[str, Any] = {
    "response_class": StreamingResponse,
    "responses": {
        200: {"content": {_BYTES: {}}, "description": "The file; its ETag is its SHA-256"}
    },
}


@router.get("/jobs/{id}/checkpoints")
def list_checkpoints(job: AnyJob, service: Served) -> schemas.Page[schemas.Checkpoint]:
    """Newest first."""
    with reaching_storage():
        folder = service.storage.job(job.id)
        manifests, best = catalog.list_checkpoints(folder), catalog.read_best(folder)
    items = [schemas.Checkpoint.model_validate(found) for found in manifests]
    for item in items:
        item.best = best.value if best and best.name == item.name else None
    return schemas.Page(items=items)


@router.get("/jobs/{id}/checkpoints/{name}/{path:file}", **_DOWNLOAD)
def download_checkpoint_file(
    job: AnyJob, service: Served, caller: Caller, name: str, path: str
) -> StreamingResponse:
    folder = service.storage.job(job.id)
    with reaching_storage():
        # Only what a manifest lists is served, so the request's path never reaches storage.
        for manifest in catalog.list_checkpoints(folder):
            if manifest.name == name and path in manifest.files:
                stored = manifest.files[path]
                location = stored.location(manifest.folder, path)
                return _download(service, job, caller, location, stored, path)
    raise HTTPException(404, f"The job has no checkpoint {name!r} with a file {path!r}.")


@router.get("/jobs/{id}/artifacts")
def list_artifacts(job: AnyJob, service: Served) -> schemas.Page[schemas.Artifact]:
    """What the script has written to `run.output_dir`, as last published."""
    with reaching_storage():
        artifacts = catalog.list_artifacts(service.storage.job(job.id))
    items = [
        schemas.Artifact(path=path, size=artifact.size, sha256=artifact.sha256)
        for path, artifact in sorted(artifacts.items())
    ]
    return schemas.Page(items=items)


@router.get("/jobs/{id}/artifacts/{path:file}", **_DOWNLOAD)
def download_artifact(job: AnyJob, service: Served, caller: Caller, path: str) -> StreamingResponse:
    folder = service.storage.job(job.id)
    with reaching_storage():
        if artifact := catalog.list_artifacts(folder).get(path):
            return _download(service, job, caller, artifact.location, artifact, path)
    raise HTTPException(404, f"The job has no artifact {path!r}.")


def _download(
    service: Service,
    job: Job,
    caller: Identity,
    location: str,
    stored: catalog.StoredFile,
    name: str,
) -> StreamingResponse:
    folder, only = service.storage.job(job.id), f"so only its owner, {job.owner}, or an admin"
    try:
        if not disclosure.owns(caller, job.owner):
            with folder.open(location) as file:
                if disclosure.holds_any(file, stored.size, disclosure.secrets_of(service, job)):
                    raise HTTPException(
                        403, f"{name} holds a secret of the job, {only} can get it."
                    )
        file = folder.open(location)
    except UnreadableSecrets:
        raise HTTPException(403, f"The job's secrets cannot be read, {only} gets files.") from None
    except FileNotFoundError:
        raise HTTPException(
            404, "The file was just replaced or removed; list them again."
        ) from None

    def chunks() -> Iterator[bytes]:
        with file:
            while chunk := file.read(1024 * 1024):
                yield chunk

    filename = quote(posixpath.basename(name), safe="")
    headers = {
        # Never shown in place: a page that a script wrote would run with the viewer's session.
        "Content-Disposition": f"attachment; filename*=UTF-8''{filename}",
        "X-Content-Type-Options": "nosniff",
        "Content-Length": str(stored.size),
        "ETag": f'"{stored.sha256}"',
    }
    return StreamingResponse(chunks(), headers=headers, media_type=_BYTES)
