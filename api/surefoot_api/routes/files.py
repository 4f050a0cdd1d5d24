"""A job's code, checkpoints and artifacts, in any state."""

import hmac
import posixpath
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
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
from surefoot_api.zipping import zipped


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


@router.get("/jobs/{id}/code")
def list_code(job: AnyJob, service: Served) -> schemas.Page[schemas.CodeFile]:
    """The files that were uploaded."""
    key = service.settings.encryption_key().encode()  # a bare checksum gives a short secret away

    def described(member: zipfile.ZipInfo) -> schemas.CodeFile:
        digest = hmac.digest(key, f"code {member.CRC} {member.file_size}".encode(), "sha256")
        return schemas.CodeFile(
            path=member.filename, size=member.file_size, fingerprint=digest.hex()[:8]
        )

    with reaching_storage(), _unless_gone():
        folder = catalog.inputs_of(service.storage, job.id)
        with folder.open(catalog.CODE) as file, zipfile.ZipFile(file) as code:
            return schemas.Page(items=list(map(described, code.infolist())))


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


@router.get(
    "/jobs/{id}/checkpoints/{name}",
    response_class=StreamingResponse,
    responses={200: {"content": {"application/zip": {}}}},
)
def download_checkpoint(
    job: AnyJob, service: Served, caller: Caller, name: str
) -> StreamingResponse:
    """All its files, as a zip."""
    folder = service.storage.job(job.id)
    with reaching_storage(), _unless_gone():
        if (manifest := service.listings.manifest(folder, name)) is None:
            raise HTTPException(404, f"The job has no checkpoint {name!r}.")
        files = {
            path: (stored.location(manifest.folder, path), stored)
            for path, stored in manifest.files.items()
        }
        for path, (location, stored) in files.items():
            _refuse_secrets(service, job, caller, location, stored, path)
    headers = _as_attachment(f"{job.id}-step-{manifest.step}.zip")
    return StreamingResponse(zipped(folder, files), headers=headers, media_type="application/zip")


@router.get("/jobs/{id}/checkpoints/{name}/{path:file}", **_DOWNLOAD)
def download_checkpoint_file(
    job: AnyJob, service: Served, caller: Caller, name: str, path: str
) -> StreamingResponse:
    folder = service.storage.job(job.id)
    with reaching_storage():
        # Only what a manifest lists is served, so the request's path never reaches storage.
        manifest = service.listings.manifest(folder, name)
        if manifest and (stored := manifest.files.get(path)):
            location = stored.location(manifest.folder, path)
            return _download(service, job, caller, location, stored, path)
    raise HTTPException(404, f"The job has no checkpoint {name!r} with a file {path!r}.")


@router.get("/jobs/{id}/artifacts")
def list_artifacts(job: AnyJob, service: Served) -> schemas.Page[schemas.Artifact]:
    """What the script has written to `run.output_dir`, as last published."""
    with reaching_storage():
        artifacts = service.listings.artifacts(service.storage.job(job.id), afresh=True)
    items = [
        schemas.Artifact(path=path, size=artifact.size, sha256=artifact.sha256)
        for path, artifact in sorted(artifacts.items())
    ]
    return schemas.Page(items=items)


@router.get("/jobs/{id}/artifacts/{path:file}", **_DOWNLOAD)
def download_artifact(job: AnyJob, service: Served, caller: Caller, path: str) -> StreamingResponse:
    folder = service.storage.job(job.id)
    with reaching_storage():
        if artifact := service.listings.artifacts(folder).get(path):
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
    with _unless_gone():
        _refuse_secrets(service, job, caller, location, stored, name)
        file = service.storage.job(job.id).open(location)

    def chunks() -> Iterator[bytes]:
        with file:
            while chunk := file.read(1024 * 1024):
                yield chunk

    headers = {"Content-Length": str(stored.size), "ETag": f'"{stored.sha256}"'}
    return StreamingResponse(chunks(), headers=_as_attachment(name) | headers, media_type=_BYTES)


def _refuse_secrets(
    service: Service,
    job: Job,
    caller: Identity,
    location: str,
    stored: catalog.StoredFile,
    name: str,
) -> None:
    if disclosure.owns(caller, job.owner):
        return
    only = f"so only its owner, {job.owner}, or an admin"
    try:
        secrets = disclosure.secrets_of(service, job)
    except UnreadableSecrets:
        raise HTTPException(403, f"The job's secrets cannot be read, {only} gets files.") from None
    with service.storage.job(job.id).open(location) as file:
        if disclosure.holds_any(file, stored.size, secrets):
            raise HTTPException(403, f"{name} holds a secret of the job, {only} can get it.")


@contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise HTTPException(
            404, "The file was just replaced or removed; list them again."
        ) from None


def _as_attachment(name: str) -> dict[str, str]:
    """Never shown in place: a page that a script wrote would run with the viewer's session."""
    filename = quote(posixpath.basename(name), safe="")
    return {"Content-Disposition": f"attachment; filename*=UTF-8''{filename}"}
