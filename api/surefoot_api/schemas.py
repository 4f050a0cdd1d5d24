"""The API's request and response models."""

import json
import math
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Generic, Literal, TypeVar

from fastapi import Query
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, WithJsonSchema
from pydantic_core import to_json

from surefoot.checkpoints.catalog import StoredFile
from surefoot.credentials import mask_urls
from surefoot.jobs.spec import JobSpec
from surefoot.jobs.states import State, Wanted
from surefoot.protocol.reports import WorkerInfo
from surefoot.store import jobs
from surefoot.store.metrics import Series, loss_name
from surefoot.store.tokens import Identity, Role
from surefoot_api.disclosure import shown_spec

T = TypeVar("T")

Offset = Annotated[int, Query(ge=0, lt=2**31, description="Leave out so many at the start")]

# JSON has no such numbers. Python's float() and JavaScript's Number() both read these strings.
MetricValue = Literal["NaN", "Infinity", "-Infinity"] | float

Masked = Annotated[str, AfterValidator(mask_urls)]


def metric_value(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


class Schema(BaseModel):
    model_config = ConfigDict(from_attributes=True)


class Page(Schema, Generic[T]):
    items: list[T]
    next: str | None = Field(default=None, description="Pass as `cursor`; null on the last page")


class Job(Schema):
    id: str
    name: str
    owner: str
    state: State
    reason: Masked
    wanted: Wanted = Field(description="What a user last asked for")
    spec: JobSpec
    sweep_id: str | None = Field(description="Of a trial")
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    step: int = Field(description="Steps finished")
    total_steps: int | None
    seconds_left: float | None = Field(description="At its average pace on these workers")
    recoveries: int = Field(description="Times that training went on after a failure")
    steps_redone: int = Field(description="Finished steps that returns to a checkpoint undid")
    seconds_lost: float = Field(description="From each failure until training went on")
    digest: str | None = Field(description="A hash of the final weights")
    error: Masked | None = Field(description="Of a failed job; the script's own traceback first")
    workers: list[WorkerInfo] = Field(description="The live ones")
    useful_workers: int | None = Field(description="Micro-batches in a step")
    attempt: int = Field(description="How many times it has been started")
    seconds_run: float
    gpu_seconds: float
    latest: dict[str, MetricValue] = Field(description="The last value of each metric")
    loss_name: str | None = Field(description="The one in `latest` that is shown as its loss")

    @classmethod
    def of(cls, job: jobs.Job, caller: Identity) -> "Job":
        latest = {name: value for name, (_, value) in job.latest.items()}
        spec = shown_spec(job.spec, job.owner, caller)
        derived = {"seconds_left": job.seconds_left, "loss_name": loss_name(latest)}
        return cls.model_validate({**vars(job), **derived, "latest": latest, "spec": spec})


class JobPage(Page[Job]):
    total: int = Field(description="Jobs that match, on all pages")


class JobChange(BaseModel, extra="forbid"):
    """What is left out keeps its value. These are checked as parts of the job's spec."""

    workers: Annotated[
        Any,
        WithJsonSchema({"type": ["integer", "string", "object"]}),
        Field(examples=[2, "1..4", {"max": 8}]),
    ] = None
    priority: Annotated[Any, WithJsonSchema({"type": "integer"})] = None
    resources: Annotated[
        Any,
        WithJsonSchema({"type": "object"}),
        Field(description="Only while the job is not running", examples=[{"cpu": 4}]),
    ] = None


class Event(Schema):
    id: int
    time: datetime
    kind: str
    message: Masked
    worker: str | None
    step: int | None
    data: dict[str, Any]


class LogLine(Schema):
    id: int
    time: datetime
    worker: str
    text: str


class MetricSeries(Schema):
    step: list[int]
    value: list[MetricValue]
    time: list[float] = Field(default=[], description="With `time=true`: seconds since the epoch")


def series_json(found: Mapping[str, Series], *, time: bool) -> bytes:
    """As `dict[str, MetricSeries]`, but without validating a million points one by one."""
    columns = ("step", "value", "time") if time else ("step", "value")
    body = {name: {c: series[c].tolist() for c in columns} for name, series in found.items()}
    return to_json(body, inf_nan_mode="strings")


class Checkpoint(Schema):
    name: str
    step: int
    created_at: datetime = Field(validation_alias="created")
    reason: str
    size: int
    objects: list[str] = Field(description="The names given to `run.track`")
    files: dict[str, StoredFile]
    best: float | None = Field(None, description="Its metric, if `keep_best` keeps this one")


class Artifact(Schema):
    path: str
    size: int
    sha256: str


class CodeFile(Schema):
    path: str
    size: int
    fingerprint: str = Field(description="Alike for files with the same content, on this server")


class Token(Schema):
    name: str
    role: Role
    created_at: datetime | None


class NewToken(Token):
    token: str = Field(description="Shown only this once")


class TokenRequest(BaseModel, extra="forbid"):
    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}$")
    role: Role = Role.USER


class Limits(Schema):
    max_upload_bytes: int
    max_unpacked_bytes: int
    max_files: int
    max_log_bytes: int


class Server(Schema):
    version: str
    caller: Token
    limits: Limits


class Health(Schema):
    status: Literal["ok"] = "ok"
