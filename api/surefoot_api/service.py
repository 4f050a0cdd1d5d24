"""The state that routes share, and the FastAPI dependencies that provide it."""

import math
import threading
import time
from typing import Annotated

from fastapi import Depends, Path, Request

from surefoot.home import lasting_secret, make_private
from surefoot.settings import ServerSettings
from surefoot.storage import Storage
from surefoot.store.database import Database
from surefoot.store.jobs import Job, get_job, resolve_job
from surefoot.store.vault import Vault
from surefoot_api.changes import Changes
from surefoot_api.listings import Listings


class Service:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.admin_tokens = [settings.home_token()]
        if settings.token:
            self.admin_tokens.append(settings.token.get_secret_value().strip())
        self.vault = Vault(settings.encryption_key())
        self.id, self.started = lasting_secret(settings.home / "server.id")[:16], time.time()
        if not settings.storage:
            make_private(settings.home / "storage")
        self.storage = Storage(settings.storage_url)
        self.database = Database(settings.database_url)
        self.probed_at = -math.inf  # when the database last took a readiness probe's write
        self.listings = Listings()
        # Set it to end the event streams, which would otherwise hold up a graceful shutdown.
        self.closing = threading.Event()
        self.changes = Changes(self.database, self.closing)


async def _service(request: Request) -> Service:
    return request.app.state.service


Served = Annotated[Service, Depends(_service)]


def _job(
    service: Served,
    reference: Annotated[str, Path(alias="id", description="A job's id, name or id prefix")],
) -> Job:
    with service.database.read() as connection:
        return get_job(connection, resolve_job(connection, reference))


AnyJob = Annotated[Job, Depends(_job)]
