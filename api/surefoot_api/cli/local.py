"""What the verbs that need no server share."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

if TYPE_CHECKING:
    from surefoot.jobs.spec import JobSpec

SpecFile = Annotated[
    Path, typer.Argument(exists=True, dir_okay=False, metavar="SPEC", help="A job spec.")
]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the spec.")
]


def refuse(message: str) -> NoReturn:
    typer.echo(f"Error: {message}", err=True)
    raise typer.Exit(2)


def read_spec(path: Path, overrides: list[str] | None) -> "JobSpec":
    from surefoot.jobs.parsing import MAX_SPEC_BYTES, SpecError, parse_spec

    try:
        with path.open("rb") as file:
            spec = parse_spec(file.read(MAX_SPEC_BYTES + 1), overrides or ())
    except SpecError as error:
        refuse(str(error))
    if not (path.parent / spec.script).is_file():
        refuse(f"entrypoint: {spec.script} is not in {path.parent.resolve()}")
    if spec.kind != "surefoot":
        refuse("kind: this verb is for scripts that use the library; use torchrun, or submit it.")
    if spec.start_from is not None:
        refuse("start_from needs the server. Submit the job, or add --set start_from=null.")
    if missing := [name for name in spec.secrets if not os.environ.get(name)]:
        refuse(f"secrets: {', '.join(missing)} is not set in this environment")
    return spec
