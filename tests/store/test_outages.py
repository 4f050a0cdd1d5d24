"""PostgreSQL as it is deployed: behind a pooler, and with a primary that can turn read-only."""

from contextlib import closing

import pytest
from sqlalchemy import text
from sqlalchemy.exc import ProgrammingError

from surefoot.jobs.states import State
from surefoot.protocol.reports import Event, LogLine, MetricPoint
from surefoot.store.control import Lease
from surefoot.store.database import Database
from surefoot.store.snapshots import try_writing
from surefoot_actors.controller.job_store import JobStore
from surefoot_actors.controller.transitions import Transition
from surefoot_harness.waiting import until
from tests.support.service import Api

pytest_plugins = ["tests.support.servers", "tests.support.service"]


def test_writes_work_behind_pgbouncer(pgbouncer_url):
    with closing(Database(pgbouncer_url)) as db:
        with db.read() as first, db.read() as second:  # so that the pooler opens two connections
            assert len({it.scalar(text("SELECT pg_backend_pid()")) for it in (first, second)}) == 2
        for _ in range(50):  # psycopg would prepare a statement at its fifth use
            with db.write() as connection:
                try_writing(connection)
        with db.read() as connection:
            assert connection.scalar(text("SELECT probed_at FROM cluster"))


def test_a_primary_that_turns_read_only_gives_503_and_is_left(api_home, postgres, postgres_url):
    with Api(api_home, database=postgres_url) as api:
        job, name = api.submit(), postgres_url.rpartition("/")[2]
        api.snapshot()
        assert api.http.get(f"{api.url}/readyz").status_code == 200
        # Connections that are made meanwhile stay read-only, as those to a former primary do.
        postgres.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
        api.service.database.engine.dispose()
        assert api.http.post(f"/jobs/{job}/pause").status_code == 503
        until(lambda: api.http.get(f"{api.url}/readyz").status_code == 503, timeout=20)
        assert api.http.get(f"/jobs/{job}").json()["state"] == "queued"

        postgres.execute(f"ALTER DATABASE {name} RESET default_transaction_read_only")
        assert 200 in (api.http.post(f"/jobs/{job}/pause").status_code for _ in range(2))
        assert api.http.get(f"{api.url}/readyz").status_code == 200


def test_of_several_hosts_the_primary_is_used(postgres, postgres_url):
    name, host = postgres_url.rpartition("/")[2], f"host=127.0.0.1:{postgres.port}"
    url = f"postgresql://surefoot@/{name}?{host}&{host}"
    with closing(Database(url)) as db, db.read() as connection:
        told = connection.connection.driver_connection.info.get_parameters()
    assert told["target_session_attrs"] == "read-write"


def recorder(api):
    job, lease = api.submit(), Lease(api.service.database, "server", 60)
    api.move(job, "running")
    assert lease.try_to_take()
    store = JobStore(api.service.database, lease, api.settings)
    return job, lambda *records: store.record(
        job, 0, lambda _: Transition(State.RUNNING, "Training"), records
    )


def test_a_record_that_cannot_be_stored_costs_no_other(api_home, database_url):
    with Api(api_home, database=database_url) as api:
        job, record = recorder(api)
        lines = [LogLine(0, "w1", str(n)) for n in range(6)]
        record(*lines[:2], MetricPoint(0, "loss", 2**70, 1), *lines[2:], Event(0, "advice", None))
        assert [it["text"] for it in api.http.get(f"/jobs/{job}/logs").json()["items"]] == [
            *"012345"
        ]
        last = api.http.get(f"/jobs/{job}/events").json()["items"][-1]
        assert last["message"].startswith("2 records of logs and metrics could not be stored")


def test_a_fault_of_the_database_drops_no_record(api_home, postgres_url):
    with Api(api_home, database=postgres_url) as api:
        _, record = recorder(api)
        with api.service.database.write() as connection:
            connection.execute(text("ALTER TABLE logs RENAME TO elsewhere"))
        with pytest.raises(ProgrammingError):  # and so the batch is not acknowledged
            record(LogLine(0, "w1", "kept"))
