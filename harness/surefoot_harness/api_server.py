"""The real API under uvicorn in a thread, without a controller: the caller writes job state."""

import socket
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import httpx2
import uvicorn

from surefoot.home import write_url
from surefoot.jobs.states import State
from surefoot.protocol.reports import Record
from surefoot.settings import ServerSettings
from surefoot.store.jobs import change_state, get_job
from surefoot.store.records import append_records
from surefoot_api.app import create_app


class ApiServer:
    def __init__(self, home: Path, **settings: Any) -> None:
        self.settings = ServerSettings(home=home, **settings)
        self.start()

    def start(self, port: int = 0) -> None:
        self.app = create_app(self.settings)
        self.service = self.app.state.service
        listener = socket.create_server(("127.0.0.1", port))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        write_url(self.settings.home, self.url)
        self._server = uvicorn.Server(uvicorn.Config(self.app, log_config=None, ws="none"))
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()
        self.http = self.client(self.settings.home_token())
        assert self.http.get(f"{self.url}/healthz").status_code == 200

    def stop(self) -> None:
        self.http.close()
        self.service.closing.set()
        self._server.should_exit = True
        self._thread.join(30)
        assert not self._thread.is_alive()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def client(self, token: str | None = None) -> httpx2.Client:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        base = f"{self.url}/api/v1"
        return httpx2.Client(
            base_url=base, headers=headers, trust_env=False, verify=False, timeout=60
        )

    def move(
        self, job_id: str, state: str, reason: str = "As the test says", **columns: Any
    ) -> None:
        """Change a job's state, as the controller would."""
        with self.service.database.write() as connection:
            if get_job(connection, job_id).state == State.QUEUED and state != State.STARTING:
                change_state(connection, job_id, State.STARTING, "Starting workers")
            change_state(connection, job_id, State(state), reason, **columns)

    def record(self, job_id: str, records: Sequence[Record], **options: Any) -> None:
        with self.service.database.write() as connection:
            append_records(connection, job_id, records, **options)
