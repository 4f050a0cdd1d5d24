"""The commands that change a job."""

from typing import Annotated, Any

import typer

from surefoot_api.cli import output
from surefoot_api.cli.options import JobArgument, JsonOption, YesOption, connect


def scale(
    job: JobArgument,
    workers: Annotated[str, typer.Argument(help="A number, or a range such as 1..4.")],
    as_json: JsonOption = False,
) -> None:
    """Change how many workers a job has. It keeps training."""
    with connect() as client:
        changed = client.scale(job, workers)
    has = len(changed["workers"])
    _report(changed, as_json, f"now asks for {output.asked(changed)}, and has {has}")


def priority(
    job: JobArgument,
    priority: Annotated[int, typer.Argument(help="Higher runs first; may be negative.")],
    as_json: JsonOption = False,
) -> None:
    """Change a job's priority."""
    with connect() as client:
        _report(client.update(job, priority=priority), as_json, f"has priority {priority}")


def pause(job: JobArgument, as_json: JsonOption = False) -> None:
    """Save a checkpoint and free the job's workers."""
    with connect() as client:
        _report(client.pause(job), as_json)


def resume(job: JobArgument, as_json: JsonOption = False) -> None:
    """Go on with a paused, failed or cancelled job from its newest checkpoint."""
    with connect() as client:
        _report(client.resume(job), as_json)


def cancel(job: JobArgument, as_json: JsonOption = False) -> None:
    """Stop a job. Its files stay, and it can be resumed."""
    with connect() as client:
        _report(client.cancel(job), as_json)


def delete(job: JobArgument, yes: YesOption = False) -> None:
    """Remove a finished job for good, with its logs, metrics, checkpoints and artifacts."""
    with connect() as client:
        found = client.job(job)
        label = output.plain(f"{found['name']} ({found['id']})")
        if not yes:
            typer.confirm(f"Delete {label} and all its files?", abort=True)
        client.delete(found)
    output.say(f"{label} is deleted.")


def _report(job: dict[str, Any], as_json: bool, news: str | None = None) -> None:
    if as_json:
        output.show_json(job)
    else:
        output.say(f"{job['name']} ({job['id']}) {news or f'is {output.state(job)}'}.")
