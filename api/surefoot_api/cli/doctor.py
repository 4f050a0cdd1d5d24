"""The `doctor` command."""

from dataclasses import asdict

import typer

from surefoot_api.cli import output
from surefoot_api.cli.options import ExitCode, JsonOption, connect


def doctor(as_json: JsonOption = False) -> None:
    """Check each node, the links between them, and a small job through a kill."""
    from surefoot.doctor.examination import examine

    with connect() as client:
        findings = examine(client, output.note)
    faults = [it for it in findings if it.status == "fault"]
    if as_json:
        output.show_json({"ok": not faults, "findings": list(map(asdict, findings))})
    else:
        rows = [(it.node, it.check, it.status, it.detail) for it in findings]
        output.show_table(["NODE", "CHECK", "RESULT", "DETAIL"], rows)
        for finding in (it for it in findings if it.remedy):
            output.say(f"\n{finding.node}, {finding.check}: {finding.remedy}")
        output.say(f"\n{len(faults) or 'No'} fault{'s' * (len(faults) != 1)}.")
    if faults:
        raise typer.Exit(ExitCode.ERROR)
