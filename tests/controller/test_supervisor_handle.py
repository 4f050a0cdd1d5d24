"""When the controller calls a supervisor, and when it gives one up. Time is the test's."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from ray.exceptions import ActorUnavailableError

from surefoot.protocol.reports import Orders, Report
from surefoot_actors.controller import supervisor_handle as module
from surefoot_actors.controller.supervisor_handle import Answer, Lost, SupervisorHandle

ORDERS, REPORT, PATIENCE = Orders({"node": 1}), Report("running", "Training"), 60


class Line:
    def __init__(self, monkeypatch):
        self.now, self.calls, self.killed = 0.0, [], False
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(module.ray, "kill", lambda _: setattr(self, "killed", True))
        self.handle = SupervisorHandle(SimpleNamespace(sync=self), 1, answered=lambda: None)

    def remote(self, orders):
        self.calls.append(Future())
        return SimpleNamespace(future=lambda: self.calls[-1])

    def poll_after(self, seconds):
        self.now += seconds
        return self.handle.poll(PATIENCE)


@pytest.fixture
def line(monkeypatch):
    line = Line(monkeypatch)
    line.handle.send(ORDERS, 0.5)
    line.calls[0].set_result(REPORT)
    assert line.poll_after(0) == Answer(ORDERS, REPORT)
    return line


def test_new_orders_go_at_once_and_the_same_ones_when_they_are_due(line):
    assert line.handle.send(Orders({"node": 1}, acked=7), 0.5) == 0.5 and len(line.calls) == 1
    line.handle.send(Orders({"node": 1}, stop="cancel"), 0.5)
    assert len(line.calls) == 2


def test_a_supervisor_is_not_blamed_for_the_controllers_own_silence(line):
    assert not any(line.poll_after(1) for _ in range(10 * PATIENCE))
    line.handle.send(ORDERS, 0.5)
    assert line.poll_after(10 * PATIENCE) is None and not line.killed


def test_one_that_stays_out_of_reach_is_killed_and_counts_as_lost_once_it_must_be_dead(line):
    while not line.killed:
        line.handle.send(ORDERS, 0)
        line.calls[-1].set_exception(ActorUnavailableError("no route", None))
        assert line.poll_after(1) is None and line.now <= PATIENCE + 1
    assert line.now > PATIENCE
    assert line.poll_after(10) == Lost("Its supervisor did not answer for 60 s")
