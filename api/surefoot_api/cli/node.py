"""The `node` command."""

import json
import os
import socket
import sys
from pathlib import Path
from typing import Annotated

import typer

from surefoot.home import CLUSTER_TOKEN_FILE, find_home, lasting_secret
from surefoot_api.cli.local import refuse

_PORT = 6379


def node(
    head: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Begin a cluster, on this address of this machine."),
    ] = None,
    join: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Join the cluster whose head is there.")
    ] = None,
    token_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help=f"Default: {CLUSTER_TOKEN_FILE} in the home folder."),
    ] = None,
    cpus: Annotated[int | None, typer.Option(min=0, help="CPUs to offer. Default: all.")] = None,
    gpus: Annotated[int | None, typer.Option(min=0, help="GPUs to offer. Default: all.")] = None,
    labels: Annotated[
        list[str] | None,
        typer.Option("--label", metavar="KEY=VALUE", help="For resources.labels; may be repeated."),
    ] = None,
) -> None:
    """Make this machine a node of a cluster, until Ctrl-C. It joins again by itself."""
    if (head is None) == (join is None):
        refuse("Give --head ADDRESS on the first machine, and --join ADDRESS on the others.")
    if wrong := [label for label in labels or () if "=" not in label]:
        refuse(f"--label {wrong[0]}: write KEY=VALUE.")
    host, port = _split(head or join or "")
    if head is not None:
        _require_own(host, port)
    path = token_file or find_home() / CLUSTER_TOKEN_FILE
    if token_file or not os.environ.get("RAY_AUTH_TOKEN"):
        if join is not None and not path.exists():
            refuse(
                f"{path} is missing. Copy it from the head, which has made it, or name it with "
                "--token-file."
            )
        try:
            os.environ["RAY_AUTH_TOKEN"] = lasting_secret(path)
        except (OSError, ValueError) as error:
            refuse(f"Cannot use {path} as the cluster's token: {error}")
    options = {"head": head is not None, "host": host, "port": port, "cpus": cpus, "gpus": gpus}
    options["labels"] = dict(label.split("=", 1) for label in labels or ())
    # It runs Ray, which this package never imports.
    command = [sys.executable, "-P", "-m", "surefoot_actors.node", json.dumps(options)]
    os.execv(sys.executable, command)


def _split(address: str) -> tuple[str, int]:
    host, colon, port = address.strip().partition(":")
    if not host or (colon and not (port.isdecimal() and 0 < int(port) < 65536)):
        refuse(f"{address!r} is no address. Write HOST or HOST:PORT, such as 10.0.0.5.")
    try:
        socket.gethostbyname(host)
    except (OSError, UnicodeError):
        refuse(f"The name {host!r} is not known here. Give the head's IPv4 address.")
    return host, int(port or _PORT)


def _require_own(host: str, port: int) -> None:
    if host == "0.0.0.0":
        refuse("--head takes the one address at which the other machines reach this one.")
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        refuse(
            f"Cannot listen on {host}:{port}: {error.strerror}. --head takes an address of this "
            "machine, as `hostname -I` lists them, with a free port."
        )
