"""Printing. Users' text is shown as it is, never read as markup or as terminal escapes."""

import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

STATE_STYLES = {
    "queued": "yellow",
    "starting": "cyan",
    "running": "cyan",
    "paused": "magenta",
    "succeeded": "green",
    "failed": "red",
    "cancelled": "dim",
}
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: object) -> str:
    """Without colour codes, and with other control characters spelled out."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], _COLOUR.sub("", str(text)))


def say(text: object) -> None:
    print(plain(text), flush=True)


def note(text: object) -> None:
    """Print to stderr, so that it stays out of a pipe."""
    print(plain(text), file=sys.stderr, flush=True)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


@contextmanager
def noting(logger: logging.Logger) -> Iterator[None]:
    """What it logs meanwhile is shown as notes."""
    logger.setLevel(logging.INFO)
    logger.addHandler(handler := _Notes())
    try:
        yield
    finally:
        logger.removeHandler(handler)


def show_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """With no headers, the rows are labels and values."""
    table = Table(box=None, pad_edge=False, show_header=bool(headers))
    for index, header in enumerate(headers or ["", ""]):
        # The first column is what one copies into the next command.
        table.add_column(_cell(header), no_wrap=index == 0, overflow="fold")
    for row in rows:
        table.add_row(*(_cell(value) for value in row))
    if sys.stdout.isatty():
        Console().print(table)
        return
    console = Console(width=100_000)
    for line in console.render_lines(table, pad=False):
        print("".join(segment.text for segment in line).rstrip())


def _cell(value: object) -> Text:
    return value if isinstance(value, Text) else Text("-" if value is None else plain(value))


def state(job: dict[str, Any]) -> Text:
    label = job["state"]
    if label in ("starting", "running") and job["wanted"] != "running":
        label = {"paused": "pausing", "cancelled": "cancelling"}[job["wanted"]]
    return Text(plain(label), STATE_STYLES.get(job["state"], ""))


def progress(job: dict[str, Any]) -> str:
    return f"{job['step']}/{job['total_steps']}" if job["total_steps"] else str(job["step"])


def asked(job: dict[str, Any]) -> str:
    least, most = job["spec"]["workers"]["min"], job["spec"]["workers"]["max"]
    return f"{least}..{most}" if most > least else str(least)


def workers(job: dict[str, Any]) -> str:
    return f"{len(job['workers'])} of {asked(job)}"


def number(value: float | str | None) -> str | None:
    return None if value is None else f"{float(value):.5g}"


def duration(seconds: float) -> str:
    whole = max(0, round(seconds))
    for large, small, names in ((86400, 3600, "dh"), (3600, 60, "hm"), (60, 1, "ms")):
        if whole >= large:
            return f"{whole // large}{names[0]}{whole % large // small:02}{names[1]}"
    return f"{whole}s"


def age(timestamp: str) -> float:
    return (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds()


def local_time(timestamp: str | None) -> str | None:
    return timestamp and f"{datetime.fromisoformat(timestamp).astimezone():%Y-%m-%d %H:%M:%S}"


def log_line(line: dict[str, Any], *, timestamps: bool = False) -> str:
    stamp = f"{local_time(line['time'])} " if timestamps else ""
    return f"{stamp}[{line['worker']}] {line['text']}"


def event_line(event: dict[str, Any]) -> str:
    step = "" if event["step"] is None else f"step {event['step']}"
    return f"{local_time(event['time'])}  {event['kind']:<14}  {step:<11}  {event['message']}"
