"""Prometheus metrics. Jobs and the cluster are read from the store at each scrape."""

import time
from collections.abc import Iterator, Sequence
from http import HTTPMethod

from fastapi import APIRouter, Request, Response
from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from surefoot.jobs.states import State
from surefoot.scheduling.view import ClusterView
from surefoot.store.database import Database
from surefoot.store.jobs import Job
from surefoot.store.listing import active_jobs, count_jobs
from surefoot.store.metrics import loss_name
from surefoot.store.records import count_events
from surefoot.store.snapshots import read_snapshot

PATH = "/metrics"
router = APIRouter(tags=["Probes"])

_JOB_LABELS = ["job_id", "job_name", "owner"]  # Prometheus keeps `job` for itself
_COUNTED_EVENTS = {
    "worker_lost": ("workers_lost", "Workers that the job has lost"),
    "checkpoint": ("checkpoints", "Checkpoints that the job has saved"),
}


@router.get(PATH, response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def prometheus_metrics(request: Request) -> Response:
    """In Prometheus's text format. Needs a token; a viewer's will do."""
    text = generate_latest(request.app.state.registry)
    return Response(text, media_type="text/plain; version=0.0.4")


def new_registry(database: Database) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_StoreCollector(database))
    ProcessCollector(registry=registry)
    return registry


class RequestTimer:
    """Times a request until its response starts, so that a stream does not count as slow."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._seconds = Histogram(
            "surefoot_http_request_seconds",
            "Time until a response starts",
            ["method", "handler", "status"],
            buckets=(0.01, 0.05, 0.25, 1, 5),
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.perf_counter()

        async def timing(message: Message) -> None:
            if message["type"] == "http.response.start":
                # No label takes a caller's own text, which would let series grow without bound.
                method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
                handler = getattr(scope.get("route"), "name", "none")
                series = self._seconds.labels(method, handler, message["status"])
                series.observe(time.perf_counter() - began)
            await send(message)

        await self._app(scope, receive, timing)


class _StoreCollector(Collector):
    def __init__(self, database: Database) -> None:
        self._database = database

    def collect(self) -> Iterator[Metric]:
        with self._database.read() as connection:
            counts = count_jobs(connection)
            active = active_jobs(connection)
            events = count_events(connection, list(_COUNTED_EVENTS))
            view = read_snapshot(connection)
        states = GaugeMetricFamily("surefoot_jobs", "Jobs in each state", labels=["state"])
        for state in State:
            states.add_metric([state], counts.get(state, 0))
        yield states
        yield from _of_jobs(active, events)
        if view:
            yield from _of_cluster(view)


def _of_jobs(active: Sequence[Job], events: dict[tuple[str, str], int]) -> Iterator[Metric]:
    """Only jobs that hold workers, so the number of series is bounded by the cluster's size."""

    def family(
        kind: type[GaugeMetricFamily | CounterMetricFamily],
        name: str,
        meaning: str,
        values: Sequence[float | None],
    ) -> Metric:
        metric = kind(f"surefoot_job_{name}", meaning, labels=_JOB_LABELS)
        for job, value in zip(active, values, strict=True):
            if value is not None:
                metric.add_metric([job.id, job.name, job.owner], value)
        return metric

    def latest(job: Job, name: str | None) -> float | None:
        return float(job.latest[name][1]) if name in job.latest else None

    losses = [latest(job, loss_name(job.latest)) for job in active]
    rates = [latest(job, "sys/samples_per_second") for job in active]
    gauges: list[tuple[str, str, Sequence[float | None]]] = [
        ("step", "Steps finished", [job.step for job in active]),
        ("planned_steps", "Steps in all, where known", [job.total_steps for job in active]),
        ("workers", "Workers held", [len(job.workers) for job in active]),
        ("workers_min", "Workers needed", [job.spec.workers.min for job in active]),
        ("workers_max", "Workers wanted", [job.spec.workers.max for job in active]),
        ("loss", "The latest loss", losses),
        ("samples_per_second", "Throughput", rates),
    ]
    for gauge in gauges:
        yield family(GaugeMetricFamily, *gauge)
    used = [job.gpu_seconds for job in active]
    yield family(CounterMetricFamily, "gpu_seconds", "GPU time used", used)
    recoveries = [job.recoveries for job in active]
    meaning = "Times that training went on after a failure"
    yield family(CounterMetricFamily, "recoveries", meaning, recoveries)
    for kind, (name, meaning) in _COUNTED_EVENTS.items():
        counts = [events.get((job.id, kind), 0) for job in active]
        yield family(CounterMetricFamily, name, meaning, counts)


def _of_cluster(view: ClusterView) -> Iterator[Metric]:
    nodes = view.nodes
    for name, meaning, value in (
        ("nodes", "Nodes in the cluster", len(nodes)),
        ("nodes_draining", "Nodes that were given notice", sum(n.draining for n in nodes)),
        ("gpus", "GPUs in the cluster", sum(node.gpus for node in nodes)),
        ("gpus_used", "GPUs that are held", sum(node.gpus_used for node in nodes)),
        ("cpus", "CPUs in the cluster", sum(node.cpus for node in nodes)),
        ("cpus_used", "CPUs that are held", sum(node.cpus_used for node in nodes)),
        ("pending_workers", "Workers asked of the autoscaler", sum(d.workers for d in view.demand)),
        ("age_seconds", "Since the controller last looked", time.time() - view.time.timestamp()),
    ):
        yield GaugeMetricFamily(f"surefoot_cluster_{name}", meaning, value)
