"""`surefoot demo`: a real server and a real job, resized and hit by a kill."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from surefoot.client import Client, ClientError
from surefoot.home import TOKEN_FILE, URL_FILE
from surefoot.jobs.states import FINISHED
from surefoot_dashboard.sign_in_url import sign_in_link

Job = dict[str, Any]

_SUREFOOT = [sys.executable, "-m", "surefoot_api.cli"]
_POLL_SECONDS = 0.2
_console = Console(markup=False, highlight=False, soft_wrap=True)


class _DemoFailed(Exception):
    """The demo cannot show what it set out to."""


def show(steps: int, keep: bool) -> int:
    """Returns an exit status."""
    with tempfile.TemporaryDirectory(prefix="surefoot-demo-") as name:
        folder = Path(name)
        spec = shutil.copytree(Path(__file__).with_name("job"), folder / "job") / "job.yaml"
        length = f"params.steps={steps}"
        try:
            with _server(folder / "home") as client:
                job = client.submit(spec, overrides=[length])
                link = _link(client, f"/jobs/{job['id']}", folder / "home")
                _console.print(f"Submitted a small transformer over REST. Watch it at\n{link}\n")
                job = _resize_and_kill(client, job, steps)
                _summarise(client, job, folder)
                same = _compare(job, spec, length, folder)
                if keep:
                    _console.print(f"\nThe server stays up until Ctrl-C:\n{link}")
                    with suppress(KeyboardInterrupt):
                        signal.pause()
        except (_DemoFailed, ClientError) as error:
            print(f"Error: {error}", file=sys.stderr)
            return 1
    return 0 if same else 1


def _link(client: Client, page: str, home: Path) -> str:
    if sys.stdout.isatty():
        return f"{sign_in_link(client.url, client.token)}&next={page}"
    return f"{client.url}{page} (the token is in {home / TOKEN_FILE})"  # and not in a log


@contextmanager
def _server(home: Path) -> Iterator[Client]:
    """Its settings are the demo's own, whatever server this shell is set up for."""
    home.mkdir()
    options = ["--home", str(home), "--port", "0", "--cpus", "2", "--gpus", "0"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SUREFOOT_")}
    _console.print("Starting a server, with Ray on loopback.")
    with (home / "log").open("w") as log:
        server = subprocess.Popen(
            [*_SUREFOOT, "server", *options], stdout=log, stderr=log, env=environment
        )
    try:
        while not (home / URL_FILE).exists():
            with suppress(subprocess.TimeoutExpired):
                server.wait(_POLL_SECONDS)
                raise _DemoFailed(f"The server did not start.\n{(home / 'log').read_text()}")
        url, token = ((home / name).read_text().strip() for name in (URL_FILE, TOKEN_FILE))
        with Client(url, token) as client:
            yield client
    finally:
        server.terminate()
        server.wait()


def _resize_and_kill(client: Client, job: Job, steps: int) -> Job:
    columns = TextColumn("step"), MofNCompleteColumn(), BarColumn(), TimeElapsedColumn()
    reason = TextColumn("{task.description}", markup=False)
    with Progress(*columns, reason, console=_console) as bar:
        task = bar.add_task("", total=steps)

        def until(condition: Callable[[Job], bool]) -> Job:
            while True:
                now = client.job(job)
                bar.update(task, completed=now["step"], description=now["reason"])
                if now["state"] in ("failed", "cancelled"):
                    raise _DemoFailed(f"The job has {now['state']}: {now['reason']}")
                if condition(now):
                    return now
                if now["state"] in FINISHED:
                    raise _DemoFailed("The job ended before every upset was tried. Raise --steps.")
                time.sleep(_POLL_SECONDS)

        def at(part: float, workers: int, doing: str, without: int | None = None) -> Job:
            def reached(now: Job) -> bool:
                training = [w["pid"] for w in now["workers"] if w["state"] == "training"]
                enough = len(training) == workers and without not in training
                return enough and now["step"] >= part * steps

            now = until(reached)
            _console.print(f"Step {now['step']}: {doing}")
            return now

        at(0.1, 1, "growing to two workers.")
        client.scale(job, 2)
        leader = at(0.35, 2, "sending the first worker SIGKILL.")["workers"][0]["pid"]
        os.kill(leader, signal.SIGKILL)
        at(0.7, 2, "it has been replaced. Shrinking to one worker.", without=leader)
        client.scale(job, 1)
        return until(lambda now: now["state"] == "succeeded")


def _summarise(client: Client, job: Job, folder: Path) -> None:
    losses = client.metrics(job, "loss")["loss"]["value"]
    cuts = [len(losses) * part // 6 for part in range(7)]
    means = [fmean(losses[start:stop]) for start, stop in pairwise(cuts)]
    _console.print(f"\nLoss: {' → '.join(f'{loss:.2f}' for loss in [losses[0], *means])}")
    (sample,) = client.download(job, folder, "sample.txt")
    _console.print(f"It writes: {sample.read_text(encoding='utf-8')}\n")
    for event in client.events(job):
        if event["kind"] == "recovered":
            seconds, redone = event["data"]["seconds"], event["data"]["steps_redone"]
            _console.print(f"The kill stalled training for {seconds:.2f} s; {redone} steps redone.")


def _compare(job: Job, spec: Path, length: str, folder: Path) -> bool:
    _console.print("\nNow the same job in one undisturbed process, with `surefoot run`.")
    command = [*_SUREFOOT, "run", str(spec), "--set", length, "--output", str(folder / "alone")]
    alone = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if alone.returncode:
        raise _DemoFailed("`surefoot run` failed.")
    digest = alone.stdout.split()[-1]
    _console.print(
        f"\nGrown, killed and shrunk: {job['digest']}\nOne process:              {digest}"
    )
    if same := digest == job["digest"]:
        _console.print("The weights are identical, bit for bit.", style="bold green")
    else:
        _console.print("The weights differ.", style="bold red")
    return same
