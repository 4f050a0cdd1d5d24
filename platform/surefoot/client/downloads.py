"""Downloads from the server. Each file is verified, and written atomically."""

import hashlib
import uuid
from pathlib import Path, PurePosixPath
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


def refuse_to_overwrite(folder: Path, stored: dict[str, Json]) -> None:
    def differs(path: Path, file: Json) -> bool:
        if not path.is_file():
            return False
        with path.open("rb") as own:
            return hashlib.file_digest(own, "sha256").hexdigest() != file["sha256"]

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
    if target.is_dir():
        raise ClientError(f"{target} is a folder, so a file cannot be saved under that name.")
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
