from surefoot.protocol.messages import Beat
from surefoot.protocol.reports import Orders
from surefoot.supervision.roster import Roster


def test_speeds_are_against_the_fastest_worker_that_is_there():
    roster = Roster(1)
    roster.order(Orders({"node": 3}))
    roster.fill(0)
    roster.workers["w1"].beat = Beat(usage={"speed": 0.5})
    roster.workers["w2"].beat = Beat(usage={"speed": 0.25})
    assert [worker.usage.get("speed") for worker in roster.describe(None)] == [1, 0.5, None]
