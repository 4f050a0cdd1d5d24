"""Resizes and losses on real processes with real Gloo. tests/actors repeats the core on Ray."""

import pytest

from tests.support import mlp
from tests.support.jobs import Job, run


@pytest.fixture(scope="module")
def digest(tmp_path_factory):
    return run(tmp_path_factory.mktemp("one"), mlp.SCRIPT, exact=True).report.digest


@pytest.mark.parametrize("workers", [1, 2, 3, 7])
@pytest.mark.parametrize("exact", [False, True])
def test_any_pool_trains_as_a_plain_loop_does(tmp_path, digest, workers, exact):
    job = run(tmp_path, mlp.SCRIPT, workers, exact=exact)
    mlp.assert_matches_reference(job)
    assert not exact or job.report.digest == digest


def test_grow_kill_shrink_pause_and_total_loss_change_no_bit(tmp_path, digest):
    with Job(tmp_path, mlp.SCRIPT, 1, [2, 4, 5, 6, 8, 10], exact=True) as job:
        job.run_to(2)
        job.resize(3)
        leader, *others = job.run_to(4).workers
        assert leader.leader and len(others) == 2
        job.kill(leader)
        job.run_to(5)
        assert [w.pid for w in job.run_to(6).workers][:2] == [w.pid for w in others]
        job.resize(2)
        job.run_to(8)
        assert job.stop().reason == "Stopped with a checkpoint at step 8."
        job.resume(3)
        job.kill(*job.run_to(10).workers)
        assert job.succeed().digest == digest
    mlp.assert_matches_reference(job)
    assert [event.data["steps_redone"] for event in job.events("recovered")] == [0, 2]
