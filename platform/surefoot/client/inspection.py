"""Asks a job's workers for stacks or profiles, and collects their answers."""

import time
from collections.abc import Iterator

from surefoot.client.connection import Connection, Json
from surefoot.jobs.states import ACTIVE

_POLL_SECONDS = 0.25


def ask(
    connection: Connection, route: str, what: str, params: Json, timeout: float
) -> dict[str, Json | None]:
    """By worker, the event with its answer; None if it has left, or has given none in time."""
    asked, deadline = connection.call("POST", f"{route}/{what}", params), time.monotonic() + timeout
    answers: dict[str, Json | None] = dict.fromkeys(asked["workers"])
    for job in _polling(connection, route, deadline):
        for event in connection.pages(
            f"{route}/events", {"kind": what, "cursor": asked["request"]}
        ):
            if event["data"]["request"] == asked["request"]:
                answers[event["worker"]] = event
        if all(answers[it["id"]] for it in job["workers"] if it["id"] in answers):
            break
    return answers


def await_artifacts(
    connection: Connection, route: str, paths: set[str], timeout: float
) -> set[str]:
    """Returns the paths that the job has by then."""
    for _ in _polling(connection, route, time.monotonic() + timeout):
        if paths <= (found := {it["path"] for it in connection.pages(f"{route}/artifacts")}):
            break
    return found


def _polling(connection: Connection, route: str, deadline: float) -> Iterator[Json]:
    while True:
        yield (job := connection.call("GET", route))
        if job["state"] not in ACTIVE or time.monotonic() > deadline:
            return
        time.sleep(_POLL_SECONDS)
