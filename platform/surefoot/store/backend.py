"""What code outside the API needs of a running server."""

from typing import Protocol

from surefoot.storage import Storage
from surefoot.store.database import Database


class Backend(Protocol):
    database: Database
    storage: Storage
    id: str  # of the server, the same after a restart
    started: float  # in seconds since the epoch
