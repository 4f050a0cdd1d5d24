"""The `surefoot` command. Commands import their dependencies lazily, to keep `--help` quick."""

from collections.abc import Callable
from typing import Annotated

import typer

from surefoot_api.cli import (
    debug,
    demo,
    doctor,
    files,
    inspect,
    node,
    run,
    server,
    soak,
    steer,
    submit,
    sweeps,
    tokens,
    verify,
)

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"surefoot {version('surefoot')}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["--help", "-h"]})
def _surefoot(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Elastic PyTorch training on Ray.

    Verbs find a local server by themselves. For another, set SUREFOOT_URL and SUREFOOT_TOKEN.
    """


_VERBS: dict[str, list[Callable[..., None]]] = {
    "Start": [demo.demo, server.server, submit.submit, run.run, verify.verify, soak.soak],
    "Cluster": [node.node, doctor.doctor],
    "Watch": [
        inspect.ps,
        inspect.status,
        inspect.logs,
        inspect.events,
        inspect.metrics,
        debug.stack,
        debug.profile,
        submit.wait,
        inspect.cluster,
        inspect.dashboard,
    ],
    "Steer": [steer.scale, steer.priority, steer.pause, steer.resume, steer.cancel, steer.delete],
    "Files": [files.download, files.artifacts, files.checkpoints, files.export],
}
for _panel, _verbs in _VERBS.items():
    for _verb in _verbs:
        # Otherwise a negative priority would be taken for an option.
        _settings = {"ignore_unknown_options": _verb is steer.priority}
        app.command(rich_help_panel=_panel, context_settings=_settings)(_verb)
app.add_typer(sweeps.app, name="sweep", rich_help_panel="Sweeps")
app.add_typer(tokens.app, name="token", rich_help_panel="Access")


def main() -> None:
    app(prog_name="surefoot")
