"""Passes on what one run of a rank logs: through `run.log`, and to TensorBoard."""

import base64
import json
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from surefoot.protocol import messages as m
from surefoot.protocol.reports import MediaItem, MetricPoint, Request
from surefoot.workers.profiling import path_of
from surefoot.workers.time_budget import TimeBudget
from surefoot.workers.torchrun.event_files import EventFiles
from surefoot.workers.torchrun.lasting_folders import LastingFolders
from surefoot.workers.worker import Worker

_EVERY = 0.5  # seconds


class Reporter:
    def __init__(self, worker: Worker, order: m.Spawn, folders: LastingFolders) -> None:
        self.folder = worker.folder / f"rank-{order.generation}"
        self.params_read: set[str] = set()
        self.logged_at = time.monotonic()
        self._worker, self._generation, self._folders = worker, order.generation, folders
        self._step, self._names = order.step, set[str]()  # for a `run.log` without a step
        self._events = (
            EventFiles(EventFiles.sizes(folders.written())) if order.env["RANK"] == "0" else None
        )
        self.folder.mkdir()
        self._lines, self._partial = (self.folder / m.RANK_LINES).open("a+"), ""
        self._budget, self._ended = TimeBudget(), threading.Event()
        self._thread = threading.Thread(target=self._keep_reporting, daemon=True)
        self._thread.start()

    def ask_for_profile(self, request: Request, rank_pid: int) -> None:
        path = path_of(request.number, self._worker.channel.worker)
        asked = vars(request) | {"path": path, "target": str(self.folder / path)}
        (self.folder / m.PROFILE_REQUEST).write_text(json.dumps(asked))
        with suppress(ProcessLookupError):
            os.kill(rank_pid, signal.SIGURG)  # which is ignored unless it has a handler

    def finish(self) -> None:
        self._ended.set()
        self._thread.join()
        self._lines.close()

    def _keep_reporting(self) -> None:
        last = False
        while not last:
            last = self._ended.wait(_EVERY)
            *lines, self._partial = (self._partial + self._lines.read()).split("\n")
            records = [it for line in lines for it in self._take(json.loads(line))]
            if self._events is not None and (last or not self._budget.delay):
                with self._budget.spending(), suppress(Exception):  # a chart is not worth a worker
                    for point in self._events.new_points(self._folders.written()):
                        records.append(point)
            if records:
                # Another series may count epochs.
                last_one = max(records, key=lambda it: it.step)
                first = min(it.step for it in records if it.name == last_one.name)
                self.logged_at = time.monotonic()
                self._worker.channel.record(*records)
                self._worker.channel.send(m.Logged(self._generation, first, last_one.step))

    def _take(self, line: dict[str, Any]) -> Iterator[MetricPoint | MediaItem]:
        self.params_read.update(line.get("read", ()))
        if "profiled" in line:
            self._answer(line["profiled"], line["problem"])
        if "numbers" not in line:
            return
        names, now = line["numbers"].keys() | line["media"].keys(), time.time()
        if line["step"] is not None:
            self._step, self._names = max(line["step"], 0), set()
        elif names & self._names:
            self._step, self._names = self._step + 1, set()
        self._names |= names
        for name, value in line["numbers"].items():
            yield MetricPoint(now, name, self._step, value)
        for name, (kind, data) in line["media"].items():
            yield MediaItem(now, name, self._step, kind, base64.b64decode(data))

    def _answer(self, asked: dict[str, Any], problem: str | None) -> None:
        request, channel = Request(asked["number"], "profile", asked["steps"]), self._worker.channel
        if problem:
            channel.answer(request, f"takes no profile, as {problem}.")
        else:
            channel.send(m.Profiled(asked["path"], Path(asked["target"]).read_bytes()))
            Path(asked["target"]).unlink()
            text = f"has profiled {request.steps} steps: {asked['path']}."
            channel.answer(request, text, path=asked["path"])
