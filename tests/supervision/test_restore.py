"""Supervisors under a controller whose database was restored, and so is behind the storage."""

import threading

import pytest

from surefoot.checkpoints import catalog
from surefoot.checkpoints.start import copy_start
from surefoot.jobs.spec import JobSpec
from surefoot.protocol import messages as m
from surefoot.protocol.reports import Launch, LogLine, MetricPoint, Orders
from surefoot.storage import Storage
from surefoot.supervision.supervisor import Supervisor
from surefoot_harness.waiting import until


class Attempt:
    """A real supervisor, and the fleet in which it would start its workers."""

    def __init__(self, storage, number, kind):
        self.started = []
        spec = JobSpec(entrypoint="train.py", kind=kind)
        self.supervisor = Supervisor(Launch("job", number, spec, storage, ""), self)

    def start(self, worker, node):
        self.started.append(worker)

    def send(self, worker, message):
        pass

    def kill(self, worker):
        pass

    def sync(self, **orders):
        return self.supervisor.sync(Orders({"node": 1}, **orders))

    def starts(self):
        """Whether it starts a worker, or else stops."""
        until(lambda: self.sync().phase == "stopped" or self.started, timeout=20)
        return bool(self.started)

    def hear(self, message):
        self.supervisor.hear(self.started[0], [message])


@pytest.fixture
def job(tmp_path):
    job = Storage(str(tmp_path)).job("job")
    job.write(catalog.CODE, b"")
    return job


@pytest.fixture
def attempt(tmp_path, job):
    begun = []

    def begin(number, kind="surefoot"):
        begun.append(Attempt(str(tmp_path), number, kind))
        return begun[-1]

    yield begin
    for one in begun:
        one.supervisor.close()


def manifest(name, artifacts=None):
    facts = {"step": 1, "created": 0, "reason": "periodic", "objects": [], "files": {}}
    return catalog.Manifest(name=name, artifacts=artifacts or {}, **facts)


@pytest.mark.parametrize("kind", ["surefoot", "torchrun"])
@pytest.mark.parametrize("number", [2, 5])
def test_no_worker_starts_under_a_used_number(attempt, kind, number):
    assert attempt(5, kind).starts()
    again = attempt(number, kind)
    assert not again.starts()
    assert again.sync().last_attempt == 5
    assert attempt(6, kind).starts()


@pytest.mark.parametrize(
    "path",
    [
        "attempts/00003",
        "checkpoints/00003-0000001-000000004/state.json",
        "blobs/00003-00000001-0000000004",
    ],
)
def test_any_file_of_an_attempt_shows_that_its_number_is_used(job, attempt, path):
    """A copy of a live storage may hold an attempt's files and not its mark."""
    job.write(path, b"")
    again = attempt(3)
    assert not again.starts()
    assert again.sync().last_attempt == 3


def test_of_two_supervisors_that_claim_a_number_together_at_most_one_starts(attempt, monkeypatch):
    both, write, writers = threading.Barrier(2), Storage.write, set()

    def write_together(self, path, data):
        if threading.current_thread() not in writers:
            writers.add(threading.current_thread())
            both.wait(20)
        write(self, path, data)

    monkeypatch.setattr(Storage, "write", write_together)
    assert sum([one.starts() for one in (attempt(2), attempt(2))]) <= 1


@pytest.mark.parametrize("failing", [1, 2])
def test_a_claim_that_only_seems_to_fail_is_still_its_own(attempt, monkeypatch, failing):
    write, writes = Storage.write, []

    def lose_the_answer(self, path, data):
        write(self, path, data)
        writes.append(path)
        if len(writes) == failing:
            raise TimeoutError("no answer")

    monkeypatch.setattr(Storage, "write", lose_the_answer)
    assert attempt(1).starts()


def test_a_job_that_waits_for_the_storage_says_so_and_can_be_stopped(job, attempt):
    job.write("attempts", b"a file, so that nothing can be written under it")
    one = attempt(1)
    until(lambda: "Waiting for the storage: " in one.sync().reason, timeout=20)
    until(lambda: one.sync(stop="cancel").phase == "stopped", timeout=20)
    assert not one.started


def test_a_live_supervisor_says_how_many_records_the_database_has_lost(attempt):
    one = attempt(1)
    assert one.starts()
    one.hear(m.Records(tuple(LogLine(0, "w1", text) for text in "abcde")))
    assert one.sync(acked=4).skipped == 0
    report = one.sync(acked=1)
    assert (report.skipped, [line.text for line in report.records]) == (3, ["e"])


def test_a_checkpoint_holds_the_last_point_of_each_metric_though_it_was_stored(job, attempt):
    """Or a trial that finished after the backup would be judged by an earlier value."""
    one = attempt(1)
    assert one.starts()
    one.hear(m.Records((MetricPoint(0, "loss", 1, 0.5), MetricPoint(0, "loss", 2, 0.25))))
    one.sync(acked=2)
    one.hear(m.Saved(saved := manifest("00001-0000001-000000000"), 0.0))
    until(lambda: catalog.list_checkpoints(job), timeout=20)
    assert job.read(f"{saved.folder}/{catalog.METRICS}") == b'[[0, "loss", 2, 0.25]]'


def test_output_files_from_start_from_are_not_overwritten_by_the_new_job(job, attempt, tmp_path):
    source, stamp = Storage(str(tmp_path)).job("source"), "00001-0000001-000000000"
    stored = catalog.write_file(source, f"blobs/{stamp}", b"inherited")
    saved = manifest("00001-0000001-000000001", {"a": catalog.Artifact(blob=stamp, **dict(stored))})
    catalog.write_manifest(source, saved.folder, saved)
    start = copy_start(source, job, with_artifacts=True)
    assert attempt(1).starts()

    job.write(f"blobs/{stamp}", b"its own")  # the first name that its workers give out
    assert job.read(start.artifacts["a"].location) == b"inherited"
