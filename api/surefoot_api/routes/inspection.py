"""Requests to a job's workers. Each worker answers with an event."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from surefoot.store import requests
from surefoot_api import schemas
from surefoot_api.auth import Caller, OwnJob
from surefoot_api.service import Served

router = APIRouter(tags=["Jobs"])

MOST_STEPS = 100


class Asked(schemas.Schema):
    request: int = Field(description="Each answer has it in `data.request`, and follows that event")
    workers: list[str] = Field(description="Those that should answer")


@router.post("/jobs/{id}/stack", status_code=202)
def ask_for_stacks(job: OwnJob, service: Served, caller: Caller) -> Asked:
    """The answers are events of the kind `stack`, with the text in `data.stack`."""
    with service.database.write() as connection:
        request, workers = requests.ask(connection, job.id, caller.name, "stack")
    return Asked(request=request, workers=workers)


@router.post("/jobs/{id}/profile", status_code=202)
def ask_for_profiles(
    job: OwnJob,
    service: Served,
    caller: Caller,
    steps: Annotated[int, Query(ge=1, le=MOST_STEPS)] = 5,
) -> Asked:
    """The answers are events of the kind `profile`, with an artifact's path in `data.path`."""
    with service.database.write() as connection:
        request, workers = requests.ask(connection, job.id, caller.name, "profile", steps)
    return Asked(request=request, workers=workers)
