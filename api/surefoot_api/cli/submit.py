"""The `submit` and `wait` verbs."""

from pathlib import Path
from typing import Annotated

import typer

from surefoot_api.cli import output
from surefoot_api.cli.follow import conclude, follow
from surefoot_api.cli.options import ExitCode, JobArgument, JsonOption, connect


def submit(
    spec: Annotated[Path, typer.Argument(help="The job spec, in YAML or JSON.")],
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change the spec, as in params.lr=3e-4."),
    ] = None,
    code: Annotated[
        Path | None, typer.Option(help="A folder, .zip or .py file. Default: the spec's folder.")
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", "--no-follow", "-d", help="Print the job's id and return.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the job and return.")] = False,
) -> None:
    """Upload a spec and its folder, and follow the job. Ctrl-C leaves the job running."""
    with connect() as client:
        job = client.submit(spec, code, overrides or ())
        if as_json:
            output.show_json(job)
            return
        output.say(job["id"])
        if detach:
            return
        try:
            job = follow(client, job)
        except KeyboardInterrupt:
            output.note(f"The job goes on. To stop it: surefoot cancel {job['id']}")
            raise
    conclude(job)


def wait(
    job: JobArgument,
    timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Give up after, say, 90s or 2h.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Wait for a job to finish. Exits 0 if it succeeded, 3 failed, 4 cancelled, 5 on timeout."""
    seconds = None if timeout is None else _seconds(timeout)
    with connect() as client:
        try:
            finished = client.wait(job, seconds)
        except TimeoutError as error:
            output.note(error)
            raise typer.Exit(ExitCode.TIMEOUT) from None
    if as_json:
        output.show_json(finished)
    conclude(finished)


def _seconds(text: str) -> float:
    from pydantic import TypeAdapter, ValidationError

    from surefoot.jobs.values import Seconds

    try:
        return 0 if text == "0" else TypeAdapter(Seconds).validate_python(text)
    except ValidationError:
        raise typer.BadParameter("write one like 90s or 2h", param_hint="--timeout") from None
