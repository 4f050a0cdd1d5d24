"""The cluster and the server itself."""

import time
from importlib.metadata import version

from fastapi import APIRouter, HTTPException
from sqlalchemy import Connection

from surefoot.scheduling.view import ClusterView
from surefoot.store.snapshots import read_snapshot, try_writing, with_present_queue
from surefoot_api import schemas
from surefoot_api.auth import Caller
from surefoot_api.service import Served

router = APIRouter(tags=["Cluster"])
probes = APIRouter(tags=["Probes"])

VERSION = version("surefoot")
_WRITE_EVERY = 1.0  # seconds, at the most often: anyone may ask


@router.get("/cluster")
def get_cluster(service: Served) -> ClusterView:
    """Nodes, devices and who holds them, as of `time`; and the jobs that are waiting now."""
    with service.database.read() as connection:
        return with_present_queue(connection, _last_view(connection))


def _last_view(connection: Connection) -> ClusterView:
    if (view := read_snapshot(connection)) is None:
        raise HTTPException(503, "The controller has not reported on the cluster yet.")
    return view


@router.get("/server")
async def get_server(service: Served, caller: Caller) -> schemas.Server:
    """The server's version and limits, and whose token was sent."""
    return schemas.Server.model_validate(
        {"version": VERSION, "caller": caller, "limits": service.settings}, from_attributes=True
    )


@probes.get("/healthz")
async def healthz() -> schemas.Health:
    """The API process is up."""
    return schemas.Health()


@probes.get("/readyz")
def readyz(service: Served) -> schemas.Health:
    """The database takes a write, and the controller has seen the cluster lately."""
    if time.monotonic() - service.probed_at >= _WRITE_EVERY:
        with service.database.write() as connection:
            try_writing(connection)
        service.probed_at = time.monotonic()
    with service.database.read() as connection:
        age = time.time() - _last_view(connection).time.timestamp()
    if age > service.settings.max_snapshot_age:
        raise HTTPException(503, f"The controller last saw the cluster {age:.0f} s ago.")
    return schemas.Health()
