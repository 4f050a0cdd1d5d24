"""A job's live feed: what has been stored since a position."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from fastapi.sse import ServerSentEvent
from pydantic_core import to_json
from sqlalchemy import Connection

from surefoot.jobs.states import FINISHED
from surefoot.store.jobs import Job, get_job
from surefoot.store.listing import Version, version_of
from surefoot.store.metrics import read_metrics
from surefoot.store.records import read_events, read_logs
from surefoot.store.tokens import Identity
from surefoot_api import schemas

Part = Literal["events", "logs", "metrics"]
POSITION_PATTERN = r"^[0-9]{1,18}-[0-9]{1,18}-[0-9]{1,18}$"
_ROWS_PER_MESSAGE = 500
_POINTS_PER_MESSAGE = 10_000


class StreamPosition(NamedTuple):
    """The last event, log line and metric write that the client has. It is each message's id."""

    events: int = 0
    logs: int = 0
    metrics: int = 0

    @classmethod
    def parse(cls, text: str) -> "StreamPosition":
        return cls(*map(int, text.split("-")))

    def __str__(self) -> str:
        return "-".join(map(str, self))


@dataclass
class Feed:
    job_id: str
    caller: Identity
    position: StreamPosition
    parts: frozenset[Part]
    worker: str | None = None
    search: str | None = None
    system: bool = False
    caught_up: bool = False
    ended: bool = False
    version: Version = ()  # of the job, at the last poll
    _shown: str = ""

    def poll(self, connection: Connection) -> list[ServerSentEvent]:
        """The next messages. The job comes after the records that led to its state."""
        job = get_job(connection, self.job_id)
        self.caught_up, self.version = True, version_of(job)
        messages = []
        for part, read in (
            ("logs", self._logs),
            ("events", self._events),
            ("metrics", self._metrics),
        ):
            if part in self.parts and (data := read(connection, job)):
                messages.append(self._message(part, data.decode()))
        self.ended = self.caught_up and job.state in FINISHED
        shown = schemas.Job.of(job, self.caller).model_dump_json()
        if shown != self._shown:
            self._shown = shown
            messages.append(self._message("job", shown))
        if self.ended:
            messages.append(self._message("end", "{}"))
        return messages

    def _message(self, kind: str, data: str) -> ServerSentEvent:
        return ServerSentEvent(event=kind, raw_data=data, id=str(self.position))

    def _advance(self, part: Part, reached: int, stored: int) -> None:
        self.position = self.position._replace(**{part: reached})
        self.caught_up &= reached == stored

    def _events(self, connection: Connection, job: Job) -> bytes | None:
        if self.position.events >= job.event_count:
            return None
        rows = read_events(connection, job.id, after=self.position.events, limit=_ROWS_PER_MESSAGE)
        self._advance("events", rows[-1].id, job.event_count)
        return to_json([schemas.Event.model_validate(row) for row in rows])

    def _logs(self, connection: Connection, job: Job) -> bytes | None:
        if self.position.logs >= job.log_count:
            return None
        rows = read_logs(
            connection,
            job.id,
            after=self.position.logs,
            limit=_ROWS_PER_MESSAGE,
            worker=self.worker,
            search=self.search,
        )
        full = len(rows) == _ROWS_PER_MESSAGE
        self._advance("logs", rows[-1].id if full else job.log_count, job.log_count)
        return to_json([schemas.LogLine.model_validate(row) for row in rows]) if rows else None

    def _metrics(self, connection: Connection, job: Job) -> bytes | None:
        after = self.position.metrics
        if after >= job.metric_count:
            return None
        upto = min(after + _POINTS_PER_MESSAGE, job.metric_count)
        found = read_metrics(connection, job.id, system=self.system, after=after, upto=upto)
        self._advance("metrics", upto, job.metric_count)
        return schemas.series_json(found, time=True) if found else None
