"""The controller's latest view of the cluster."""

import time

from sqlalchemy import Connection, select, update

from surefoot.scheduling.view import ClusterView, WaitingJob
from surefoot.store.listing import queued_jobs
from surefoot.store.tables import cluster


def write_snapshot(connection: Connection, view: ClusterView) -> None:
    connection.execute(update(cluster).values(snapshot=view.model_dump(mode="json")))


def read_snapshot(connection: Connection) -> ClusterView | None:
    snapshot = connection.scalar(select(cluster.c.snapshot))
    return None if snapshot is None else ClusterView.model_validate(snapshot)


def with_present_queue(connection: Connection, view: ClusterView) -> ClusterView:
    """The controller knows the queue's order, but while it is away only the database knows who."""
    seen = {job.job_id: job for job in view.waiting}
    places = {job_id: place for place, job_id in enumerate(seen)}
    waiting = [
        WaitingJob(
            job_id=job.id,
            name=job.name,
            owner=job.owner,
            priority=job.priority,
            workers=job.spec["workers"]["min"],
            reason=job.reason,
            can_start=job.id not in seen or seen[job.id].can_start,
        )
        for job in queued_jobs(connection)
    ]
    waiting.sort(key=lambda job: (not job.can_start, places.get(job.job_id, len(places))))
    return view.model_copy(update={"waiting": waiting})


def try_writing(connection: Connection) -> None:
    """A full disk, or a primary that has become read-only, still answers reads."""
    connection.execute(update(cluster).values(probed_at=time.time()))
