"""The limits in docs/faults.md, on the pure state machine with a clock of the test's own."""

from dataclasses import replace

import pytest

from surefoot.protocol import messages as m
from surefoot.supervision.actions import Kill
from tests.support.rig import Rig


def test_a_silent_worker_goes_at_the_deadline_and_no_sooner():
    rig = Rig({"a": 1, "b": 1})
    rig.wait(9.5, busy=["w1"])
    assert not rig.lost()
    rig.wait(0.5, busy=["w1"])
    assert rig.lost() == {"w2": "silent"}


def test_a_broken_connection_shortens_the_wait_for_a_whole_node():
    rig = Rig({"a": 1, "b": 2})
    rig.say("w1", m.Broken(1, "reset"))
    rig.wait(2, busy=["w1"])
    assert rig.lost() == {"w2": "node", "w3": "node"}
    assert rig.machine.roster.avoided(rig.now) == {"b"}
    assert not rig.machine.roster.avoided(rig.now + 30)


@pytest.mark.parametrize(
    ("beat", "limit"),
    [
        (m.Beat(in_step=True, activity="compute", stack="here"), 20),
        (m.Beat(in_step=True, stack="here", moving=True), 240),
        (m.Beat(stack="here"), 240),
    ],
)
def test_how_long_a_script_may_stand_still(beat, limit):
    rig = Rig({"a": 1}, step_timeout=20)
    rig.wait(limit - 1, w1=beat)
    assert not rig.lost()
    assert len(rig.told("worker_stuck")) == (not beat.moving)
    rig.wait(1, w1=beat)
    assert rig.lost() == {"w1": "stuck"}


def test_code_between_loops_may_run_for_as_long_as_it_moves():
    rig = Rig({"a": 1}, step_timeout=20)
    rig.wait(600, w1=m.Beat(stack="here", moving=True))
    assert not rig.lost()


def test_a_worker_that_waits_for_the_founder_is_not_called_stuck_but_the_founder_is():
    rig, still = Rig({"a": 2}, train=False, step_timeout=20), m.Beat(stack="here")
    rig.say("w1", m.Hello(1))
    rig.say("w2", m.Hello(2), m.Ready())
    rig.wait(239, w1=still, w2=still)
    assert rig.machine.reason.startswith("Waiting for w1, which has not moved")
    rig.wait(1, w1=still, w2=still)
    assert rig.lost() == {"w1": "stuck"}


def test_a_sample_that_hangs_one_worker_after_another_fails_the_job():
    rig, stuck = Rig({"a": 5}, step_timeout=20), m.Beat(in_step=True, stack="train.py:7")
    names = ["w1", "w2", "w3", "w4", "w5"]
    for _ in range(3):
        assert rig.machine.outcome is None
        name = names.pop()
        rig.wait(21, busy=names, **{name: stuck})
    assert rig.machine.outcome.reason.startswith("A worker was stuck 3 times at about step 5")
    assert "train.py:7" in rig.machine.outcome.error


def test_silence_that_returns_at_one_step_is_given_longer_and_at_last_fails_the_job():
    rig, waits = Rig({"a": 1}, train=False), []
    while rig.machine.outcome is None:
        (name,), began = rig.train(), rig.now
        while name not in rig.lost():
            rig.wait(1)
        waits.append(rig.now - began)
    assert waits == [10, 10, 40, 160, 300, 300, 300]
    assert "raise heartbeat_timeout" in rig.told("warning")[0].message


def test_a_transfer_that_is_only_slow_is_given_longer_each_time():
    rig, waiting = Rig({"a": 1, "b": 1}), m.Beat(activity="communication")
    rig.wait(10, w1=waiting, w2=waiting)
    rig.say("w1", m.Reached(1, frozenset({"w2"})))
    rig.say("w2", m.Reached(1, frozenset({"w1"})))
    again = replace(waiting, ticks=1)
    rig.wait(19, w1=again, w2=again)
    assert rig.machine.generation.number == 2 and len(rig.told("warning")) == 1
    assert not rig.lost()


def test_a_process_that_never_appears_is_replaced():
    rig = Rig({"a": 1}, train=False)
    rig.wait(300)
    assert rig.lost() == {"w1": "node"}
    assert "did not start within 300 s" in rig.machine.reason


def test_workers_that_die_together_as_they_start_use_one_of_six_tries():
    rig, waves = Rig({"a": 8}, train=False), []
    while rig.machine.outcome is None:
        names = rig.starting()
        waves.append(rig.now)
        rig.wait(1)
        for name in names:
            rig.exit(name, "memory")
    assert len(waves) == 6 and waves[-1] < 60
    assert rig.machine.outcome.reason.startswith("Out of memory: workers failed to start 6 times")


@pytest.mark.parametrize(
    ("cause", "tries"), [("crashed", 3), ("memory", 3), ("faulty", 10), ("node", 10)]
)
def test_tries_at_one_step(cause, tries):
    rig = Rig({"a": 1}, train=False)
    for _ in range(tries):
        assert rig.machine.outcome is None
        for _ in range(4):
            rig.exit(*rig.train(), "unreachable")
        rig.exit(*rig.train(), cause)
    assert f"lost {tries} times at about step 5" in rig.machine.outcome.reason


def test_nodes_may_fail_any_number_of_times_while_the_job_gets_further():
    rig = Rig({"a": 1}, train=False)
    for step in range(100):
        (name,) = rig.train(4 * step)
        for later in range(1, 4):
            rig.say(name, m.Beat(step=4 * step + later))
        rig.exit(name, "node")
    assert rig.machine.outcome is None


def test_a_founder_that_dies_handing_over_its_state_uses_a_try():
    rig = Rig({"a": 2}, train=False)
    for _ in range(3):
        while len(rig.starting()) < 2:
            rig.wait(1)
        founder, other = rig.starting()
        for name in (founder, other):
            rig.say(name, m.Hello(1), m.Ready())
        rig.exit(founder, "memory")
        rig.say(other, m.Stateless(rig.machine.generation.number))
    assert rig.machine.outcome.reason.startswith("Out of memory: all workers were lost 3 times")


def test_a_node_is_avoided_for_twice_as_long_each_time():
    rig = Rig({"a": 1}, train=False)
    for seconds in (30, 60, 120):
        rig.exit(*rig.train(), "node")
        rig.wait(seconds - 1)
        assert rig.machine.roster.avoided(rig.now) == {"a"}
        rig.wait(1)
        assert not rig.machine.roster.avoided(rig.now)


def test_a_worker_that_freezes_on_its_way_out_does_not_hold_up_the_end():
    rig = Rig({"a": 2})
    rig.say("w1", m.Finished(5, "digest"))
    rig.wait(10, busy=["w1"])
    assert [action.worker for action in rig.actions if isinstance(action, Kill)] == ["w2"]
