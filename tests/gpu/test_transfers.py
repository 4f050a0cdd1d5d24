"""Faults while gradients are on their way."""

import pytest

from tests.support import mlp
from tests.support.cases import OVER_GLOO
from tests.support.jobs import Job, run

# Strikes one worker in step 4, once it has started the first of several buckets. Its peers then
# have a transfer running that can never end.
STRIKE = """
import signal
from surefoot.training.gradients import buckets
from surefoot.training.comm.transport import Transport
buckets.BUCKET_BYTES = 64

def strike_after(name):
    start = getattr(Transport, name)
    def start_and_strike(group, *arguments):
        pending = start(group, *arguments)
        if step.index == 4 and once("struck"):
            {fault}
        return pending
    setattr(Transport, name, start_and_strike)

strike_after("all_reduce"), strike_after("all_to_all")
"""
FAULTS = {
    "kill": ("os.kill(os.getpid(), signal.SIGKILL)", ["crashed"]),
    "freeze": ("os.kill(os.getpid(), signal.SIGSTOP)", ["silent"]),
    "abort": ("group.abort()", []),
}


@pytest.fixture(scope="module")
def digest(tmp_path_factory):
    return run(tmp_path_factory.mktemp("calm"), mlp.SCRIPT, exact=True).report.digest


@pytest.mark.parametrize(("workers", "exact"), [(2, True), (3, True), (3, False)])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_mid_transfer_costs_no_step_and_no_other_worker(
    tmp_path, digest, fault, workers, exact
):
    code, causes = FAULTS[fault]
    text = mlp.script(setup=STRIKE.format(fault=code))
    spec = {"exact": exact, "env": OVER_GLOO, "heartbeat_timeout": 5 if fault == "freeze" else 10}
    with Job(tmp_path, text, workers, [7], **spec) as job:
        job.run_to(7)  # where a replacement joins
        job.succeed()
    assert (job.marks / "struck").exists()
    assert [event.data["cause"] for event in job.events("worker_lost")] == causes, job.story()
    assert [event.data["steps_redone"] for event in job.events("recovered")] == [0]
    mlp.assert_matches_reference(job)
    assert not exact or job.report.digest == digest
