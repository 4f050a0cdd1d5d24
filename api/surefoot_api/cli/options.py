"""What the commands that talk to a server share."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated

import typer

from surefoot_api.cli.output import note

if TYPE_CHECKING:
    from surefoot.client import Client

JobArgument = Annotated[str, typer.Argument(metavar="JOB", help="A job's name, id or id prefix.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
TimeoutOption = Annotated[
    str | None, typer.Option(metavar="DURATION", help="Give up after, say, 90s or 2h.")
]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]


class ExitCode(IntEnum):
    ERROR = 1  # 2 is a mistake in the command line
    FAILED = 3
    CANCELLED = 4
    TIMEOUT = 5


def seconds_of(timeout: str | None) -> float | None:
    from pydantic import TypeAdapter, ValidationError

    from surefoot.jobs.values import Seconds

    try:
        return 0 if timeout == "0" else TypeAdapter(Seconds | None).validate_python(timeout)
    except ValidationError:
        raise typer.BadParameter("write one like 90s or 2h", param_hint="--timeout") from None


@contextmanager
def connect() -> Iterator["Client"]:
    """A client whose errors end the command with a message."""
    from surefoot.client import Client

    with reporting_errors(), Client() as client:
        yield client


@contextmanager
def reporting_errors() -> Iterator[None]:
    from surefoot.client import ClientError
    from surefoot.jobs.parsing import SpecError

    try:
        yield
    except BrokenPipeError:
        raise  # as under `| head`; Typer ends quietly
    except TimeoutError as error:
        note(error)
        raise typer.Exit(ExitCode.TIMEOUT) from None
    except (ClientError, SpecError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        note(f"Error: {message}".replace("\n", "\n       "))
        raise typer.Exit(ExitCode.ERROR) from None
