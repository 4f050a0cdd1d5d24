"""The `soak` command."""

import json
import os
import sys
from typing import Annotated

import typer


def soak(
    faults: Annotated[int, typer.Option(min=1, help="How many faults to throw.")] = 50,
    seed: Annotated[int, typer.Option(help="Chooses the faults and their order.")] = 0,
    nodes: Annotated[int, typer.Option(min=3, max=16, help="Ray nodes to start.")] = 3,
    hosts: Annotated[
        bool, typer.Option("--hosts", help="Give each node a network, and cut links. Needs root.")
    ] = False,
    only: Annotated[
        list[str] | None, typer.Option(metavar="FAULT", help="Throw only these kinds.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="In the jobs' spec, such as shard=full."),
    ] = None,
) -> None:
    """Throw random faults at jobs on a private local cluster, and check every job's digest."""
    # It runs Ray, which this package never imports.
    command = [sys.executable, "-P", "-m", "surefoot_harness.soak"]
    command += [str(faults), str(seed), str(nodes), "hosts" if hosts else "loopback"]
    os.execv(sys.executable, [*command, json.dumps(overrides or []), *(only or ())])
