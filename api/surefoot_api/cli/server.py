"""The `server` command."""

from pathlib import Path
from typing import Annotated

import typer


def server(
    home: Annotated[
        Path | None,
        typer.Option(help="Folder for the token, the database and stored files.", metavar="DIR"),
    ] = None,
    host: Annotated[str | None, typer.Option(help="Address to listen on.")] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Port to listen on; 0 picks a free one.")
    ] = None,
    cpus: Annotated[
        int | None, typer.Option(min=1, help="CPUs that embedded Ray offers. Default: all.")
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(min=0, help="GPUs that embedded Ray offers. Default: all.")
    ] = None,
    ray_address: Annotated[
        str | None,
        typer.Option(help="Use this Ray cluster in place of embedded Ray.", metavar="HOST:PORT"),
    ] = None,
    database: Annotated[
        str | None, typer.Option(help="Such as postgresql://user@host/db.", metavar="URL")
    ] = None,
    storage: Annotated[
        str | None, typer.Option(help="A folder, or s3://bucket/prefix.", metavar="URL")
    ] = None,
) -> None:
    """Start the service: the API, the dashboard, the controller and, by default, Ray."""
    from pydantic import ValidationError

    from surefoot.settings import ServerSettings
    from surefoot_api.server import CannotStart, serve

    flags = {
        "home": home,
        "host": host,
        "port": port,
        "cpus": cpus,
        "gpus": gpus,
        "ray_address": ray_address,
        "database": database,
        "storage": storage,
    }
    try:
        given = {name: value for name, value in flags.items() if value is not None}
        settings = ServerSettings(**given)  # type: ignore[arg-type]
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise typer.BadParameter("; ".join(problems)) from None
    try:
        serve(settings)
    except CannotStart as problem:
        typer.echo(f"Error: {problem}", err=True)
        raise typer.Exit(1) from None
