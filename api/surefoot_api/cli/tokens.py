"""The `token` commands."""

from typing import Annotated, Literal

import typer

from surefoot_api.cli import output
from surefoot_api.cli.options import JsonOption, connect

app = typer.Typer(help="Create, list and revoke tokens. Needs an admin's.", no_args_is_help=True)
NameArgument = Annotated[str, typer.Argument(help="Owns the jobs that the token submits.")]


@app.command()
def create(
    name: NameArgument,
    role: Annotated[
        Literal["admin", "user", "viewer"],
        typer.Option(help="A user changes only their own jobs; a viewer only reads."),
    ] = "user",
    as_json: JsonOption = False,
) -> None:
    """Print a new token. It cannot be shown again."""
    with connect() as client:
        created = client.create_token(name, role)
    if as_json:
        output.show_json(created)
    else:
        output.say(created["token"])


@app.command("list")
def list_(as_json: JsonOption = False) -> None:
    """List the named tokens."""
    with connect() as client:
        found = client.tokens()
    if as_json:
        output.show_json(found)
    else:
        rows = [(t["name"], t["role"], output.local_time(t["created_at"])) for t in found]
        output.show_table(["NAME", "ROLE", "CREATED"], rows)


@app.command()
def revoke(name: NameArgument) -> None:
    """Stop a token from working, at once. Its jobs go on."""
    with connect() as client:
        client.revoke_token(name)
    output.say(f"The token of {name} is revoked.")
