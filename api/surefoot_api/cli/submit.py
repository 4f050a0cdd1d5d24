"""The `submit` and `wait` verbs."""

from pathlib import Path
from typing import Annotated

import typer

from surefoot_api.cli import output, sweeps
from surefoot_api.cli.follow import conclude, follow
from surefoot_api.cli.options import JobArgument, JsonOption, TimeoutOption, connect, seconds_of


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
    """Upload a spec and its folder, and follow the job or sweep. Ctrl-C leaves it running."""
    from surefoot.client.uploads import read_spec

    with connect() as client:
        parsed, code = read_spec(spec, code, overrides or ())
        made = (client.submit_sweep if parsed.search else client.submit)(parsed, code)
        if as_json:
            output.show_json(made)
            return
        output.say(made["id"])
        if detach:
            return
        try:
            made = (sweeps.follow if parsed.search else follow)(client, made)
        except KeyboardInterrupt:
            noun, verb = ("sweep", "sweep cancel") if parsed.search else ("job", "cancel")
            output.note(f"The {noun} goes on. To stop it: surefoot {verb} {made['id']}")
            raise
    (sweeps.conclude if parsed.search else conclude)(made)


def wait(job: JobArgument, timeout: TimeoutOption = None, as_json: JsonOption = False) -> None:
    """Wait for a job to finish. Exits 0 if it succeeded, 3 failed, 4 cancelled, 5 on timeout."""
    seconds = seconds_of(timeout)
    with connect() as client:
        finished = client.wait(job, seconds)
    if as_json:
        output.show_json(finished)
    conclude(finished)
