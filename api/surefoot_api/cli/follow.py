"""Watching a job to its end."""

import sys
from typing import TYPE_CHECKING, Any

import typer
from rich.console import Console

from surefoot_api.cli import output
from surefoot_api.cli.options import ExitCode

if TYPE_CHECKING:
    from surefoot.client import Client

_ROUTINE_EVENTS = {"checkpoint", "worker_started"}


def follow(client: "Client", job: dict[str, Any]) -> dict[str, Any]:
    """Print its logs and events, above a progress bar where there is a terminal."""
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    bar = Progress(
        BarColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not sys.stderr.isatty(),
    )
    task = bar.add_task("", total=None)
    with bar:
        for kind, data in client.stream(job, include=["events", "logs"]):
            if kind == "logs":
                output.say("\n".join(map(output.log_line, data)))
            elif kind == "events":
                for event in data:
                    if event["kind"] not in _ROUTINE_EVENTS:
                        output.note(f"* {event['message']}")
            elif kind == "job":
                if data["state"] == job["state"] == "queued" and data["reason"] != job["reason"]:
                    output.note(f"* {data['reason']}")
                job = data
                text = output.plain(_summary(job))
                bar.update(task, completed=job["step"], total=job["total_steps"], description=text)
    return job


def _summary(job: dict[str, Any]) -> str:
    if job["state"] != "running":
        return f"{job['state']}: {job['reason']}"
    name = job["loss_name"]
    loss = f"  {name} {output.number(job['latest'][name])}" if name else ""
    return f"step {output.progress(job)}  workers {output.workers(job)}{loss}"


def conclude(job: dict[str, Any]) -> None:
    """Say how a finished job ended, and exit with the code for that."""
    if job["error"]:
        output.note(job["error"].rstrip())
    output.note(
        f"{job['name']} ({job['id']}) {job['state']} at step {job['step']}: {job['reason']}"
    )
    if job["digest"]:
        output.note(f"Weights digest: {job['digest']}")
    if job["state"] != "succeeded":
        raise typer.Exit(ExitCode.FAILED if job["state"] == "failed" else ExitCode.CANCELLED)
