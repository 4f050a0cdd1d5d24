"""The `demo` command."""

from typing import Annotated

import typer


def demo(
    steps: Annotated[int, typer.Option(min=200, help="How long to train.")] = 1200,
    keep: Annotated[bool, typer.Option("--keep", help="Leave the server up until Ctrl-C.")] = False,
) -> None:
    """Train a small transformer through a grow, a kill and a shrink, and check the result."""
    from surefoot_api.demo.show import show

    raise typer.Exit(show(steps, keep))
