"""Wakes the streams of jobs that have changed. One query serves them all."""

import asyncio
import threading
from contextlib import suppress

from fastapi.concurrency import run_in_threadpool

from surefoot.store.database import OUTAGES, Database
from surefoot.store.listing import Version, read_versions

POLL_SECONDS = 0.25
_LONGEST_WAIT = 5.0  # then a stream looks by itself, as for whether its token still holds


class Changes:
    def __init__(self, database: Database, closing: threading.Event) -> None:
        self._database, self._closing = database, closing
        self._waiting: dict[asyncio.Event, tuple[str, Version]] = {}
        self._polling: asyncio.Task[None] | None = None

    async def wait(self, job_id: str, seen: Version) -> None:
        self._waiting[changed := asyncio.Event()] = job_id, seen
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._keep_polling())
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), _LONGEST_WAIT)
        finally:
            del self._waiting[changed]

    async def _keep_polling(self) -> None:
        while self._waiting:
            await asyncio.sleep(POLL_SECONDS)
            waiting = dict(self._waiting)
            found = await run_in_threadpool(self._read, {job_id for job_id, _ in waiting.values()})
            for changed, (job_id, seen) in waiting.items():
                if found.get(job_id) != seen or self._closing.is_set():
                    changed.set()

    def _read(self, job_ids: set[str]) -> dict[str, Version]:
        with suppress(*OUTAGES), self._database.read() as connection:
            return read_versions(connection, job_ids)
        return {}
