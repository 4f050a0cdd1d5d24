"""The `verify` command."""

import typer

from surefoot_api.cli.local import Overrides, SpecFile, enter_environment, read_spec, refuse


def verify(spec_file: SpecFile, overrides: Overrides = None) -> None:
    """Check here that a script gives the same results through resizes, kills and resumes."""
    spec = read_spec(spec_file, overrides)
    if spec.pip:
        enter_environment(spec, spec_file.parent)
    from surefoot.client.errors import ClientError
    from surefoot.local_runner import verify as runner

    try:
        verdict = runner.verify(spec, spec_file.parent, typer.echo)
    except ClientError as error:
        refuse(str(error))
    typer.echo(verdict.explanation)
    raise typer.Exit(0 if verdict.same else 1)
