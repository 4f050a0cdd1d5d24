"""The cluster and the server itself."""

import time
from importlib.metadata import version

from fastapi import APIRouter, HTTPException

from surefoot.scheduling.view import ClusterView
from surefoot.store.snapshots import read_snapshot
from surefoot_api import schemas
from surefoot_api.auth import Caller
from surefoot_api.service import Served

router = APIRouter(tags=["Cluster"])
probes = APIRouter(tags=["Probes"])

VERSION = version("surefoot")


@router.get("/cluster")
def get_cluster(service: Served) -> ClusterView:
    """Nodes, devices, who holds them and what is waiting, as of `time`."""
    with service.database.read() as connection:
        view = read_snapshot(connection)
    if view is None:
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
    """The database answers, and the controller has seen the cluster lately."""
    age = time.time() - get_cluster(service).time.timestamp()
    if age > service.settings.max_snapshot_age:
        raise HTTPException(503, f"The controller last saw the cluster {age:.0f} s ago.")
    return schemas.Health()
