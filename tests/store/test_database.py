import math
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import select, text

from surefoot.jobs.parsing import parse_spec
from surefoot.store import tables
from surefoot.store.database import Database, UnusableDatabase
from surefoot.store.jobs import get_job
from surefoot.store.metrics import read_metrics
from surefoot.store.records import read_events, read_logs
from surefoot.store.tokens import identify
from surefoot.store.vault import Vault

pytest_plugins = ["tests.support.servers"]

FIXTURES = Path(__file__).parent / "fixtures"


def test_the_migrations_make_the_tables_that_the_code_uses(database_url):
    with closing(Database(database_url)) as db, db.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []


@pytest.mark.slow
def test_processes_may_open_a_new_database_together(database_url):
    program = (
        "import sys; from surefoot.store.database import Database; "
        "print(flush=True); input(); Database(sys.argv[1])"
    )
    command = [sys.executable, "-c", program, database_url]
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        processes = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(2)]
        for process in processes:
            process.stdout.readline()
        for process in processes:
            process.stdin.write(b"\n")
        assert [process.wait(60) for process in processes] == [0, 0]
    with closing(Database(database_url)) as db, db.read() as connection:
        assert len(connection.execute(select(tables.lease)).all()) == 1


def test_a_newer_schema_is_refused(tmp_path):
    url = f"sqlite:///{tmp_path}/a.db"
    with closing(Database(url)) as db, db.write() as connection:
        assert connection.scalar(text("PRAGMA journal_mode")) == "wal"
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(UnusableDatabase, match="newer Surefoot"):
        Database(url)


@pytest.mark.parametrize("url", ["mysql://u:hunter2@127.0.0.1/x", "sqlite://", "hunter2.db"])
def test_other_databases_are_refused_without_showing_the_url(url):
    with pytest.raises(UnusableDatabase) as error:
        Database(url)
    assert "hunter2" not in str(error.value)


def test_an_upgrade_counts_the_recoveries_that_old_events_tell_of(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as old, old:
        old.executescript((FIXTURES / "format-1.sql").read_text())
        for number, data in enumerate(['{"seconds": 1.5, "steps_redone": 7}', '{"seconds": 2}']):
            row = "frozen000001", 100 + number, 0, "recovered", "", None, None, data
            old.execute("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
    with closing(Database(f"sqlite:///{tmp_path}/old.db")) as db, db.read() as connection:
        job = get_job(connection, "frozen000001")
    assert (job.recoveries, job.steps_redone, job.seconds_lost) == (2, 7, 3.5)


def test_a_database_of_the_first_format_is_still_read(tmp_path):
    """The fixtures stay as they are for good; a change of format needs a migration."""
    with closing(sqlite3.connect(tmp_path / "old.db")) as old:
        old.executescript((FIXTURES / "format-1.sql").read_text())
    with closing(Database(f"sqlite:///{tmp_path}/old.db")) as db, db.read() as connection:
        job = get_job(connection, "frozen000001")
        assert job.spec == parse_spec((FIXTURES / "format-1.yaml").read_bytes())
        assert (job.spec.timeout, job.spec.params, job.spec.workers.max) == (
            172800,
            {"lr": 1e-3},
            4,
        )
        assert (job.state, job.step, job.workers[0].pid) == ("running", 300, 42)
        loss = read_metrics(connection, job.id)["loss"]
        assert loss[["step", "value"]].tolist() == [(0, 2.5), (299, math.inf)]
        assert [line.text for line in read_logs(connection, job.id)] == ["époque 1"]
        assert read_events(connection, job.id)[-1].data["state"] == "running"
        assert Vault("frozen key").read(connection, job.id) == {"HF_TOKEN": "frozen value"}
        assert identify(connection, "frozen token").role == "viewer"
