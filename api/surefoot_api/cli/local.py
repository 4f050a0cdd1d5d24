"""What the commands that need no server share."""

import os
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

if TYPE_CHECKING:
    from surefoot.jobs.spec import JobSpec

_ENTERED = "SUREFOOT_PYTHON"  # the one with the packages under `pip`, once it runs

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
    if not spec.command.is_module and not (path.parent / spec.command.target).is_file():
        refuse(f"entrypoint: {spec.command.target} is not in {path.parent.resolve()}")
    if spec.kind == "torchrun":
        refuse("kind: this verb does not take kind: torchrun; use torchrun, or submit it.")
    if spec.start_from is not None:
        refuse("start_from needs the server. Submit the job, or add --set start_from=null.")
    if missing := [name for name in spec.secrets if not os.environ.get(name)]:
        refuse(f"secrets: {', '.join(missing)} is not set in this environment")
    return spec


def enter_environment(spec: "JobSpec", code: Path) -> None:
    """Start this command again, if it must, with the Python that a worker would have."""
    from surefoot.workers.process import FIXED_HASHING

    # Python reads these only as it starts.
    wanted = {name: spec.env.get(name, value) for name, value in FIXED_HASHING.items()}
    python = sys.executable
    if spec.pip and os.environ.get(_ENTERED) != python:
        wanted[_ENTERED] = python = _install(spec, code)
        wanted["PATH"] = os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", "")])
    if not wanted.items() <= os.environ.items():
        os.execve(python, [python, *sys.orig_argv[1:]], os.environ | wanted)


def _install(spec: "JobSpec", code: Path) -> str:
    from surefoot import credentials
    from surefoot.client.errors import ClientError
    from surefoot.client.packing import LOCAL_LIMITS, pack
    from surefoot.workers import packages
    from surefoot.workers.code import Code
    from surefoot.workers.requirements import NotInstalled, names_files

    typer.echo("Checking the packages under `pip`.", err=True)
    root = Path.home() / ".cache" / "surefoot" / "pip"
    try:
        with tempfile.TemporaryFile() as archive:
            if names_files(spec.pip, os.environ | spec.env):
                pack(code, spec.command, archive, LOCAL_LIMITS)
            else:  # the folder may hold a great deal of data
                zipfile.ZipFile(archive, "w").close()
            archive.seek(0)
            return str(packages.install(root, spec.pip, spec.env, Code(archive.read())).python)
    except ClientError as error:
        refuse(str(error))
    except NotInstalled as error:
        mask = credentials.masker([*spec.credentials, *map(os.environ.__getitem__, spec.secrets)])
        refuse(mask(f"{error.summary}\n{error.output}\nTo use those you have, add --set pip=null."))
