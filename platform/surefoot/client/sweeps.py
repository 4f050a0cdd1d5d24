"""The part of `Client` that is about sweeps."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from surefoot.client.connection import Connection, Json, segment
from surefoot.client.errors import ClientError
from surefoot.client.uploads import PathLike, SpecLike, read_spec, upload
from surefoot.jobs.overrides import Overrides

SweepRef = str | Mapping[str, Any]  # an id, a name, an id prefix, or a sweep that was returned


class SweepMethods:
    _connection: Connection
    _patience: float

    def submit_sweep(
        self,
        spec: SpecLike,
        code: PathLike | None = None,
        overrides: Overrides = (),
        *,
        secrets: Mapping[str, str] | None = None,
        idempotency_key: str | None = None,
    ) -> Json:
        """As `submit`, for a spec that has a `search` section."""
        parsed, code = read_spec(spec, code, overrides)
        if not parsed.search:
            raise ClientError("The spec has no search section, so it is a job: use submit.")
        return upload(self._connection, "/sweeps", parsed, code, secrets, idempotency_key)

    def sweep(self, sweep: SweepRef) -> Json:
        """With its `trials` and the `best` of them."""
        return self._connection.call("GET", self._sweep_route(sweep))

    def sweeps(self, *, limit: int | None = None) -> list[Json]:
        return list(islice(self._connection.pages("/sweeps"), limit))

    def sweep_curves(self, sweep: SweepRef) -> list[Json]:
        """For each trial, `step` and `value`, with NaN and infinities as floats."""
        curves = self._connection.pages(f"{self._sweep_route(sweep)}/curves")
        return [{**curve, "value": list(map(float, curve["value"]))} for curve in curves]

    def watch_sweep(self, sweep: SweepRef, timeout: float | None = None) -> Iterator[Json]:
        """The sweep now, and then every second until it has finished."""
        current = self.sweep(sweep)
        later = self._connection.poll(self._sweep_route(current), 1, timeout, self._patience)
        while current["state"] == "running":
            yield current
            if (news := next(later, None)) is None:
                state = f"running after {timeout:g} s: {current['reason']}"
                raise TimeoutError(f"Sweep {current['id']} is still {state}")
            current = news
        yield current

    def wait_sweep(self, sweep: SweepRef, timeout: float | None = None) -> Json:
        """The sweep, once it has finished in any way."""
        return deque(self.watch_sweep(sweep, timeout), maxlen=1).pop()

    def cancel_sweep(self, sweep: SweepRef) -> Json:
        return self._connection.call("POST", f"{self._sweep_route(sweep)}/cancel")

    def resume_sweep(self, sweep: SweepRef) -> Json:
        return self._connection.call("POST", f"{self._sweep_route(sweep)}/resume")

    def delete_sweep(self, sweep: SweepRef) -> None:
        self._connection.call("DELETE", self._sweep_route(sweep))

    def _sweep_route(self, sweep: SweepRef) -> str:
        reference = sweep if isinstance(sweep, str) else sweep["id"]
        if "/" in reference:  # servers decode an escaped slash before they route
            ids = [found["id"] for found in self.sweeps() if found["name"] == reference]
            reference = only_match(reference, ids, "sweep")
        return f"/sweeps/{segment(reference)}"


def only_match(name: str, ids: Sequence[str], noun: str) -> str:
    if len(ids) != 1:
        matches = f"several {noun}s; give one's id: {', '.join(ids[:5])}" if ids else f"no {noun}"
        raise ClientError(f"{name!r} matches {matches}.")
    return ids[0]
