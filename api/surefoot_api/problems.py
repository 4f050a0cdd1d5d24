"""Every error as an RFC 9457 problem document."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from surefoot.credentials import mask_urls
from surefoot.jobs.parsing import Problem, SpecError
from surefoot.jobs.states import IllegalTransition
from surefoot.store.columns import storable
from surefoot.store.database import OUTAGES
from surefoot.store.jobs import AmbiguousJob, NoSuchJob
from surefoot_dashboard.pages import error_page

MEDIA_TYPE = "application/problem+json"

log = logging.getLogger(__name__)


class FieldError(BaseModel):
    field: str
    message: str
    line: int | None = Field(None, description="In the spec's text, counted from 1")


class ProblemDocument(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[FieldError] | None = None


def invalid(field: str, message: str) -> SpecError:
    """A 422 that names a field of the request."""
    return SpecError(Problem(field, message))


def respond(request: Request, error: Exception) -> Response:
    """A problem document; or a page that says the same, for a browser that came to see one."""
    status, detail, errors = _describe(error)
    detail, title = mask_urls(storable(detail)), HTTPStatus(status).phrase
    headers = error.headers if isinstance(error, HTTPException) else None
    if request.method == "GET" and request.headers.get("accept", "").startswith("text/html"):
        return error_page(request, status, title, detail)
    document = ProblemDocument(title=title, status=status, detail=detail, errors=errors or None)
    return Response(document.model_dump_json(exclude_none=True), status, headers, MEDIA_TYPE)


def _describe(error: Exception) -> tuple[int, str, list[FieldError]]:
    if isinstance(error, RequestValidationError):
        error = SpecError(*(_request_problem(found) for found in error.errors()[:20]))
    if isinstance(error, SpecError):
        errors = [
            FieldError(field=field, message=mask_urls(text), line=error.lines.get(field))
            for field, text in error.problems
        ]
        return 422, str(error), errors
    if isinstance(error, HTTPException):
        return error.status_code, error.detail, []
    if isinstance(error, NoSuchJob):
        return 404, str(error), []
    if isinstance(error, AmbiguousJob | IllegalTransition):
        return 409, str(error), []
    if isinstance(error, OUTAGES):
        log.warning("The database is unavailable: %s", error)
        return 503, "The database is unavailable; try again shortly.", []
    return 500, "The server failed unexpectedly; its log has the cause.", []


@contextmanager
def reaching_storage() -> Iterator[None]:
    """Object stores fail with their own libraries' exceptions, so these cannot be listed."""
    try:
        yield
    except (HTTPException, SpecError):
        raise
    except Exception as error:
        log.exception("Storage failed")
        raise HTTPException(503, f"Storage is unavailable: {error}") from error


def install(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        return respond(request, error)

    expected = (RequestValidationError, SpecError, HTTPException, NoSuchJob, AmbiguousJob)
    for kind in (*expected, IllegalTransition, *OUTAGES, Exception):
        app.add_exception_handler(kind, handle)


def _request_problem(error: Mapping[str, Any]) -> Problem:
    place, *path = error["loc"]
    if place == "body" and (not path or error["type"] == "json_invalid"):
        return Problem("body", "must be a JSON object, sent as application/json")
    message = "unknown key" if error["type"] == "extra_forbidden" else error["msg"]
    return Problem(".".join(map(str, path))[:200] or place, message.removeprefix("Value error, "))
