"""The controller's latest view of the cluster."""

from sqlalchemy import Connection, select, update

from surefoot.scheduling.view import ClusterView
from surefoot.store.tables import cluster


def write_snapshot(connection: Connection, view: ClusterView) -> None:
    connection.execute(update(cluster).values(snapshot=view.model_dump(mode="json")))


def read_snapshot(connection: Connection) -> ClusterView | None:
    snapshot = connection.scalar(select(cluster.c.snapshot))
    return None if snapshot is None else ClusterView.model_validate(snapshot)
