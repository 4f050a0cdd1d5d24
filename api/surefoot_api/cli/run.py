"""The `run` command."""

from pathlib import Path
from typing import Annotated

import typer

from surefoot_api.cli.local import Overrides, SpecFile, enter_environment, read_spec


def run(
    spec_file: SpecFile,
    overrides: Overrides = None,
    output: Annotated[Path, typer.Option(help="The script's run.output_dir.")] = Path("outputs"),
) -> None:
    """Run a job here, in one process, as the cluster would: the same params, seed and threads."""
    spec = read_spec(spec_file, overrides)
    enter_environment(spec, spec_file.parent)
    from surefoot.local_runner.alone import run_alone

    raise typer.Exit(run_alone(spec, spec_file.parent, output))
