"""The `submit` and `wait` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from surefoot_api.cli import output, sweeps
from surefoot_api.cli.follow import conclude, follow
from surefoot_api.cli.options import (
    JobArgument,
    JsonOption,
    TimeoutOption,
    connect,
    reporting_errors,
    seconds_of,
)

if TYPE_CHECKING:
    from surefoot.jobs.spec import JobSpec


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
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what would be uploaded, and why the rest stays.")
    ] = False,
) -> None:
    """Upload a spec and its folder, and follow the job or sweep. Ctrl-C leaves it running."""
    from surefoot.client import uploads

    with reporting_errors():
        parsed, code = uploads.read_spec(spec, code, overrides or ())
        if dry_run:
            _list_files(parsed, code, as_json)
            return
    with connect() as client:
        with output.noting(uploads.log):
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


def _list_files(spec: "JobSpec", code: Path, as_json: bool) -> None:
    from rich.filesize import decimal

    from surefoot.client.packing import check_entrypoint
    from surefoot.client.selection import Selection, select

    if code.is_dir():
        chosen = select(code)
    else:
        size = code.stat().st_size
        chosen = Selection(code.parent, {code.name: (code, size)}, size=size)
    sizes, reasons = chosen.sizes(), chosen.reasons()
    if as_json:
        output.show_json({"files": sizes, "left_out": reasons})
    else:
        for name, size in sizes.items():
            output.say(f"send  {name}  ({decimal(size)})")
        for name, reason in reasons.items():
            output.say(f"skip  {name}  ({reason})")
        output.say(f"Would upload {chosen.summary()}")
    if code.is_dir():
        check_entrypoint(chosen, spec.command)


def wait(job: JobArgument, timeout: TimeoutOption = None, as_json: JsonOption = False) -> None:
    """Wait for a job to finish. Exits 0 if it succeeded, 3 failed, 4 cancelled, 5 on timeout."""
    seconds = seconds_of(timeout)
    with connect() as client:
        finished = client.wait(job, seconds)
    if as_json:
        output.show_json(finished)
    conclude(finished)
