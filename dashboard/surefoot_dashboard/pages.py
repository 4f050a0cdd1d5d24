"""The pages and their files. A page is a skeleton, which its script fills from the REST API."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import FileResponse, HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from surefoot_dashboard.reference import describe
from surefoot_dashboard.sign_in_url import SIGN_IN_PATH

STATIC_PREFIX = "/static/"
router = APIRouter(include_in_schema=False)

_STATIC = Path(__file__).with_name("static")
# Listed here because a host's MIME table may be wrong, and a browser then refuses the module.
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_templates = Environment(
    loader=PackageLoader("surefoot_dashboard"), autoescape=True, undefined=StrictUndefined
)


@functools.cache
def _files() -> tuple[str, dict[str, Path]]:
    """A hash of all static files, and each by name. URLs hold the hash, so they can be cached."""
    paths = sorted(path for path in _STATIC.rglob("*") if path.suffix in _MEDIA_TYPES)
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, paths)))
    return digest.hexdigest()[:12], {path.relative_to(_STATIC).as_posix(): path for path in paths}


@router.get(STATIC_PREFIX + "{version}/{name:path}")
def static_file(version: str, name: str) -> FileResponse:
    current, files = _files()
    if name not in files:
        raise HTTPException(404, "The dashboard has no such file.")
    keep = "public, max-age=31536000, immutable" if version == current else "no-store"
    media_type = _MEDIA_TYPES[files[name].suffix]
    return FileResponse(files[name], headers={"Cache-Control": keep}, media_type=media_type)


def _page(request: Request, name: str, **values: Any) -> HTMLResponse:
    caller = getattr(request.state, "caller", None)  # public pages have none
    template = _templates.get_template(f"{name}.html")
    static = STATIC_PREFIX + _files()[0]
    values["signed_out"] = request.app.state.sessions.signed_out
    return HTMLResponse(template.render(page=name, static=static, caller=caller, **values))


def error_page(request: Request, status: int, title: str, detail: str) -> HTMLResponse:
    if detail == title == "Not Found":
        detail = "There is no page at this address."
    page = _page(request, "error", title=title, detail=detail)
    page.status_code = status
    return page


@router.get("/")
def jobs_page(request: Request) -> HTMLResponse:
    return _page(request, "jobs")


@router.get("/jobs/{reference}")
def job_page(request: Request, reference: str) -> HTMLResponse:
    return _page(request, "job", reference=reference)


@router.get("/compare")
def compare_page(request: Request) -> HTMLResponse:
    return _page(request, "compare")


@router.get("/sweeps")
def sweeps_page(request: Request) -> HTMLResponse:
    return _page(request, "sweeps")


@router.get("/sweeps/{reference}")
def sweep_page(request: Request, reference: str) -> HTMLResponse:
    return _page(request, "sweep", reference=reference)


@router.get("/cluster")
def cluster_page(request: Request) -> HTMLResponse:
    return _page(request, "cluster")


@router.get("/submit")
def submit_page(request: Request) -> HTMLResponse:
    if request.state.caller.role == "viewer":
        raise HTTPException(403, "A viewer's token can only read. Sign in with a user's to submit.")
    return _page(request, "submit")


@router.get(SIGN_IN_PATH)
def sign_in_page(request: Request) -> HTMLResponse:
    return _page(request, "signin")


@router.get("/docs")
def reference_page(request: Request) -> HTMLResponse:
    return _page(request, "reference", **describe(request.app.openapi()))
