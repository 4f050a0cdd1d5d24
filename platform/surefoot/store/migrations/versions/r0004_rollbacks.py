"""What failures have cost each job, the metric points that they undid, and a job's pace."""

import json
from collections import defaultdict

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("cluster", sa.Column("probed_at", sa.Double))
    op.add_column("jobs", sa.Column("step_seconds", sa.Double))
    costs = {"recoveries": sa.BigInteger, "steps_redone": sa.BigInteger, "seconds_lost": sa.Double}
    for name, kind in costs.items():
        op.add_column("jobs", sa.Column(name, kind, nullable=False, server_default="0"))
    op.create_table(
        "undone_metrics",
        sa.Column(
            "job_id", sa.Text, sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True
        ),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("event_id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("points", sa.LargeBinary, nullable=False),
    )

    connection, recoveries = op.get_bind(), defaultdict(list)
    query = sa.text("SELECT job_id, data FROM events WHERE kind = 'recovered'")
    for job_id, data in connection.execute(query):
        recoveries[job_id].append(json.loads(data))
    count = sa.text(
        "UPDATE jobs SET recoveries = :times, steps_redone = :steps, seconds_lost = :seconds "
        "WHERE id = :id"
    )
    for job_id, found in recoveries.items():
        steps = sum(it.get("steps_redone") or 0 for it in found)
        seconds = sum(it.get("seconds") or 0.0 for it in found)
        connection.execute(
            count, {"id": job_id, "times": len(found), "steps": steps, "seconds": seconds}
        )
