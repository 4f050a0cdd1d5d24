"""The `run` verb."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from surefoot_api.cli.local import Overrides, SpecFile, read_spec


def run(
    spec_file: SpecFile,
    overrides: Overrides = None,
    output: Annotated[Path, typer.Option(help="The script's run.output_dir.")] = Path("outputs"),
) -> None:
    """Run a job here, in one process, as the cluster would: the same params, seed and threads."""
    spec = read_spec(spec_file, overrides)
    from surefoot.rehearsal.alone import run_alone
    from surefoot.workers.process import FIXED_HASHING

    wanted = {name: spec.env.get(name, value) for name, value in FIXED_HASHING.items()}
    if not wanted.items() <= os.environ.items():  # Python reads it only as it starts
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | wanted)

    raise typer.Exit(run_alone(spec, spec_file.parent, output))
