"""The `sweep` commands. `submit` starts one."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from surefoot_api.cli import output
from surefoot_api.cli.options import (
    ExitCode,
    JsonOption,
    TimeoutOption,
    YesOption,
    connect,
    seconds_of,
)

if TYPE_CHECKING:
    from surefoot.client import Client

app = typer.Typer(
    help="Watch and steer sweeps. To start one, submit a spec that has a search section.",
    no_args_is_help=True,
)
SweepArgument = Annotated[
    str, typer.Argument(metavar="SWEEP", help="A sweep's name, id or id prefix.")
]
_ENDED = ("succeeded", "failed", "cancelled", "stopped")


@app.command("list")
def list_(as_json: JsonOption = False) -> None:
    """List sweeps, newest first."""
    with connect() as client:
        found = client.sweeps()
    if as_json:
        output.show_json(found)
    elif not found:
        output.note("No sweeps yet.")
    else:
        headers = ["ID", "NAME", "OWNER", "STATE", "ENDED", "BEST", "AGE", "REASON"]
        output.show_table(headers, map(_row, found))


def _row(sweep: dict[str, Any]) -> list[object]:
    ended = sum(sweep["counts"].get(state, 0) for state in _ENDED)
    return [
        sweep["id"],
        sweep["name"],
        sweep["owner"],
        _state(sweep),
        f"{ended}/{sweep['total_trials']}",
        output.number(sweep["best"] and sweep["best"]["value"]),
        output.duration(output.age(sweep["created_at"])),
        sweep["reason"],
    ]


@app.command()
def status(sweep: SweepArgument, as_json: JsonOption = False) -> None:
    """Show a sweep, its best trial and all the others."""
    with connect() as client:
        found = client.sweep(sweep)
    if as_json:
        output.show_json(found)
        return
    search, best = found["spec"]["search"], found["best"]
    plan = f"{found['total_trials']} trials, {search['parallel']} at a time"
    rows = {
        "Sweep": f"{found['name']} ({found['id']})",
        "State": _state(found),
        "Reason": found["reason"],
        "Search": f"{search['goal']} {search['metric']} by {search['method']}; {plan}",
        "Best": best and _summary(found, best),
        "Owner": found["owner"],
        "Submitted": output.local_time(found["created_at"]),
        "Finished": output.local_time(found["finished_at"]),
        "GPU-hours": f"{found['gpu_seconds'] / 3600:.2f}",
    }
    output.show_table([], [(label, value) for label, value in rows.items() if value])
    if found["trials"]:
        print()
        names = list(search["params"])
        output.show_table(
            ["TRIAL", "JOB", "STATE", "STEP", search["metric"], *names],
            [
                [
                    *(t["number"], t["job_id"], _state(t), t["step"], output.number(t["value"])),
                    *(_shown(t["params"][name]) for name in names),
                ]
                for t in found["trials"]
            ],
        )


@app.command()
def wait(sweep: SweepArgument, timeout: TimeoutOption = None, as_json: JsonOption = False) -> None:
    """Wait for a sweep to finish. Exits 0 if it succeeded, 3 failed, 4 cancelled, 5 on timeout."""
    seconds = seconds_of(timeout)
    with connect() as client:
        finished = client.wait_sweep(sweep, seconds)
    if as_json:
        output.show_json(finished)
    conclude(finished)


@app.command()
def cancel(sweep: SweepArgument, as_json: JsonOption = False) -> None:
    """Launch no more trials, and cancel those under way."""
    with connect() as client:
        _report(client.cancel_sweep(sweep), as_json)


@app.command()
def resume(sweep: SweepArgument, as_json: JsonOption = False) -> None:
    """Go on with a cancelled sweep, and with the trials that were cancelled with it."""
    with connect() as client:
        _report(client.resume_sweep(sweep), as_json)


@app.command()
def delete(sweep: SweepArgument, yes: YesOption = False) -> None:
    """Remove a finished sweep for good, with all its trials' jobs and files."""
    with connect() as client:
        found = client.sweep(sweep)
        label = output.plain(f"{found['name']} ({found['id']})")
        if not yes:
            typer.confirm(f"Delete {label}, its trials and all their files?", abort=True)
        client.delete_sweep(found)
    output.say(f"{label} is deleted.")


def follow(client: "Client", sweep: dict[str, Any]) -> dict[str, Any]:
    """Print a line whenever a trial changes its state."""
    states: dict[int, str] = {}
    for now in client.watch_sweep(sweep):
        if now["reason"] != sweep["reason"] and now["reason"].startswith("Cannot"):
            output.note(f"* {now['reason']}")
        for trial in now["trials"]:
            if states.get(trial["number"]) != trial["state"] and trial["state"] != "starting":
                why = f". {trial['reason']}" if trial["state"] in ("failed", "stopped") else ""
                output.note(f"* {trial['state']:<9}  {_summary(now, trial)}{why}")
                states[trial["number"]] = trial["state"]
        sweep = now
    return sweep


def conclude(sweep: dict[str, Any]) -> None:
    output.note(f"{sweep['name']} ({sweep['id']}) {sweep['state']}: {sweep['reason']}")
    if sweep["best"]:
        output.note(f"Best: {_summary(sweep, sweep['best'])}")
    if sweep["state"] != "succeeded":
        raise typer.Exit(ExitCode.FAILED if sweep["state"] == "failed" else ExitCode.CANCELLED)


def _summary(sweep: dict[str, Any], trial: dict[str, Any]) -> str:
    params = " ".join(f"{name}={_shown(value)}" for name, value in trial["params"].items())
    text = f"trial {trial['number']} ({trial['job_id'] or 'deleted'}) with {params}"
    if trial["value"] is None:
        return text
    return f"{text}: {sweep['spec']['search']['metric']} {output.number(trial['value'])}"


def _shown(value: Any) -> str | None:
    if isinstance(value, float):
        return output.number(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _state(found: dict[str, Any]) -> Text:
    return Text(output.plain(found["state"]), output.STATE_STYLES.get(found["state"], "dim"))


def _report(sweep: dict[str, Any], as_json: bool) -> None:
    if as_json:
        output.show_json(sweep)
    else:
        output.say(f"{sweep['name']} ({sweep['id']}) is {sweep['state']}.")
