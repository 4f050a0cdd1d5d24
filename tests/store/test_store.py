import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import func, select

from surefoot.jobs.parsing import validate_spec
from surefoot.jobs.states import IllegalTransition, State, Wanted
from surefoot.protocol.reports import Event, LogLine, MetricPoint, WorkerInfo
from surefoot.store import jobs, steering, tables
from surefoot.store.database import Database
from surefoot.store.listing import BadCursor, list_jobs
from surefoot.store.metrics import read_metrics
from surefoot.store.records import MAX_LINE, append_records, read_events, read_logs
from surefoot.store.vault import UnreadableSecrets, Vault

pytest_plugins = ["tests.support.servers"]


@pytest.fixture
def db(database_url):
    database = Database(database_url)
    yield database
    database.close()


def create(db, job_id=None, **spec):
    spec = validate_spec({"entrypoint": "a.py", "resources": {"cpu": 1, "gpu": 0}, **spec})
    with db.write() as connection:
        return jobs.create_job(connection, spec, owner="team", job_id=job_id).id


def do(db, action, *arguments, **options):
    with db.write() as connection:
        return action(connection, *arguments, **options)


def series(db, job, **options):
    found = do(db, read_metrics, job, **options)
    return {name: points[["step", "value"]].tolist() for name, points in found.items()}


def test_a_state_and_its_event_change_together_or_not_at_all(db):
    job = create(db)
    with pytest.raises(ZeroDivisionError), db.write() as connection:
        jobs.change_state(connection, job, State.STARTING, "Lost", attempt=1)
        raise ZeroDivisionError
    assert (do(db, jobs.get_job, job).attempt, len(do(db, read_events, job))) == (0, 1)

    worker = WorkerInfo("w1", "n1", "training", pid=7, leader=True, seconds={"data": 1.5})
    started = do(db, jobs.change_state, job, State.STARTING, "Placing", workers=[worker])
    assert started.workers == (worker,) and started.started_at and not started.finished_at
    failed = do(db, jobs.change_state, job, State.FAILED, "It\0 raised", error="\udcff")
    assert failed.finished_at and failed.workers == () and failed.error == "?"
    assert [e.data["state"] for e in do(db, read_events, job)] == ["queued", "starting", "failed"]
    with pytest.raises(IllegalTransition):
        do(db, jobs.change_state, job, State.RUNNING, "No")


def test_steering(db):
    job = create(db)
    assert do(db, steering.pause, job, "me").state == State.PAUSED
    assert do(db, steering.resume, job, "me").state == State.QUEUED
    do(db, jobs.change_state, job, State.STARTING, "Placing")
    for action, wanted in [
        (steering.pause, Wanted.PAUSED),
        (steering.resume, Wanted.RUNNING),
        (steering.cancel, Wanted.CANCELLED),
    ]:
        asked = do(db, action, job, "me")
        assert (asked.state, asked.wanted) == (State.STARTING, wanted)
    for action in (steering.pause, steering.resume):
        with pytest.raises(IllegalTransition, match="being cancelled"):
            do(db, action, job, "me")
    do(db, jobs.change_state, job, State.FAILED, "Timed out", seconds_run=50, error="late")
    again = do(db, steering.resume, job, "me")
    assert (again.state, again.wanted, again.timeout_from) == (State.QUEUED, Wanted.RUNNING, 50)
    assert again.error is None and again.finished_at is None


def test_a_cancel_that_races_a_start_is_never_lost(db):
    def start(job, gate):
        gate.wait()
        with db.write() as connection:
            if jobs.get_job(connection, job, lock=True).state == State.QUEUED:
                jobs.change_state(connection, job, State.STARTING, "Placing", attempt=1)

    with ThreadPoolExecutor() as pool:
        for _ in range(10):
            job, gate = create(db), threading.Barrier(2)
            starting = pool.submit(start, job, gate)
            gate.wait()
            do(db, steering.cancel, job, "me")
            starting.result()
            found = do(db, jobs.get_job, job)
            assert found.wanted == Wanted.CANCELLED
            assert (found.state, found.attempt) in [(State.CANCELLED, 0), (State.STARTING, 1)]


def test_a_reader_misses_nothing_that_writers_add_at_once(db):
    job = create(db)

    def write(worker):
        for n in range(15):
            do(db, append_records, job, [LogLine(0, worker, f"{worker} {n}")])

    seen = []
    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, worker) for worker in "abc"]
        done = False
        while not done:
            done = all(writer.done() for writer in writers)
            with db.read() as connection:
                seen += read_logs(connection, job, after=seen[-1].id if seen else 0)
    assert [line.id for line in seen] == list(range(1, 46))
    assert len({line.text for line in seen}) == 45


def test_logs_rotate_per_job(db):
    quiet, loud = create(db), create(db)
    do(db, append_records, quiet, [LogLine(0, "w1", "keep me")], max_log_bytes=1000)
    for batch in range(5):
        lines = [LogLine(0, "w1", f"{batch * 20 + n:036}") for n in range(20)]
        do(db, append_records, loud, lines, max_log_bytes=1000)
    assert [int(line.text) for line in do(db, read_logs, loud)] == list(range(90, 100))
    assert [line.text for line in do(db, read_logs, quiet)] == ["keep me"]


def test_any_text_is_stored_and_searched_as_text(db):
    job = create(db)
    texts = ["100% a_b", "1000 axb", "ÉTÉ \\", "nul\0 half\ud83d", "x" * (MAX_LINE + 5)]
    event = Event(0, "warning", "m\0", data={"loss": math.nan, "text": "\0\udc00"})
    do(db, append_records, job, [*(LogLine(0, "w1", text) for text in texts), event])
    for search, ids in {"0%": [1], "a_b": [1], "été \\": [3], "'; --": [], "5 more": [5]}.items():
        assert [line.id for line in do(db, read_logs, job, search=search)] == ids
    assert do(db, read_logs, job)[3].text == "nul\ufffd half?"
    assert do(db, read_events, job)[-1].data == {"loss": "NaN", "text": "\0?"}


def test_metrics_overwrite_and_can_be_followed(db):
    job = create(db)
    first = [MetricPoint(0, "loss", step, step) for step in reversed(range(600))]
    do(db, append_records, job, [*first, MetricPoint(0, "sys/rate", 1, 5)])
    cursor = do(db, jobs.get_job, job).metric_count
    replayed = [(255, -1), (256, 0), (256, math.inf), (600, -math.inf), (3, math.nan)]
    do(db, append_records, job, [MetricPoint(0, "loss", *point) for point in replayed])

    assert [step for step, _ in series(db, job)["loss"]] == list(range(601))
    (nan_step, nan), *others = series(db, job, after=cursor)["loss"]
    assert nan_step == 3 and math.isnan(nan)
    assert others == [(255, -1), (256, math.inf), (600, -math.inf)]
    assert series(db, job, after=cursor, upto=cursor + 1) == {"loss": [(255, -1)]}
    assert list(series(db, job)) == ["loss"]
    assert list(series(db, job, system=True)) == ["loss", "sys/rate"]
    assert series(db, job, names=["sys/rate"]) == {"sys/rate": [(1, 5)]}
    assert do(db, jobs.get_job, job).latest["loss"] == [3, "NaN"]


def test_names_and_prefixes(db):
    create(db, "abc1", name="twin")
    create(db, "abc2", name="twin")
    create(db, "xyz1", name="abc")
    for reference, expected in {"abc1": "abc1", "abc": "xyz1", "x": "xyz1"}.items():
        assert do(db, jobs.resolve_job, reference) == expected
    for reference in ("twin", "ab"):
        with pytest.raises(jobs.AmbiguousJob, match=r"abc2 .*abc1"):
            do(db, jobs.resolve_job, reference)
    for reference in ("%", "_bc1", "", "\0", "XYZ"):
        with pytest.raises(jobs.NoSuchJob):
            do(db, jobs.resolve_job, reference)


def test_pages_hold_each_job_once_in_order(db):
    ids = [create(db, name=f"n{n % 2}", priority=n % 3) for n in range(7)]
    orders = {
        "-created_at": ids[::-1],
        "name": ids[0::2] + ids[1::2],
        "-priority": (ids[0::3] + ids[1::3] + ids[2::3])[::-1],
        "state": ids,
    }
    for sort, expected in orders.items():
        page, cursor, total = do(db, list_jobs, sort=sort, limit=3)
        with pytest.raises(BadCursor):
            do(db, list_jobs, sort="step", cursor=cursor)
        while cursor:
            more, cursor, _ = do(db, list_jobs, sort=sort, limit=3, cursor=cursor)
            page += more
        assert ([job.id for job in page], total) == (expected, 7)


def test_secrets_need_the_key_and_go_with_their_job(db):
    job, vault = create(db), Vault("one key")
    do(db, vault.write, job, {"TOKEN": "hunter2"})
    do(db, append_records, job, [LogLine(0, "w1", "x"), MetricPoint(0, "loss", 0, 1)])
    assert do(db, vault.read, job) == {"TOKEN": "hunter2"}
    with pytest.raises(UnreadableSecrets):
        do(db, Vault("another").read, job)
    with db.write() as connection:
        assert b"hunter2" not in connection.scalar(select(tables.secrets.c.encrypted))
        jobs.delete_job(connection, job)
        for table in (tables.secrets, tables.logs, tables.metrics, tables.events):
            assert connection.scalar(select(func.count()).select_from(table)) == 0
