"""Workers that freeze, block, stick or cannot reach each other, and those that are only slow."""

import os
import signal
from dataclasses import replace

import pytest

from surefoot.checkpoints import catalog
from surefoot_harness.ray_cluster import alive
from surefoot_harness.waiting import until
from tests.support import mlp

pytestmark = [pytest.mark.ray, pytest.mark.timeout(900)]  # a test may start cold nodes

HEARTBEAT = 3
# Before step 4 a test may write a node's name into MARKS/cut.
BLOCKING = """
import pathlib, threading
from surefoot.training.comm.transport import Pending, Transport

def forever(*_):
    threading.Event().wait()

def here():
    cut = pathlib.Path(os.environ["MARKS"], "cut")
    return cut.exists() and cut.read_text() == os.environ["NODE"]

def instead(name, other):
    real = getattr(Transport, name)
    setattr(Transport, name, lambda *arguments: (other if here() else real)(*arguments))

class Unanswered:
    def is_completed(self): return False
    def get_future(self): return torch.futures.Future()
"""


def leader_first(report):
    return sorted(report.workers, key=lambda worker: not worker.leader)


@pytest.mark.parametrize("what", ["node", pytest.param("worker", marks=pytest.mark.slow)])
def test_a_frozen_leader_is_evicted_and_changes_nothing_when_it_wakes(spread, site, what):
    """It freezes with a checkpoint, a file and a metric that it has not handed in yet."""
    meddle = """
from surefoot.checkpoints import catalog
write = catalog.write_file
def write_late(*arguments):
    if once("writing"):
        while not os.path.exists(os.environ["MARKS"] + "/awake"): pass
        (run.output_dir / "stale.txt").touch()
        run._session.files.sync_alone()
        run._session.leader.log({"loss": -1.0}, 0)
    return write(*arguments)
catalog.write_file = write_late
"""
    spec = {"heartbeat_timeout": HEARTBEAT, "checkpoint": {"every_steps": 4, "keep": 5}}
    with spread(mlp.script(setup=meddle), 2, [5, 7], **spec) as job:
        frozen, survivor = leader_first(job.run_to(5))
        node = site.cluster.node(frozen.node)
        until((job.marks / "writing").exists)
        node.freeze() if what == "node" else os.kill(frozen.pid, signal.SIGSTOP)
        try:
            job.until(lambda _: job.losses())
            job.place(site.cluster.node(survivor.node))
            assert leader_first(job.run_to(7))[0].pid == survivor.pid
            (job.marks / "awake").touch()
        finally:
            node.wake()
        until(lambda: not alive(frozen.pid))
        job.ends_undisturbed()
    assert job.losses() == [(frozen.id, "silent")] and job.steps_redone() == [0]
    assert "sent no heartbeat" in job.events("worker_lost")[0].message
    assert 4 not in [manifest.step for manifest in catalog.list_checkpoints(job.storage)]
    assert "stale.txt" not in catalog.list_artifacts(job.storage)


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(
            "instead('start', lambda *_: Pending(Unanswered())); instead('_open_gloo', forever)",
            id="its packets vanish",
        ),
        pytest.param(
            "instead('wait', forever); instead('abort', forever)",
            id="its transport blocks",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_job_goes_on_with_those_who_reach_each_other(spread, site, fault):
    script = mlp.script(setup=BLOCKING + fault)
    with spread(script, 3, [4, 6], heartbeat_timeout=HEARTBEAT) as job:
        cut, *others = leader_first(job.run_to(4))
        (job.marks / "cut").write_text(site.cluster.node(cut.node).name)
        job.orders = replace(job.orders, released=5)
        assert cut.node in job.until(lambda report: report.avoid).avoid
        job.place(*(site.cluster.node(worker.node) for worker in others))
        assert {worker.pid for worker in others} <= {w.pid for w in job.run_to(6).workers}
        job.ends_undisturbed()
    assert job.losses() == [(cut.id, "unreachable")] and job.steps_redone() == [0]
    assert "Checking who can reach whom" in job.events("warning")[0].message


def test_a_second_and_a_third_failure_during_recovery_take_the_same_path(spread, site):
    """After a kill, one survivor's abort never returns, and another dies as it reconnects."""
    faults = """
instead("abort", forever)
connect = Transport.connect
def connect_or_die(*arguments):
    if os.path.exists(os.environ["MARKS"] + "/first"):
        die_once("third")
    return connect(*arguments)
Transport.connect = connect_or_die
"""
    cut = "if step.index == 4 and os.environ['NODE'] == os.environ['FIRST']: die_once('first')"
    first, blocked, rest = site.nodes()
    script = mlp.script(setup=BLOCKING + faults, in_loss=cut)
    with spread(script, 4, [4], heartbeat_timeout=HEARTBEAT, env={"FIRST": first.name}) as job:
        job.orders = replace(job.orders, nodes={first.id: 1, blocked.id: 1, rest.id: 2})
        job.run_to(4)
        (job.marks / "cut").write_text(blocked.name)
        job.orders = replace(job.orders, released=4)
        job.until(lambda _: len(job.losses()) > 1)
        (job.marks / "cut").unlink()
        job.ends_undisturbed()
    assert [cause for _, cause in job.losses()] == ["crashed", "unreachable", "crashed"]
    assert "could not get out of a transfer" in job.events("worker_lost")[1].message
    (recovery,) = job.events("recovered")
    assert recovery.data["steps_redone"] == 0
    assert f"the loss of {', '.join(name for name, _ in job.losses())}" in recovery.message


@pytest.mark.slow
def test_sigterm_to_every_worker_costs_no_step(spread):
    with spread(mlp.SCRIPT, 2, [5, 7]) as job:
        workers = job.run_to(5).workers
        for worker in workers:
            os.kill(worker.pid, signal.SIGTERM)
        job.until(lambda _: len(job.events("worker_left")) >= 2)
        job.ends_undisturbed()
    left = {(event.worker, event.data["cause"]) for event in job.events("worker_left")}
    assert {(worker.id, "drain") for worker in workers} <= left
    assert not job.losses() and not any(job.steps_redone())


def test_a_stuck_worker_is_named_with_its_stack_and_replaced(spread):
    setup = "import threading\ndef wait_for_a_lock(): threading.Event().wait()"
    script = mlp.script(setup=setup, in_loss="if step.index == 3 and once('a'): wait_for_a_lock()")
    with spread(script, 2, [6], step_timeout=3) as job:
        job.run_to(6)
        job.until(lambda _: len(job.events("worker_started")) == 3)
        job.ends_undisturbed()
    (named,) = (event for event in job.events("worker_stuck") if "in loss_fn" in event.message)
    assert "in wait_for_a_lock" in named.data["stack"]
    assert job.losses() == [(named.worker, "stuck")] and job.steps_redone() == [0]


SLOW = {
    "a slow worker": {"in_loss": "if run.is_leader and step.index == 3: time.sleep(1.2)"},
    "a long evaluation": {
        "after_step": "if step.index == 3:\n"
        "    run.evaluate(dataset, lambda _: time.sleep(0.5) or {'a': 1.0}, micro_batch_size=5)"
    },
    "a long compile": {
        "in_loss": "if step.index == 3 and once('compiled'):\n"
        "    torch.compile(lambda x: x + 1, backend=lambda g, _: time.sleep(5) or g)(batch[0])"
    },
    "a long ending": {"in_tail": "time.sleep(5)"},
}


@pytest.mark.slow
@pytest.mark.parametrize("what", SLOW)
def test_what_is_only_slow_is_left_alone(spread, what):
    script = mlp.script(setup="import time", **SLOW[what])
    with spread(script, 2, step_timeout=3, heartbeat_timeout=HEARTBEAT) as job:
        job.ends_undisturbed()
    assert not job.losses() and not job.events("recovered")


@pytest.mark.slow
def test_a_call_that_holds_the_interpreter_is_let_through_in_the_end(spread):
    hold = "if step.index == 3: import ctypes; ctypes.PyDLL(None).sleep(5)"
    with spread(mlp.script(before_backward=hold), 1, [3], heartbeat_timeout=HEARTBEAT) as job:
        job.ends_undisturbed()
    assert [cause for _, cause in job.losses()] == ["silent", "silent"]
    assert "raise heartbeat_timeout" in job.events("warning")[0].message
