"""Sweeps and their trials."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("sweep_id", sa.Text))
    op.create_index("jobs_by_sweep", "jobs", ["sweep_id"])
    op.create_table(
        "sweeps",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("spec", sa.Text, nullable=False),
        sa.Column("spec_format", sa.Integer, nullable=False),
        sa.Column("secrets", sa.LargeBinary),
        sa.Column("idempotency_key", sa.Text),
        sa.Column("request_hash", sa.Text),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("finished_at", sa.Double),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.UniqueConstraint("owner", "idempotency_key", name="sweeps_idempotency"),
    )
    op.create_table(
        "trials",
        sa.Column(
            "sweep_id", sa.Text, sa.ForeignKey("sweeps.id", ondelete="CASCADE"), primary_key=True
        ),
        sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("job_id", sa.Text, sa.ForeignKey("jobs.id", ondelete="SET NULL")),
        sa.Column("params", sa.Text, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Column("step", sa.BigInteger, nullable=False),
        sa.Column("total_steps", sa.BigInteger),
        sa.Column("gpu_seconds", sa.Double, nullable=False),
        sa.Column("value", sa.Text),
        sa.Column("curve", sa.Text, nullable=False),
        sa.Column("points_seen", sa.BigInteger, nullable=False),
        sa.Column("stopped_for", sa.Text),
        sa.Column("interrupted", sa.Boolean, nullable=False),
    )
    op.create_index("trials_by_job", "trials", ["job_id"])
    op.create_index("trials_by_state", "trials", ["state"])
