import queue
import threading

import pytest

from surefoot.checkpoints import catalog
from surefoot.jobs.spec import JobSpec
from surefoot.protocol import messages as m
from surefoot.protocol.reports import Launch
from surefoot.storage import Storage
from surefoot.supervision import committer
from surefoot.supervision.committer import Committed, Committer, Superseded
from surefoot.workers.elastic.start_state import find_start_state
from surefoot_harness.waiting import until

SPEC = JobSpec(entrypoint="train.py", checkpoint={"keep": 2})


@pytest.fixture
def job(tmp_path):
    job = Storage(str(tmp_path)).job("job")
    job.write(catalog.CODE, b"")
    return job


@pytest.fixture
def attempt(tmp_path, job):
    committers = queue.SimpleQueue()

    def begin(number):
        committers.put(one := Committer(Launch("job", number, SPEC, str(tmp_path), "")))
        until(lambda: one.settled)
        return one

    yield begin
    while not committers.empty():
        committers.get().close()


def write(job, name):
    files = {"state.json": catalog.write_file(job, f"checkpoints/{name}/state.json", b"{}")}
    facts = {"step": 1, "created": 0, "reason": "periodic", "objects": [], "artifacts": {}}
    return m.Saved(catalog.Manifest(name=name, files=files, **facts), 0.0)


def commit(one, saved):
    one.commit(saved, [])
    return one.results.get(timeout=60)


def test_an_earlier_attempt_commits_and_publishes_nothing(job, attempt):
    first = attempt(1)
    assert isinstance(commit(first, write(job, "1-a")), Committed)
    attempt(2)
    assert isinstance(commit(first, write(job, "1-b")), Superseded)
    first.publish(m.Published("1-c", {}))
    until(lambda: first.settled)
    assert [manifest.name for manifest in catalog.list_checkpoints(job)] == ["1-a"]
    assert not job.exists("artifacts.json")


def test_an_attempt_that_saves_nothing_still_learns_of_its_successor(attempt, monkeypatch):
    monkeypatch.setattr(committer, "_FENCE_EVERY", 0)
    first = attempt(1)
    attempt(2)
    assert isinstance(first.results.get(timeout=60), Superseded)


def test_pruning_spares_what_is_being_written_and_does_not_count_what_is_invalid(job, attempt):
    one = attempt(1)
    for name in "abc":
        commit(one, write(job, name))
    write(job, "d"), write(job, "f")
    one.passed_over("b", "d")
    commit(one, write(job, "e"))
    assert job.names("checkpoints") == ["b", "e", "f"]


def test_commits_that_pile_up_behind_slow_storage_give_way_to_the_newest(job, attempt, monkeypatch):
    one, answers, real = attempt(1), threading.Event(), catalog.write_manifest
    monkeypatch.setattr(catalog, "write_manifest", lambda *all: answers.wait() and real(*all))
    for name in "abcdef":
        one.commit(write(job, name), [])
    answers.set()
    names = []
    while "f" not in names:
        names.append(one.results.get(timeout=60).saved.manifest.name)
    assert names[-2:] == ["e", "f"] and len(names) <= 3
    assert job.names("checkpoints") == ["e", "f"]


def test_a_failed_checkpoint_gives_its_room_back(job, attempt):
    one = attempt(1)
    commit(one, write(job, "a"))
    write(job, "b"), write(job, "c"), write(job, "d")
    one.remove_unfinished("c")
    until(lambda: one.settled)
    assert job.names("checkpoints") == ["a", "d"]


def test_a_lost_mount_does_not_pass_for_a_job_without_checkpoints(job, tmp_path):
    storage = Storage(str(tmp_path))
    assert find_start_state(storage, "job", SPEC, download=dict).step == 0
    job.remove()
    with pytest.raises(FileNotFoundError, match="no longer at"):
        find_start_state(storage, "job", SPEC, download=dict)
