"""The commands that only read."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from surefoot.jobs.states import State
from surefoot_api.cli import output
from surefoot_api.cli.options import JobArgument, JsonOption, connect

FollowOption = Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job finishes.")]
RecordsJson = Annotated[
    bool, typer.Option("--json", help="Print a JSON list; with --follow, one object per line.")
]
_STALE_SECONDS = 30


def ps(
    state: Annotated[list[State] | None, typer.Option(help="Only jobs in this state.")] = None,
    owner: Annotated[str | None, typer.Option(help="Only this token's jobs.")] = None,
    search: Annotated[str | None, typer.Option(help="Words in a name, id or owner.")] = None,
    limit: Annotated[
        int, typer.Option("--limit", "-n", min=1, max=10**6, help="At most so many.")
    ] = 50,
    everything: Annotated[bool, typer.Option("--all", "-a", help="No limit.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List jobs, newest first."""
    with connect() as client:
        most = None if everything else limit + 1
        jobs = client.jobs(state=state or (), owner=owner, search=search, limit=most)
    shown = jobs if everything else jobs[:limit]
    if as_json:
        output.show_json(shown)
    elif not jobs:
        output.note("No jobs match." if state or owner or search else "No jobs yet.")
    else:
        headers = ["ID", "NAME", "OWNER", "STATE", "STEP", "WORKERS", "LOSS", "AGE", "REASON"]
        output.show_table(headers, map(_row, shown))
    if len(jobs) > len(shown):
        output.note("There are older jobs; --all lists them.")


def _row(job: dict[str, Any]) -> list[object]:
    return [
        job["id"],
        job["name"],
        job["owner"],
        output.state(job),
        output.progress(job),
        output.workers(job),
        output.number(job["latest"].get(job["loss_name"])),
        output.duration(output.age(job["created_at"])),
        job["reason"],
    ]


def status(job: JobArgument, as_json: JsonOption = False) -> None:
    """Show one job, its workers, and whether more would help."""
    with connect() as client:
        found = client.job(job)
        speedup = client.speedup(found)
    if as_json:
        output.show_json({**found, "speedup": speedup})
        return
    if found["error"]:
        output.say(f"{found['error'].rstrip()}\n")
    spec, latest = found["spec"], found["latest"].items()
    each = f"{spec['resources']['gpu']} GPU and {spec['resources']['cpu']:g} CPU"
    used = f"{output.duration(found['seconds_run'])}, {found['gpu_seconds'] / 3600:.2f} GPU-hours"
    scale = speedup["noise_scale"]
    noise = "" if scale is None else f"; the gradient's noise scale is {scale:.0f}"
    rows = {
        "Job": f"{found['name']} ({found['id']})",
        "State": output.state(found),
        "Reason": found["reason"],
        "Step": output.progress(found),
        "Time left": found["seconds_left"] and output.duration(found["seconds_left"]),
        "Metrics": "  ".join(f"{k} {output.number(v)}" for k, v in latest if k[:4] != "sys/"),
        "Workers": f"{output.workers(found)}, each with {each}",
        "Advice": speedup["items"] and speedup["advice"],
        "Batch": speedup["batch_size"] and f"{speedup['batch_size']} samples{noise}",
        "Sweep": found["sweep_id"],
        "Entrypoint": spec["entrypoint"],
        "Params": spec["params"] and json.dumps(spec["params"], ensure_ascii=False),
        "Owner": found["owner"],
        "Priority": str(spec["priority"]),
        "Submitted": output.local_time(found["created_at"]),
        "Finished": output.local_time(found["finished_at"]),
        "Ran for": found["started_at"] and used,
        "Digest": found["digest"],
    }
    output.show_table([], [(label, value) for label, value in rows.items() if value])
    if found["workers"]:
        print()
        output.show_table(
            ["WORKER", "STATE", "NODE", "PID", "GPU", ""],
            [
                (w["id"], w["state"], w["node"][:8], w["pid"], w["gpu"], "leader" * w["leader"])
                for w in found["workers"]
            ],
        )
    if len(speedup["items"]) > 1:
        print()
        output.show_table(["WORKERS", "STEP", "SPEED-UP", "COST", ""], _speedup_rows(speedup))


def _speedup_rows(speedup: dict[str, Any]) -> Iterator[tuple[object, ...]]:
    """Counts up to 8, those that were measured, the last, and the first past each power of two."""
    magnitude = 3
    for item in speedup["items"]:
        workers, seconds = item["workers"], item["step_seconds"]
        doubled = workers.bit_length() > magnitude
        if workers < 8 or doubled or item["measured"] or item is speedup["items"][-1]:
            magnitude = max(magnitude, workers.bit_length())
            step = f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"
            source = "measured" if item["measured"] else "predicted"
            yield workers, step, f"{item['speedup']:.2f}x", f"{item['cost']:.2f}x", source


def logs(
    job: JobArgument,
    follow: FollowOption = False,
    worker: Annotated[str | None, typer.Option(help="Only this worker's lines.")] = None,
    search: Annotated[str | None, typer.Option(help="Only lines that hold this text.")] = None,
    tail: Annotated[
        int | None, typer.Option("--tail", "-n", min=1, max=10_000, help="Only the last lines.")
    ] = None,
    timestamps: Annotated[bool, typer.Option("--timestamps", "-t", help="Show times.")] = False,
    as_json: RecordsJson = False,
) -> None:
    """Print what a job's script printed."""
    expected = None if tail else 1

    def show(line: dict[str, Any]) -> str:
        nonlocal expected
        if expected and line["id"] > expected and not (worker or search):
            output.note(f"({line['id'] - expected} lines were rotated out)")
        expected = line["id"] + 1
        return output.log_line(line, timestamps=timestamps)

    with connect() as client:
        lines = client.logs(job, follow=follow, worker=worker, search=search, tail=tail)
        _print(lines, show, follow, as_json)


def events(job: JobArgument, follow: FollowOption = False, as_json: RecordsJson = False) -> None:
    """Print what happened to a job."""
    with connect() as client:
        _print(client.events(job, follow=follow), output.event_line, follow, as_json)


def _print(
    records: Iterable[dict[str, Any]],
    show: Callable[[dict[str, Any]], str],
    follow: bool,
    as_json: bool,
) -> None:
    if as_json and not follow:
        output.show_json(list(records))
        return
    for record in records:
        output.say(json.dumps(record) if as_json else show(record))


def metrics(
    job: JobArgument,
    names: Annotated[list[str] | None, typer.Argument(help="Default: all of the script's.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every point.")] = False,
) -> None:
    """Summarise a job's metrics."""
    from pydantic_core import to_json

    with connect() as client:
        found = client.metrics(job, names or ())
    if as_json:
        output.show_json(json.loads(to_json(found, inf_nan_mode="strings")))
        return
    rows = []
    for name, series in found.items():
        numbers = [value for value in series["value"] if not math.isnan(value)]
        figures = (series["value"][-1], min(numbers, default=None), max(numbers, default=None))
        rows.append((name, len(series["step"]), series["step"][-1], *map(output.number, figures)))
    output.show_table(["METRIC", "POINTS", "STEP", "LAST", "MIN", "MAX"], rows)


def dashboard(
    job: Annotated[str | None, typer.Argument(metavar="[JOB]", help="Open at this job.")] = None,
) -> None:
    """Print a link that signs a browser in. It holds your token, so keep it to yourself."""
    from surefoot_dashboard.sign_in_url import sign_in_link

    with connect() as client:
        page = f"&next=/jobs/{client.job(job)['id']}" if job else ""
        output.say(sign_in_link(client.url, client.token) + page)


def cluster(as_json: JsonOption = False) -> None:
    """Show the nodes, who holds them, and what is waiting."""
    with connect() as client:
        view = client.cluster()
    if (age := output.age(view["time"])) > _STALE_SECONDS:
        output.note(f"The controller last saw the cluster {output.duration(age)} ago.")
    if as_json:
        output.show_json(view)
        return
    headers = ["NODE", "HOST", "CPUS", "GPUS", "MEMORY", "NOTES", "WORKERS"]
    output.show_table(headers, map(_node_row, view["nodes"]))
    if view["waiting"]:
        print()
        columns = ["job_id", "name", "owner", "priority", "workers", "reason"]
        output.show_table(
            ["WAITING", "NAME", "OWNER", "PRIORITY", "WORKERS", "REASON"],
            [[job[column] for column in columns] for job in view["waiting"]],
        )
    for demand in view["demand"]:
        output.say(
            f"The autoscaler was asked for {demand['workers']} of {demand['job_name']}'s workers."
        )


def _node_row(node: dict[str, Any]) -> list[object]:
    notes = [*(it for it in ("head", "draining", "unreachable") if node[it]), node["accelerator"]]
    return [
        node["id"][:8],
        node["hostname"],
        f"{node['cpus_used']:g}/{node['cpus']:g}",
        f"{node['gpus_used']:g}/{node['gpus']:g}",
        decimal(node["memory_bytes"]),
        ", ".join(filter(None, notes)) or None,
        ", ".join(f"{worker['job_name']}:{worker['id']}" for worker in node["workers"]) or None,
    ]
