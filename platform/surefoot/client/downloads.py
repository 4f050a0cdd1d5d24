"""Downloads from the server. Each file is verified, and written atomically."""

import hashlib
import uuid
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from urllib.parse import quote

from surefoot.client.connection import Connection, Json
from surefoot.client.errors import ClientError


def select(wanted: list[str], available: list[str]) -> list[str]:
    """Each wanted path is a file or a folder. With none, everything."""
    chosen: dict[str, None] = {}
    for want in wanted:
        found = [path for path in available if PurePosixPath(path).is_relative_to(want)]
        if not found:
            listed = ", ".join(available[:10]) + (", ..." if available[10:] else "") or "none"
            raise ClientError(f"The job has no file {want}. It has: {listed}")
        chosen.update(dict.fromkeys(found))
    return list(chosen) if wanted else available


def choose_checkpoint(job_id: str, listed: list[Json], wanted: str) -> Json:
    for it in listed:
        if wanted in ("latest", it["name"]) or (wanted == "best" and it.get("best") is not None):
            return it
    hint = " That needs checkpoint.keep_best in its spec." if wanted == "best" else ""
    raise ClientError(f"Job {job_id} has no checkpoint {wanted!r}.{hint}")


def weights(
    connection: Connection, route: str, checkpoint: Json, name: str, target: Path, overwrite: bool
) -> list[str]:
    if name not in checkpoint["objects"]:
        held = ", ".join(checkpoint["objects"])
        raise ClientError(f"The job did not track {name!r}. Its checkpoint holds: {held}")
    _refuse_folder(target)
    from surefoot.checkpoints.weights import NoWeights, write_weights  # this loads torch

    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
        draft, files = Path(scratch, "weights"), list(checkpoint["files"])
        try:
            left_out = write_weights(
                name, files, lambda path: fetch(connection, route, path, Path(scratch)), draft
            )
        except NoWeights as error:
            raise ClientError(str(error)) from None
        if not overwrite:
            refuse_to_overwrite(target.parent, {target.name: {"sha256": _sha256(draft)}})
        draft.replace(target)
    return left_out


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _refuse_folder(target: Path) -> None:
    if target.is_dir():
        raise ClientError(f"{target} is a folder, so a file cannot be saved under that name.")


def refuse_to_overwrite(folder: Path, stored: dict[str, Json]) -> None:
    def differs(path: Path, file: Json) -> bool:
        return path.is_file() and _sha256(path) != file["sha256"]

    if names := [str(folder / name) for name, it in stored.items() if differs(folder / name, it)]:
        more = f" and {len(names) - 5} more" if names[5:] else ""
        raise ClientError(
            f"A different file is in the way: {', '.join(names[:5])}{more}. Nothing was saved. "
            "Choose another folder, or replace it with overwrite=True (--overwrite)."
        )


def fetch(connection: Connection, route: str, path: str, folder: Path) -> Path:
    target = folder / path
    if not target.resolve().is_relative_to(folder.resolve()):
        raise ClientError(f"{path} would be written outside {folder}.")
    return save(connection, f"{route}/{quote(path)}", target, checked=True)


def save(
    connection: Connection,
    route: str,
    target: Path,
    params: Json | None = None,
    *,
    checked: bool = False,
) -> Path:
    _refuse_folder(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex[:12]}.part")
    digest = hashlib.sha256()
    try:
        with connection.open("GET", route, params) as response, draft.open("wb") as file:
            for chunk in response.iter_bytes():
                digest.update(chunk)
                file.write(chunk)
        if checked and digest.hexdigest() not in response.headers.get("etag", ""):
            raise ClientError(f"{target} does not match its checksum; it is damaged in storage.")
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    return target
