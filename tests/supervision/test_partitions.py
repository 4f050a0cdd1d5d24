"""What the supervisor makes of cut links. tests/hosts cuts real ones."""

from dataclasses import replace

import pytest

from surefoot.protocol import messages as m
from surefoot.protocol.reports import LEASE
from surefoot.supervision.actions import Send
from tests.support.rig import Rig

WAITING = m.Beat(activity="communication")


def sent(rig, kind):
    found = [it for it in rig.actions if isinstance(it, Send) and isinstance(it.message, kind)]
    return [(it.worker, it.message) for it in found]


def train_alone(rig, seconds):
    """w1 finishes rounds, which it could not if another member took no part."""
    for _ in range(2 * seconds):
        rig.wait(0.5, w1=m.Beat(rig.ticks + 1, rounds=rig.ticks + 1))


def test_silence_on_all_nodes_at_once_is_borne_for_the_lease():
    rig = Rig({"a": 1, "b": 1})
    rig.say("w1", m.Broken(1, "reset"))
    rig.wait(LEASE - 2)
    assert rig.machine.reason == "Out of touch with w1, w2, which may train on."
    rig.wait(1, busy=["w1"])
    rig.wait(20, busy=["w1", "w2"])
    assert not rig.lost() and len(rig.told("partition")) == len(rig.told("partition_healed")) == 1
    rig.wait(LEASE)
    assert "w1" in rig.lost()


@pytest.mark.parametrize(("unreachable", "limit"), [((), 10), (("a",), LEASE)])
def test_a_silent_node_that_has_all_workers_gets_the_lease_if_it_is_out_of_reach(
    unreachable, limit
):
    rig = Rig({"a": 2})
    rig.machine.order(replace(rig.machine.roster.orders, unreachable=frozenset(unreachable)))
    rig.wait(limit - 1)
    assert not rig.lost()
    rig.wait(1)
    assert "w1" in rig.lost()


def test_a_silent_worker_that_takes_part_in_rounds_stays_for_the_lease():
    rig = Rig({"a": 1, "b": 1})
    train_alone(rig, int(LEASE) - 1)
    assert not rig.lost()
    train_alone(rig, 1)
    assert rig.lost() == {"w2": "silent"}


def test_it_goes_once_the_rounds_stop():
    rig = Rig({"a": 1, "b": 1})
    train_alone(rig, 30)
    rig.wait(10, w1=rig.machine.members[0].beat)
    assert rig.lost() == {"w2": "silent"}


def test_nobody_joins_while_a_member_is_out_of_touch():
    rig = Rig({"a": 1, "b": 1})
    train_alone(rig, 10)
    rig.machine.order(replace(rig.machine.roster.orders, nodes={"a": 2, "b": 1}))
    rig.advance()
    rig.say("w3", m.Hello(3), m.Ready())
    assert not sent(rig, m.Park)
    rig.say("w2", m.Beat())
    assert sent(rig, m.Park)
    assert rig.told("recovered")[0].data == {"seconds": 0, "steps_redone": 0}


def parted():
    """Nodes a and b have lost each other, and w3 is ready on b."""
    rig = Rig({"a": 1, "b": 1})
    rig.wait(10, w1=WAITING, w2=WAITING)
    for name in ("w1", "w2"):
        rig.say(name, m.Reached(1, frozenset()))
    rig.say("w1", m.Stepped(2, 6))
    rig.exit("w2", "crashed")
    while "w3" not in [it.id for it in rig.machine.roster.present()]:
        rig.wait(1, busy=["w1"])
    rig.say("w3", m.Hello(3), m.Ready())
    return rig


def answer_check(rig, *reached):
    check = next(it for name, it in reversed(sent(rig, m.CheckLinks)) if name == "w3")
    rig.say("w3", m.Reached(check.number, frozenset(reached)))


def test_a_worker_beyond_a_cut_joins_only_once_it_has_reached_the_members():
    rig = parted()
    assert [it.data["nodes"] for it in rig.told("partition")] == [["a", "b"]]
    for _ in range(3):
        answer_check(rig)
        rig.wait(5, busy=["w1", "w3"])
    assert not sent(rig, m.Park) and "1 worker cannot reach the others" in rig.machine.reason
    answer_check(rig, "w1")
    assert sent(rig, m.Park) and rig.told("partition_healed")


def test_a_worker_that_stays_beyond_a_cut_makes_way_for_another_node():
    rig = parted()
    rig.wait(40, busy=["w1", "w3"])
    assert not rig.machine.roster.avoided(rig.now)
    rig.wait(35, busy=["w1", "w3"])
    assert rig.machine.roster.avoided(rig.now) == {"b"}


def test_a_stall_is_no_longer_than_the_gap_between_two_steps():
    rig = Rig({"a": 1, "b": 1})
    rig.wait(10, busy=["w1"])
    rig.say("w1", m.Stepped(2, 6, gap=1.5))
    assert rig.told("recovered")[0].data["seconds"] == 1.5
