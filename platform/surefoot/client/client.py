import json
import os
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import IO, Any, Self
from urllib.parse import quote

import httpx2

from surefoot.client import downloads
from surefoot.client.errors import ClientError, Unreachable
from surefoot.client.packing import pack
from surefoot.client.session import Outage, Session
from surefoot.jobs.parsing import MAX_SPEC_BYTES, dump_spec, parse_spec, validate_spec
from surefoot.jobs.spec import JobSpec
from surefoot.jobs.states import FINISHED

Json = dict[str, Any]
JobRef = str | Mapping[str, Any]  # an id, a name, an id prefix, or a job that a method returned
PathLike = str | os.PathLike[str]

_POLL_SECONDS = 0.25
_MAX_PAGE = 1000


class Client:
    """Jobs and records are the API's JSON, as dicts.

    Without arguments it reads SUREFOOT_URL and SUREFOOT_TOKEN, or else finds the local server.
    While waiting or following, it rides out an outage of up to `patience` seconds.
    """

    def __init__(
        self, url: str | None = None, token: str | None = None, *, patience: float = 900
    ) -> None:
        self._session = Session(url, token)
        self._patience = patience

    @property
    def url(self) -> str:
        return self._session.url

    def close(self) -> None:
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(
        self,
        spec: PathLike | Mapping[str, Any] | JobSpec,
        code: PathLike | None = None,
        overrides: Sequence[str] = (),
        *,
        secrets: Mapping[str, str] | None = None,
        idempotency_key: str | None = None,
    ) -> Json:
        """`code` is a folder, a .zip or a .py; by default the spec's folder, or the current one.

        A secret that `secrets` does not hold is taken from the environment.
        """
        if isinstance(spec, Mapping | JobSpec):
            text = dump_spec(spec if isinstance(spec, JobSpec) else validate_spec(spec))
            parsed, code = parse_spec(text, overrides), Path(code or ".")
        else:
            with Path(spec).open("rb") as file:
                parsed = parse_spec(file.read(MAX_SPEC_BYTES + 1), overrides)
            code = Path(code or Path(spec).parent)
        known = {**os.environ, **(secrets or {})}
        if missing := [name for name in parsed.secrets if not known.get(name)]:
            raise ClientError(f"secrets: {', '.join(missing)} is not set in this environment")
        values = json.dumps({name: known[name] for name in parsed.secrets})
        with ExitStack() as stack:
            upload: IO[bytes]
            if code.is_dir():
                name, upload = "code.zip", stack.enter_context(tempfile.TemporaryFile())
                pack(code, parsed.script, upload, self.server()["limits"])
            else:
                name, upload = code.name, stack.enter_context(code.open("rb"))
            request: Json = {
                "data": {"spec": dump_spec(parsed), "secrets": values},
                "files": {"code": (name, upload)},
                "headers": {"Idempotency-Key": quote(idempotency_key or uuid.uuid4().hex)},
                "timeout": httpx2.Timeout(600, connect=10),  # `start_from` copies a checkpoint
            }
            try:
                return self._session.call("POST", "/jobs", **request)
            except Unreachable:
                # Perhaps only the answer was lost. The key keeps this from making a second job.
                return self._session.call("POST", "/jobs", **request)

    def job(self, job: JobRef) -> Json:
        return self._session.call("GET", self._route(job))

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
        pages = self._session.pages(
            "/jobs", {**params, "limit": min(limit or _MAX_PAGE, _MAX_PAGE)}
        )
        return list(islice(pages, limit))

    def wait(self, job: JobRef, timeout: float | None = None, *, until: str | None = None) -> Json:
        """The job, once it has finished in any way or is in the state `until`."""
        deadline = None if timeout is None else time.monotonic() + timeout
        current = self.job(job)
        outage = Outage(self._session, self._patience)
        while current["state"] not in {*FINISHED, until}:
            if deadline is not None and time.monotonic() >= deadline:
                state = f"{current['state']} after {timeout:g} s: {current['reason']}"
                raise TimeoutError(f"Job {current['id']} is still {state}")
            time.sleep(_POLL_SECONDS)
            left = 60 if deadline is None else min(60, max(1, deadline - time.monotonic()))
            try:
                current = self._session.call("GET", self._route(current), timeout=left)
                outage.over()
            except ClientError as error:
                outage.sit_out(error)
        return current

    def update(self, job: JobRef, **changes: Any) -> Json:
        """Change `workers`, `priority` or `resources`."""
        return self._session.call("PATCH", self._route(job), json=changes)

    def scale(self, job: JobRef, workers: int | str | Mapping[str, int]) -> Json:
        return self.update(job, workers=workers)

    def pause(self, job: JobRef) -> Json:
        return self._session.call("POST", f"{self._route(job)}/pause")

    def resume(self, job: JobRef) -> Json:
        return self._session.call("POST", f"{self._route(job)}/resume")

    def cancel(self, job: JobRef) -> Json:
        return self._session.call("POST", f"{self._route(job)}/cancel")

    def delete(self, job: JobRef) -> None:
        self._session.call("DELETE", self._route(job))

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
            for line in self._session.pages(f"{self._route(job)}/logs", {**filters, "tail": tail}):
                last = line["id"]
                yield line
        if follow:
            for kind, lines in self._follow(job, f"0-{last}-0", {"include": "logs", **filters}):
                if kind == "logs":
                    yield from lines

    def events(self, job: JobRef, *, follow: bool = False) -> Iterator[Json]:
        if not follow:
            yield from self._session.pages(f"{self._route(self.job(job))}/events")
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
        return _with_floats(self._session.call("GET", f"{self._route(job)}/metrics", params))

    def checkpoints(self, job: JobRef) -> list[Json]:
        return list(self._session.pages(f"{self._route(job)}/checkpoints"))

    def artifacts(self, job: JobRef) -> list[Json]:
        return list(self._session.pages(f"{self._route(job)}/artifacts"))

    def download(
        self,
        job: JobRef,
        folder: PathLike = ".",
        paths: str | Sequence[str] = (),
        *,
        checkpoint: str | None = None,
    ) -> list[Path]:
        """Save artifacts, or the files of the checkpoint of that name or "latest"."""
        job = self.job(job)
        if checkpoint is None:
            route = f"{self._route(job)}/artifacts"
            available = [artifact["path"] for artifact in self.artifacts(job)]
        else:
            found = [c for c in self.checkpoints(job) if checkpoint in ("latest", c["name"])]
            if not found:
                raise ClientError(f"Job {job['id']} has no checkpoint {checkpoint!r}.")
            route = f"{self._route(job)}/checkpoints/{_segment(found[0]['name'])}"
            available = list(found[0]["files"])
        chosen = downloads.select([paths] if isinstance(paths, str) else list(paths), available)
        return [downloads.fetch(self._session, route, path, Path(folder)) for path in chosen]

    def cluster(self) -> Json:
        return self._session.call("GET", "/cluster")

    def server(self) -> Json:
        return self._session.call("GET", "/server")

    def create_token(self, name: str, role: str = "user") -> Json:
        return self._session.call("POST", "/tokens", json={"name": name, "role": role})

    def tokens(self) -> list[Json]:
        return list(self._session.pages("/tokens"))

    def revoke_token(self, name: str) -> None:
        self._session.call("DELETE", f"/tokens/{_segment(name)}")

    def _route(self, job: JobRef) -> str:
        reference = job if isinstance(job, str) else job["id"]
        if "/" in reference:  # servers decode an escaped slash before they route
            ids = [found["id"] for found in self.jobs(name=reference, limit=5)]
            if len(ids) != 1:
                matches = f"several jobs; give one's id: {', '.join(ids)}" if ids else "no job"
                raise ClientError(f"{reference!r} matches {matches}.")
            reference = ids[0]
        return f"/jobs/{_segment(reference)}"

    def _follow(self, job: JobRef, position: str, params: Json) -> Iterator[tuple[str, Any]]:
        outage = Outage(self._session, self._patience)
        route = f"{self._route(job)}/stream"
        while True:
            try:
                with self._session.open("GET", route, params, {"Last-Event-ID": position}) as reply:
                    for message in httpx2.EventSource(reply, max_event_size=None):
                        outage.over()
                        if message.event == "end":
                            return
                        position, data = message.id, json.loads(message.data)
                        is_metrics = message.event == "metrics"
                        yield message.event, _with_floats(data) if is_metrics else data
                raise Unreachable(f"The server at {self.url} closed the stream")
            except ClientError as error:
                outage.sit_out(error)


def _segment(text: str) -> str:
    if not text:
        raise ClientError("The name or id is empty.")
    return quote(text, safe="", errors="replace").replace(".", "%2E")  # ".." would be resolved


def _with_floats(found: dict[str, Json]) -> dict[str, Json]:
    return {
        name: {**series, "value": list(map(float, series["value"]))}
        for name, series in found.items()
    }
