"""The cluster as the controller last saw it. It is stored, and `GET /cluster` returns it."""

from datetime import datetime

from pydantic import BaseModel, Field


class WorkerView(BaseModel, frozen=True):
    """A worker, and what it holds of its node."""

    id: str
    job_id: str
    job_name: str
    owner: str
    state: str = Field(description="starting, training or leaving")
    cpus: float
    gpus: float
    cpu_percent: float | None = Field(None, description="100 is one core")
    memory_bytes: int | None = None


class DeviceView(BaseModel, frozen=True):
    """One GPU. A device that no worker holds has only its index."""

    index: str
    job_id: str | None = None
    job_name: str | None = None
    worker: str | None = None
    gpu_percent: float | None = None
    gpu_memory_bytes: int | None = None


class NodeView(BaseModel, frozen=True):
    id: str = Field(description="Ray's id for the node, as in a worker's `node`")
    hostname: str
    address: str
    head: bool = False
    draining: bool = Field(False, description="The node was given notice, and gets no workers")
    unreachable: bool = Field(False, description="It does not answer, and gets no new workers")
    accelerator: str | None = Field(None, description="What `resources.accelerator` must name")
    labels: dict[str, str] = {}
    cpus: float
    gpus: float
    memory_bytes: int = Field(description="What Ray offers to workers")
    cpus_used: float = Field(0, description="By workers, and by other users of the Ray cluster")
    gpus_used: float = 0
    devices: list[DeviceView] = []
    workers: list[WorkerView] = []


class WaitingJob(BaseModel, frozen=True):
    job_id: str
    name: str
    owner: str
    priority: int
    workers: int = Field(description="How many it needs to start")
    reason: str
    can_start: bool = Field(True, description="False if the cluster could never hold it")


class DemandView(BaseModel, frozen=True):
    """Workers of one job that the autoscaler has been asked to find nodes for."""

    job_id: str
    job_name: str
    workers: int
    cpus: float = Field(description="Of each worker")
    gpus: float = Field(description="Of each worker")


class ClusterView(BaseModel, frozen=True):
    time: datetime = Field(description="When the controller took this snapshot")
    autoscaling: bool = False
    nodes: list[NodeView] = []
    waiting: list[WaitingJob] = Field([], description="Queued jobs, the next to start first")
    demand: list[DemandView] = []
