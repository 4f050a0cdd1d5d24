import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Self

import httpx2

from surefoot.client import downloads, functions, inspection, notebook
from surefoot.client.connection import Connection, Json, Outage, segment
from surefoot.client.errors import ClientError, Unreachable
from surefoot.client.sweeps import SweepMethods, only_match
from surefoot.client.uploads import PathLike, SpecLike, read_spec, upload
from surefoot.jobs.overrides import Overrides
from surefoot.jobs.states import FINISHED

JobRef = str | Mapping[str, Any]  # an id, a name, an id prefix, or a job that a method returned

_POLL_SECONDS = 0.25
_MAX_PAGE = 1000
_NO_POINTS = (
    "The export has no points: the job has logged %s. A script logs with step.log or run.log, "
    "or under kind: torchrun to TensorBoard files in its working folder."
)

log = logging.getLogger(__name__)


class Client(SweepMethods):
    """Jobs and records are the API's JSON, as dicts.

    Without arguments it reads SUREFOOT_URL and SUREFOOT_TOKEN, or else finds the local server.
    While waiting or following, it retries through an outage of up to `patience` seconds.
    """

    def __init__(
        self, url: str | None = None, token: str | None = None, *, patience: float = 900
    ) -> None:
        self._connection = Connection(url, token)
        self._patience = patience

    @property
    def url(self) -> str:
        return self._connection.url

    @property
    def token(self) -> str:
        return self._connection.token

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(
        self,
        spec: SpecLike | Callable[[], object],
        code: PathLike | None = None,
        overrides: Overrides = (),
        *,
        secrets: Mapping[str, str] | None = None,
        idempotency_key: str | None = None,
        **keys: Any,
    ) -> Json:
        """`code` is a folder, a .zip or a .py; by default the spec's folder, or the current one.

        A secret that `secrets` does not hold is taken from the environment. In place of a spec it
        takes a function to run, with the spec's `keys` as keywords.
        """
        if callable(spec):
            keys["secrets"] = list(secrets or ())
            with functions.packed(self._connection, spec, code, keys) as (described, archive):
                return self.submit(
                    described, archive, overrides, secrets=secrets, idempotency_key=idempotency_key
                )
        if keys:
            raise TypeError(f"submit() takes {min(keys)!r} only with a function; use overrides")
        parsed, code = read_spec(spec, code, overrides)
        if parsed.search:
            raise ClientError("The spec has a search section, so it is a sweep: use submit_sweep.")
        return self._shown(
            upload(self._connection, "/jobs", parsed, code, secrets, idempotency_key)
        )

    def job(self, job: JobRef) -> Json:
        return self._shown(self._connection.call("GET", self._route(job)))

    def _shown(self, job: Json) -> Json:
        return notebook.shown(job, partial(Connection, self.url, self.token))

    def jobs(
        self,
        *,
        state: str | Sequence[str] = (),
        owner: str | None = None,
        name: str | None = None,
        search: str | None = None,
        sort: str = "-created_at",
        limit: int | None = None,
    ) -> list[Json]:
        params = {"state": state, "owner": owner, "name": name, "search": search, "sort": sort}
        pages = self._connection.pages(
            "/jobs", {**params, "limit": min(limit or _MAX_PAGE, _MAX_PAGE)}
        )
        return list(islice(pages, limit))

    def wait(self, job: JobRef, timeout: float | None = None, *, until: str | None = None) -> Json:
        """The job, once it has finished in any way or is in the state `until`."""
        current = self.job(job)
        later = self._connection.poll(self._route(current), _POLL_SECONDS, timeout, self._patience)
        while current["state"] not in {*FINISHED, until}:
            if (news := next(later, None)) is None:
                state = f"{current['state']} after {timeout:g} s: {current['reason']}"
                raise TimeoutError(f"Job {current['id']} is still {state}")
            current = news
        return self._shown(current)

    def update(self, job: JobRef, **changes: Any) -> Json:
        """Change `workers`, `priority` or `resources`."""
        return self._connection.call("PATCH", self._route(job), json=changes)

    def scale(self, job: JobRef, workers: int | str | Mapping[str, int]) -> Json:
        return self.update(job, workers=workers)

    def pause(self, job: JobRef) -> Json:
        return self._connection.call("POST", f"{self._route(job)}/pause")

    def resume(self, job: JobRef) -> Json:
        return self._connection.call("POST", f"{self._route(job)}/resume")

    def cancel(self, job: JobRef) -> Json:
        return self._connection.call("POST", f"{self._route(job)}/cancel")

    def delete(self, job: JobRef) -> None:
        self._connection.call("DELETE", self._route(job))

    def stack(self, job: JobRef, timeout: float = 30) -> dict[str, str | None]:
        """By worker, the Python stacks of its processes; None if it gave no answer."""
        answers = inspection.ask(self._connection, self._route(self.job(job)), "stack", {}, timeout)
        return {worker: it["data"]["stack"] if it else None for worker, it in answers.items()}

    def profile(self, job: JobRef, steps: int = 5, timeout: float = 600) -> dict[str, str | None]:
        """By worker, the artifact with its trace of the next steps; None if it took none."""
        route = self._route(self.job(job))
        answers = inspection.ask(self._connection, route, "profile", {"steps": steps}, timeout)
        paths: dict[str, Any] = {
            name: it and it["data"].get("path") for name, it in answers.items()
        }
        stored = inspection.await_artifacts(
            self._connection, route, set(paths.values()) - {None}, timeout
        )
        return {worker: path if path in stored else None for worker, path in paths.items()}

    def logs(
        self,
        job: JobRef,
        *,
        follow: bool = False,
        worker: str | None = None,
        search: str | None = None,
        tail: int | None = None,
    ) -> Iterator[Json]:
        job = self.job(job)
        filters = {"worker": worker, "search": search}
        last = 0
        if tail is not None or not follow:
            for line in self._connection.pages(
                f"{self._route(job)}/logs", {**filters, "tail": tail}
            ):
                last = line["id"]
                yield line
        if follow:
            for kind, lines in self._follow(job, f"0-{last}-0", {"include": "logs", **filters}):
                if kind == "logs":
                    yield from lines

    def events(self, job: JobRef, *, follow: bool = False) -> Iterator[Json]:
        if not follow:
            yield from self._connection.pages(f"{self._route(self.job(job))}/events")
            return
        for kind, events in self.stream(job, include=["events"]):
            if kind == "events":
                yield from events

    def stream(
        self, job: JobRef, *, include: Sequence[str] = ("events", "logs", "metrics")
    ) -> Iterator[tuple[str, Any]]:
        """`("job" | "events" | "logs" | "metrics", data)`, from the job's start to its end."""
        return self._follow(self.job(job), "0-0-0", {"include": include})

    def metrics(
        self, job: JobRef, name: str | Sequence[str] = (), *, system: bool = False
    ) -> dict[str, Json]:
        """`{name: {"step": [...], "value": [...]}}`, with NaN and infinities as floats."""
        params = {"name": name, "system": system}
        return _with_floats(self._connection.call("GET", f"{self._route(job)}/metrics", params))

    def speedup(self, job: JobRef) -> Json:
        """`advice`, and under `items` the step time, speed-up and cost at each worker count."""
        return self._connection.call("GET", f"{self._route(job)}/speedup")

    def export(
        self,
        job: JobRef,
        path: PathLike,
        format: Literal["csv", "tensorboard"] = "csv",
        names: str | Sequence[str] = (),
        *,
        system: bool = False,
    ) -> Path:
        """Save the metrics as a CSV file, or as an event file in the folder `path`."""
        if format not in ("csv", "tensorboard"):
            raise ClientError(f"The format is csv or tensorboard, not {format!r}.")
        job, target, ending = self.job(job), Path(path), "csv"
        if format == "tensorboard":
            target, ending = target / f"events.out.tfevents.{segment(job['id'])}", "tfevents"
        route = f"{self._route(job)}/export/metrics.{ending}"
        if not self._has_points(job, names, system, media=format == "tensorboard"):
            log.warning(_NO_POINTS, "none of those metrics" if names else "no metrics")
        return downloads.save(self._connection, route, target, {"name": names, "system": system})

    def _has_points(self, job: Json, names: str | Sequence[str], system: bool, media: bool) -> bool:
        route, call = self._route(job), self._connection.call
        found = call("GET", f"{route}/metrics/names")["items"]
        found += [it["name"] for it in call("GET", f"{route}/media")["items"]] if media else []
        if names:
            return not set(found).isdisjoint([names] if isinstance(names, str) else names)
        return any(system or not name.startswith("sys/") for name in found)

    def checkpoints(self, job: JobRef) -> list[Json]:
        return list(self._connection.pages(f"{self._route(job)}/checkpoints"))

    def artifacts(self, job: JobRef) -> list[Json]:
        return list(self._connection.pages(f"{self._route(job)}/artifacts"))

    def download(
        self,
        job: JobRef,
        folder: PathLike = ".",
        paths: str | Sequence[str] = (),
        *,
        checkpoint: str | None = None,
        overwrite: bool = False,
    ) -> list[Path]:
        """Save artifacts, or the files of the checkpoint of that name, "latest" or "best".

        Without `overwrite`, nothing is saved if a different file is in the way of any.
        """
        job = self.job(job)
        if checkpoint is None:
            route = f"{self._route(job)}/artifacts"
            available = {artifact["path"]: artifact for artifact in self.artifacts(job)}
        else:
            found = downloads.choose_checkpoint(job["id"], self.checkpoints(job), checkpoint)
            route = f"{self._route(job)}/checkpoints/{segment(found['name'])}"
            available = found["files"]
        chosen = downloads.select([paths] if isinstance(paths, str) else list(paths), [*available])
        if not overwrite:
            downloads.refuse_to_overwrite(Path(folder), {path: available[path] for path in chosen})
        return [downloads.fetch(self._connection, route, path, Path(folder)) for path in chosen]

    def download_weights(
        self,
        job: JobRef,
        name: str,
        path: PathLike,
        *,
        checkpoint: str = "latest",
        overwrite: bool = False,
    ) -> Json:
        """Save the module that was tracked under this name as one safetensors file.

        Returns the checkpoint's `step`, and the keys that were `left_out` as no dense tensors.
        """
        job = self.job(job)
        found = downloads.choose_checkpoint(job["id"], self.checkpoints(job), checkpoint)
        route = f"{self._route(job)}/checkpoints/{segment(found['name'])}"
        left_out = downloads.weights(self._connection, route, found, name, Path(path), overwrite)
        return {"step": found["step"], "left_out": left_out}

    def cluster(self) -> Json:
        return self._connection.call("GET", "/cluster")

    def server(self) -> Json:
        return self._connection.call("GET", "/server")

    def create_token(self, name: str, role: str = "user") -> Json:
        return self._connection.call("POST", "/tokens", json={"name": name, "role": role})

    def tokens(self) -> list[Json]:
        return list(self._connection.pages("/tokens"))

    def revoke_token(self, name: str) -> None:
        self._connection.call("DELETE", f"/tokens/{segment(name)}")

    def _route(self, job: JobRef) -> str:
        reference = job if isinstance(job, str) else job["id"]
        if "/" in reference:  # servers decode an escaped slash before they route
            ids = [found["id"] for found in self.jobs(name=reference, limit=5)]
            reference = only_match(reference, ids, "job")
        return f"/jobs/{segment(reference)}"

    def _follow(self, job: JobRef, position: str, params: Json) -> Iterator[tuple[str, Any]]:
        outage = Outage(self._connection, self._patience)
        route = f"{self._route(job)}/stream"
        while True:
            try:
                with self._connection.open(
                    "GET", route, params, {"Last-Event-ID": position}
                ) as reply:
                    for message in httpx2.EventSource(reply, max_event_size=None):
                        outage.over()
                        if message.event == "end":
                            return
                        position, data = message.id, json.loads(message.data)
                        is_metrics = message.event == "metrics"
                        yield message.event, _with_floats(data) if is_metrics else data
                raise Unreachable(f"The server at {self.url} closed the stream")
            except ClientError as error:
                outage.wait_or_raise(error)


def _with_floats(found: dict[str, Json]) -> dict[str, Json]:
    return {
        name: {**series, "value": list(map(float, series["value"]))}
        for name, series in found.items()
    }
