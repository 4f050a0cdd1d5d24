"""The schema. Times are seconds since the epoch. A change here needs a migration."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
)

from surefoot.store.columns import AnyJson, AnyText

metadata = MetaData()


def _job_id() -> Column[str]:
    return Column("job_id", Text, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True)


jobs = Table(
    "jobs",
    metadata,
    Column("id", AnyText, primary_key=True),
    Column("name", AnyText, nullable=False),  # `name` and `priority` repeat the spec, for queries
    Column("priority", Integer, nullable=False),
    Column("owner", AnyText, nullable=False),
    Column("spec", AnyJson, nullable=False),
    Column("spec_format", Integer, nullable=False),
    Column("sweep_id", Text),  # of a trial
    Column("idempotency_key", AnyText),
    Column("request_hash", Text),
    Column("wanted", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("reason", AnyText, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("queued_at", Double, nullable=False),  # when it last entered the queue
    Column("started_at", Double),  # when it first left the queue
    Column("finished_at", Double),
    Column("attempt", Integer, nullable=False, default=0),  # supervisors started so far
    Column("acked", BigInteger, nullable=False, default=0),  # records stored of this attempt
    Column("seconds_run", Double, nullable=False, default=0),
    # `seconds_run` when a user last resumed it after it finished; its timeout counts from there.
    Column("timeout_from", Double, nullable=False, default=0),
    Column("gpu_seconds", Double, nullable=False, default=0),
    Column("step", BigInteger, nullable=False, default=0),
    Column("total_steps", BigInteger),
    Column("step_seconds", Double),  # on average, with all that the script does between steps
    Column("recoveries", BigInteger, nullable=False, server_default="0"),
    Column("steps_redone", BigInteger, nullable=False, server_default="0"),
    Column("seconds_lost", Double, nullable=False, server_default="0"),
    Column("useful_workers", Integer),
    Column("digest", Text),
    Column("error", AnyText),
    Column("workers", AnyJson, nullable=False, default=[]),  # the fields of each WorkerInfo
    Column("latest", AnyJson, nullable=False, default={}),  # metric name -> [step, value]
    Column("notes", AnyJson, nullable=False, default={}),  # the fields of `control.Notes`
    # Records are numbered per job, under the lock on this row. So they commit in the order of
    # their numbers, which a database sequence does not promise, and a cursor never skips one.
    Column("event_count", BigInteger, nullable=False, default=0),
    Column("log_count", BigInteger, nullable=False, default=0),
    Column("log_bytes", BigInteger, nullable=False, default=0),
    Column("metric_count", BigInteger, nullable=False, default=0),
    UniqueConstraint("owner", "idempotency_key", name="jobs_idempotency"),
    Index("jobs_by_state", "state"),
    Index("jobs_by_name", "name"),
    Index("jobs_by_sweep", "sweep_id"),
    Index("jobs_by_age", "created_at", "id"),
)

events = Table(
    "events",
    metadata,
    _job_id(),
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("time", Double, nullable=False),
    Column("kind", AnyText, nullable=False),
    Column("message", AnyText, nullable=False),
    Column("worker", AnyText),
    Column("step", BigInteger),
    Column("data", AnyJson, nullable=False),
)

logs = Table(
    "logs",
    metadata,
    _job_id(),
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("position", BigInteger, nullable=False),  # the job's `log_bytes` after this line
    Column("time", Double, nullable=False),
    Column("worker", AnyText, nullable=False),
    Column("text", AnyText, nullable=False),
)

metrics = Table(
    "metrics",
    metadata,
    _job_id(),
    Column("name", AnyText, primary_key=True),
    Column("block", BigInteger, primary_key=True, autoincrement=False),
    Column("first_number", BigInteger, nullable=False),
    Column("last_number", BigInteger, nullable=False),
    Column("points", LargeBinary, nullable=False),  # laid out as `surefoot.store.metrics` says
    Index("metrics_by_number", "job_id", "last_number"),
)

undone_metrics = Table(  # the points of steps that a return to a checkpoint undid
    "undone_metrics",
    metadata,
    _job_id(),
    Column("name", AnyText, primary_key=True),
    Column("event_id", BigInteger, primary_key=True, autoincrement=False),  # of the rollback
    Column("points", LargeBinary, nullable=False),
)

media = Table(
    "media",
    metadata,
    _job_id(),
    Column("name", AnyText, primary_key=True),
    Column("step", BigInteger, primary_key=True, autoincrement=False),
    Column("position", BigInteger, nullable=False),  # the job's bytes of media up to this one's end
    Column("time", Double, nullable=False),
    Column("kind", Text, nullable=False),
    Column("data", LargeBinary, nullable=False),
    Index("media_by_position", "job_id", "position"),
)

secrets = Table(
    "secrets",
    metadata,
    _job_id(),
    Column("encrypted", LargeBinary, nullable=False),  # a JSON object of names and values
)

sweeps = Table(
    "sweeps",
    metadata,
    Column("id", AnyText, primary_key=True),
    Column("name", AnyText, nullable=False),
    Column("owner", AnyText, nullable=False),
    Column("spec", AnyJson, nullable=False),
    Column("spec_format", Integer, nullable=False),
    Column("secrets", LargeBinary),  # as `secrets.encrypted`, and copied there for each trial
    Column("idempotency_key", AnyText),
    Column("request_hash", Text),
    Column("state", Text, nullable=False),
    Column("reason", AnyText, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("finished_at", Double),
    Column("version", BigInteger, nullable=False),  # see `surefoot.store.sweeps`
    UniqueConstraint("owner", "idempotency_key", name="sweeps_idempotency"),
)

trials = Table(  # the fields of `surefoot.sweeps.trials.Trial`
    "trials",
    metadata,
    Column("sweep_id", Text, ForeignKey("sweeps.id", ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("job_id", Text, ForeignKey("jobs.id", ondelete="SET NULL")),
    Column("params", AnyJson, nullable=False),
    Column("state", Text, nullable=False),
    Column("reason", AnyText, nullable=False),
    Column("step", BigInteger, nullable=False),
    Column("total_steps", BigInteger),
    Column("gpu_seconds", Double, nullable=False),
    Column("value", AnyJson),  # SQLite would turn a NaN into NULL
    Column("curve", AnyJson, nullable=False),
    Column("points_seen", BigInteger, nullable=False),
    Column("stopped_for", AnyText),
    Column("interrupted", Boolean, nullable=False),
    Index("trials_by_job", "job_id"),
    Index("trials_by_state", "state"),
)

tokens = Table(
    "tokens",
    metadata,
    Column("name", AnyText, primary_key=True),
    Column("sha256", Text, nullable=False),
    Column("role", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    UniqueConstraint("sha256", name="tokens_by_hash"),
)

# These two always hold exactly one row, so writing them is a plain UPDATE.
cluster = Table(
    "cluster",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("snapshot", AnyJson),  # a ClusterView; NULL until a controller has run
    Column("probed_at", Double),  # when a readiness probe last tried a write
)

lease = Table(
    "lease",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("holder", Text),  # the one controller that may act
    Column("expires_at", Double, nullable=False),
    Column("installation", Text),  # tells this database's supervisors from others on one Ray
)
