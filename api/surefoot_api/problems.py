"""Every error as an RFC 9457 problem document."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from pydantic import BaseModel
from sqlalchemy import exc
from starlette.exceptions import HTTPException

from surefoot.credentials import mask_urls
from surefoot.jobs.parsing import Problem, SpecError
from surefoot.jobs.states import IllegalTransition
from surefoot.store.columns import storable
from surefoot.store.jobs import AmbiguousJob, NoSuchJob

MEDIA_TYPE = "application/problem+json"
DATABASE_OUTAGES = (exc.OperationalError, exc.InterfaceError, exc.TimeoutError)

log = logging.getLogger(__name__)


class FieldError(BaseModel):
    field: str
    message: str


class ProblemDocument(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[FieldError] | None = None


def invalid(field: str, message: str) -> SpecError:
    """A 422 that names a field of the request."""
    return SpecError(Problem(field, message))


def problem(
    status: int,
    detail: str,
    errors: Sequence[Problem] = (),
    headers: Mapping[str, str] | None = None,
) -> Response:
    document = ProblemDocument(
        title=HTTPStatus(status).phrase,
        status=status,
        detail=mask_urls(storable(detail)),
        errors=[FieldError(field=field, message=mask_urls(text)) for field, text in errors] or None,
    )
    return Response(document.model_dump_json(exclude_none=True), status, headers, MEDIA_TYPE)


def respond(error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = SpecError(*(_request_problem(found) for found in error.errors()[:20]))
    if isinstance(error, SpecError):
        return problem(422, str(error), error.problems)
    if isinstance(error, HTTPException):
        return problem(error.status_code, error.detail, headers=error.headers)
    if isinstance(error, NoSuchJob):
        return problem(404, str(error))
    if isinstance(error, AmbiguousJob | IllegalTransition):
        return problem(409, str(error))
    if isinstance(error, DATABASE_OUTAGES):
        log.warning("The database is unavailable: %s", error)
        return problem(503, "The database is unavailable; try again shortly.")
    return problem(500, "The server failed unexpectedly; its log has the cause.")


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
    async def handle(_: Request, error: Exception) -> Response:
        return respond(error)

    expected = (RequestValidationError, SpecError, HTTPException, NoSuchJob, AmbiguousJob)
    for kind in (*expected, IllegalTransition, *DATABASE_OUTAGES, Exception):
        app.add_exception_handler(kind, handle)


def _request_problem(error: Mapping[str, Any]) -> Problem:
    place, *path = error["loc"]
    if place == "body" and (not path or error["type"] == "json_invalid"):
        return Problem("body", "must be a JSON object, sent as application/json")
    message = "unknown key" if error["type"] == "extra_forbidden" else error["msg"]
    return Problem(".".join(map(str, path))[:200] or place, message.removeprefix("Value error, "))
