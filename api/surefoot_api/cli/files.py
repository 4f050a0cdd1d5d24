"""The commands for a job's files."""

import logging
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.filesize import decimal

from surefoot_api.cli import output
from surefoot_api.cli.options import ExitCode, JobArgument, JsonOption, connect


def artifacts(job: JobArgument, as_json: JsonOption = False) -> None:
    """List what a job wrote to run.output_dir."""
    with connect() as client:
        found = client.artifacts(job)
    if as_json:
        output.show_json(found)
    else:
        output.show_table(["PATH", "SIZE"], [(a["path"], decimal(a["size"])) for a in found])


def checkpoints(job: JobArgument, as_json: JsonOption = False) -> None:
    """List a job's checkpoints, newest first."""
    with connect() as client:
        found = client.checkpoints(job)
    if as_json:
        output.show_json(found)
        return
    rows = [
        (c["name"], c["step"], output.local_time(c["created_at"]), decimal(c["size"]), _reason(c))
        for c in found
    ]
    output.show_table(["NAME", "STEP", "SAVED", "SIZE", "REASON"], rows)


def _reason(checkpoint: dict[str, Any]) -> str:
    best = checkpoint.get("best")
    return checkpoint["reason"] + ("" if best is None else f"; the best, with {best:.6g}")


def export(
    job: JobArgument,
    format: Annotated[Literal["csv", "tensorboard"], typer.Option(help="The file's kind.")] = "csv",
    names: Annotated[
        list[str] | None, typer.Option("--name", help="Only this metric; may be repeated.")
    ] = None,
    system: Annotated[bool, typer.Option("--system", help="With Surefoot's own series.")] = False,
    path: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Default: ID.csv, or the folder runs/ID."),
    ] = None,
) -> None:
    """Save a job's metrics as CSV, or for TensorBoard with its images, text and histograms."""
    with connect() as client, output.noting(logging.getLogger("surefoot.client")):
        found = client.job(job)
        name = Path(found["id"]).name
        path = path or Path(f"{name}.csv" if format == "csv" else f"runs/{name}")
        output.say(client.export(found, path, format, names or (), system=system))


def download(
    job: JobArgument,
    paths: Annotated[
        list[str] | None, typer.Argument(help="Files or folders. Default: all.")
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="Default: outputs/ and the job's id."),
    ] = None,
    checkpoint: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Save this checkpoint, `latest` or `best`, instead."),
    ] = None,
    weights: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Save this tracked module as NAME.safetensors, instead."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace local files that differ.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Save a job's artifacts, whatever its state."""
    if weights is not None and paths:
        raise typer.BadParameter("it saves one file, so it takes no paths", param_hint="--weights")
    with connect() as client:
        found = client.job(job)
        folder = folder or Path("outputs", Path(found["id"]).name)
        if weights is None:
            saved = client.download(
                found, folder, paths or (), checkpoint=checkpoint, overwrite=overwrite
            )
        else:
            saved = [folder / f"{Path(weights).name}.safetensors"]
            written = client.download_weights(
                found, weights, saved[0], checkpoint=checkpoint or "latest", overwrite=overwrite
            )
            output.note(f"The weights after step {written['step']}.")
            if left_out := written["left_out"]:
                output.note(f"Left out, as they are no dense tensors: {', '.join(left_out)}")
    if not saved:
        output.note(
            f"Error: The job has published nothing from run.output_dir. Its state is "
            f"{found['state']}. `--checkpoint latest` saves a checkpoint, if it has one."
        )
        raise typer.Exit(ExitCode.ERROR)
    if as_json:
        output.show_json([str(path) for path in saved])
    else:
        output.say("\n".join(map(str, saved)))
