"""What the verbs that talk to a server share."""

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


class ExitCode(IntEnum):
    ERROR = 1  # 2 is a mistake in the command line
    FAILED = 3
    CANCELLED = 4
    TIMEOUT = 5


@contextmanager
def connect() -> Iterator["Client"]:
    """A client whose errors end the command with a message."""
    from surefoot.client import Client, ClientError
    from surefoot.jobs.parsing import SpecError

    try:
        with Client() as client:
            yield client
    except BrokenPipeError:
        raise  # as under `| head`; Typer ends quietly
    except (ClientError, SpecError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        note(f"Error: {message}".replace("\n", "\n       "))
        raise typer.Exit(ExitCode.ERROR) from None
