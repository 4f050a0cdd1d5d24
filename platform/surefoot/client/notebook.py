"""A job in a notebook's cell: its progress and its chart, kept up to date."""

import math
import sys
import threading
import time
from collections.abc import Callable
from html import escape
from typing import Any

from surefoot.client.connection import Connection, Json
from surefoot.client.errors import ApiError, ClientError
from surefoot.jobs.states import FINISHED

_EVERY = 2.0  # seconds
_WIDTH, _HEIGHT, _MARGIN = 480, 140, 56
_MOST_CHARTS = 4


def shown(job: Json, connect: Callable[[], Connection]) -> Json:
    """Outside IPython, the plain dict."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return job if shell is None else _LiveJob(job, connect)


class _LiveJob(dict[str, Any]):
    def __init__(self, job: Json, connect: Callable[[], Connection]) -> None:
        super().__init__(job)
        self._connect = connect

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def _ipython_display_(self) -> None:
        connection = self._connect()
        bundle, finished = _look(connection, self)
        handle = sys.modules["IPython.display"].display(bundle, raw=True, display_id=True)

        def follow(finished: bool) -> None:
            while not finished:
                time.sleep(_EVERY)
                bundle, finished = _look(connection, self)
                handle.update(bundle, raw=True)
            connection.close()

        threading.Thread(target=follow, args=[finished], daemon=True).start()


def _look(connection: Connection, job: Json) -> tuple[dict[str, str], bool]:
    route = f"/jobs/{job['id']}"
    try:
        job = connection.call("GET", route)
        names = [
            it
            for it in connection.call("GET", f"{route}/metrics/names")["items"]
            if not it.startswith("sys/")
        ]
        query = {"name": sorted(names, key=lambda it: it != "loss")[:_MOST_CHARTS], "buckets": 200}
        curves = connection.call("GET", f"{route}/metrics/curves", query)["items"] if names else []
    except ClientError as error:
        return {"text/plain": f"{job['name']}: {error}"}, isinstance(
            error, ApiError
        ) and error.status < 500
    total = job["total_steps"]
    text = (
        f"{job['name']} is {job['state']}, at step {job['step']}{f' of {total}' if total else ''}."
    )
    bar = f'<progress value="{job["step"]:d}" max="{total:d}"></progress>' if total else ""
    link = f'<a href="{escape(connection.url + route)}">{escape(job["id"])}</a>'
    error_text = f"<pre>{escape(job['error'])}</pre>" if job["error"] else ""
    parts = f"<p><b>{escape(text)}</b> {bar} {link}<br>{escape(job['reason'])}</p>{error_text}"
    html = parts + "".join(map(_chart, curves))
    return {"text/plain": f"{text} {job['reason']}", "text/html": html}, job["state"] in FINISHED


def _chart(curve: Json) -> str:
    pairs = zip(curve["step"], map(float, curve["value"]), strict=True)
    if not (points := [(step, value) for step, value in pairs if math.isfinite(value)]):
        return ""
    (first, last), (low, high) = ((min(it), max(it)) for it in zip(*points, strict=True))
    line = " ".join(
        f"{_MARGIN + (step - first) / (last - first or 1) * (_WIDTH - _MARGIN - 4):.1f},"
        f"{20 + (high - value) / (high - low or 1) * (_HEIGHT - 36):.1f}"
        for step, value in points
    )
    labels = [
        (_MARGIN, 12, "start", f"{curve['name']}: {points[-1][1]:.4g}"),
        (_MARGIN - 4, 24, "end", f"{high:.3g}"),
        (_MARGIN - 4, _HEIGHT - 14, "end", f"{low:.3g}"),
        (_WIDTH, _HEIGHT - 2, "end", f"step {last}"),
    ]
    texts = "".join(
        f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
        for x, y, anchor, text in labels
    )
    return (
        f'<svg width="{_WIDTH}" height="{_HEIGHT}" font-size="11" fill="currentColor" role="img">'
        f'{texts}<polyline points="{line}" fill="none" stroke="#2f6fdd" stroke-width="1.5"/></svg>'
    )
