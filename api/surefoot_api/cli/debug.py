"""The commands that look into a running job's workers."""

from typing import Annotated

import typer

from surefoot_api.cli import output
from surefoot_api.cli.options import (
    ExitCode,
    JobArgument,
    JsonOption,
    TimeoutOption,
    connect,
    seconds_of,
)


def stack(job: JobArgument, as_json: JsonOption = False) -> None:
    """Show each worker's Python stack now, with those of its rank and its loader processes."""
    with connect() as client:
        stacks = client.stack(job)
    if as_json:
        output.show_json(stacks)
        return
    for worker, text in stacks.items():
        output.say(f"Worker {worker}\n{text or 'It did not answer.'}")


def profile(
    job: JobArgument,
    steps: Annotated[int, typer.Option(min=1, help="How many steps to trace.")] = 5,
    timeout: TimeoutOption = "10m",
    as_json: JsonOption = False,
) -> None:
    """Take a trace with torch's profiler on each worker, as artifacts."""
    with connect() as client:
        found = client.job(job)
        paths = client.profile(found, steps, seconds_of(timeout) or 0)
    taken = [path for path in paths.values() if path]
    if as_json:
        output.show_json(paths)
    elif taken:
        output.say("\n".join(taken))
        output.note(f"Get them with: surefoot download {found['id']} {taken[0].rpartition('/')[0]}")
    if lacking := [worker for worker, path in paths.items() if not path]:
        output.note(f"Error: No trace from {', '.join(lacking)}. See `surefoot events {job}`.")
        raise typer.Exit(ExitCode.ERROR)
