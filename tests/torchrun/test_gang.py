"""The state machine of a torchrun job, on a scripted clock."""

import signal
from dataclasses import replace

import pytest

from surefoot.jobs.spec import JobSpec
from surefoot.protocol import messages as m
from surefoot.protocol.reports import Launch
from surefoot.supervision.actions import Emit, Send, Start
from surefoot.supervision.gang import MAX_RESTARTS, Gang

PEER_GONE = "RuntimeError: Connection closed by peer [127.0.0.1]:1234"


class World:
    """Workers that start and answer at once. Scripts run until the test ends them."""

    def __init__(self, nodes, storage="/storage", **spec):
        spec = {"entrypoint": "t.py", "kind": "torchrun", "workers": "1..8", **spec}
        self.gang = Gang(Launch("job", 1, JobSpec.model_validate(spec), storage, "/cache"))
        self.now, self.told, self.halts = 1.0, [], {}
        self.runs, self.collects, self.storage_problem = {}, 0, None
        self.order(nodes=nodes)

    def order(self, **changes):
        self.gang.order(replace(self.gang.roster.orders, **changes))
        self.settle()

    def hear(self, worker, message):
        self.gang.hear(self.now, worker, message)

    def settle(self):
        while actions := self.gang.advance(self.now):
            for action in actions:
                self._do(action)

    def _do(self, action):
        match action:
            case Start(worker=worker):
                self.hear(worker, m.Hello(1, gpu=worker[1:]))
                self.hear(worker, m.Ready())
            case Send(worker, m.Prepare(generation)):
                self.hear(worker, m.Prepared(generation, f"address-of-{worker}", 1000))
            case Send(worker, m.Spawn(generation, env)):
                self.runs.setdefault(generation, {})[worker] = env
            case Send(worker, m.Terminate(grace=grace)):
                self.halts[worker] = grace
            case Send(worker, m.Collect(generation)):
                self.collects += 1
                self.hear(worker, m.Collected(generation, self.storage_problem))
            case Emit():
                self.told.append(action.message)

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            for worker in self.gang.roster.present():
                self.hear(worker.id, m.Beat())
            self.settle()

    def exit(self, worker, status=0, **more):
        self.hear(worker, m.Exited(max(self.runs), status, **{"time": self.now, **more}))
        self.settle()

    def obey_halts(self, status=-signal.SIGTERM):
        halted, self.halts = self.halts, {}
        assert halted
        for worker in halted:
            self.exit(worker, status, halted=True)

    @property
    def sizes(self):
        return [len(run) for run in self.runs.values()]


def test_ranks_on_a_node_are_neighbours_and_see_each_others_gpus():
    world = World({"a": 1, "b": 2})
    world.order(nodes={"a": 2, "b": 2})
    world.wait(3)
    world.obey_halts()
    names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "LOCAL_WORLD_SIZE", "CUDA_VISIBLE_DEVICES")
    assert {worker: [env[name] for name in names] for worker, env in world.runs[2].items()} == {
        "w1": ["0", "0", "0", "2", "1,4"],
        "w4": ["1", "1", "0", "2", "1,4"],
        "w2": ["2", "0", "1", "2", "2,3"],
        "w3": ["3", "1", "1", "2", "2,3"],
    }
    assert {env["MASTER_ADDR"] for env in world.runs[2].values()} == {"address-of-w1"}


def test_workers_that_arrive_one_by_one_do_not_each_cost_a_restart():
    world = World({"a": 1})
    for workers in (2, 3):
        world.order(nodes={"a": workers})
        world.wait(2)
    assert not world.halts
    world.wait(1)
    world.obey_halts()
    world.order(nodes={"a": 4})
    world.wait(59)
    assert not world.halts
    world.wait(1)
    world.obey_halts()
    assert world.sizes == [1, 3, 4]


def test_a_script_that_answers_sigterm_with_zero_has_not_succeeded():
    world = World({"a": 2})
    world.order(nodes={"a": 1})
    world.obey_halts(status=0)
    assert (world.gang.outcome, world.sizes) == (None, [2, 1])
    world.hear("w1", m.Notice())  # the whole node was sent SIGTERM
    world.exit("w1")
    assert (world.gang.outcome, world.sizes) == (None, [2, 1, 1])


def test_it_never_runs_below_min_and_lets_the_scheduler_see_that():
    world = World({"a": 1, "b": 1})
    world.order(least=2)
    world.gang.exited(world.now, "w2", "node", "its node is gone.")
    world.order(nodes={"a": 1})
    world.obey_halts()
    world.wait(120)
    assert world.sizes == [2]
    assert [worker.state for worker in world.gang.roster.describe(None)] == ["starting"]
    assert world.gang.reason == "Restarting: 1 of 2 workers ready."
    world.order(nodes={"a": 1, "c": 1})
    assert list(world.runs[2]) == ["w1", "w3"]


def test_it_can_be_scaled_below_the_min_it_was_launched_with():
    world = World({"a": 2}, workers=2)
    world.order(nodes={"a": 1}, least=1)
    world.obey_halts()
    assert world.sizes == [2, 1]


def test_the_rank_that_raised_is_blamed_though_its_peer_exits_first():
    world = World({"a": 2})
    world.exit("w1", 1, error=PEER_GONE, output="the peer's traceback")
    world.wait(5)
    assert not world.halts
    world.exit("w2", 1, error="KeyError: 'x'", output="its own traceback")
    outcome = world.gang.outcome
    assert (outcome.phase, outcome.error) == ("failed", "its own traceback")
    assert outcome.reason == "Rank 1 (w2) failed: KeyError: 'x'"


def crash(world):
    world.exit("w1", 1, error=PEER_GONE)
    world.exit("w2", -signal.SIGKILL)


def test_crashes_are_retried_a_few_times():
    world = World({"a": 2})
    for _ in range(MAX_RESTARTS + 1):
        assert world.gang.outcome is None
        crash(world)
    counts = [run["w1"]["TORCHELASTIC_RESTART_COUNT"] for run in world.runs.values()]
    assert counts == list(map(str, range(MAX_RESTARTS + 1)))
    assert "Gave up after 6 crashes. Rank 1 (w2) was ended by signal 9" in world.gang.outcome.reason


def test_a_healthy_hour_gives_the_tries_back():
    world = World({"a": 2})
    for _ in range(MAX_RESTARTS):
        crash(world)
    world.wait(3600)
    for _ in range(MAX_RESTARTS):
        crash(world)
    assert world.gang.outcome is None


def test_lost_nodes_use_up_no_tries_and_excuse_the_errors_they_cause():
    world = World({"a": 1, "b2": 1})
    for number in range(2, 30):
        world.exit("w1", 1, error=PEER_GONE)
        world.gang.exited(world.now, f"w{number}", "node", "its node is gone.")
        world.order(nodes={"a": 1, f"b{number + 1}": 1})
    assert (world.gang.outcome, world.sizes) == (None, [2] * 29)


def test_a_silent_worker_is_replaced():
    world = World({"a": 2})
    for _ in range(11):
        world.now += 1
        world.hear("w1", m.Beat())
        world.settle()
    world.obey_halts()
    world.wait(10)
    assert list(world.runs[2]) == ["w1", "w3"]


def test_a_cancel_shortens_the_grace_and_waits_for_nobody_long():
    world = World({"a": 1}, env={"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "600"})
    world.order(stop="checkpoint")
    assert world.halts == {"w1": 600}
    world.order(stop="cancel")
    assert world.halts == {"w1": 5}
    world.wait(20)
    assert world.gang.outcome.phase == "stopped"


@pytest.mark.parametrize("grace", ["soon", "-1", "1.5", ""])
def test_a_bad_grace_fails_the_job_by_name(grace):
    world = World({"a": 1}, env={"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": grace})
    assert "TORCH_ELASTIC_SHUTDOWN_TIMEOUT must be a whole number" in world.gang.outcome.reason
    assert not world.runs


def test_success_waits_until_the_files_are_stored():
    world = World({"a": 1})
    world.storage_problem = "OSError: No space left on device"
    world.exit("w1")
    world.wait(12)
    assert (world.gang.outcome, world.collects) == (None, 3)
    assert "No space left" in world.gang.reason
    world.storage_problem = None
    world.wait(5)
    assert world.gang.outcome.phase == "succeeded"


def test_with_an_object_store_files_are_stored_before_each_restart():
    world = World({"a": 1, "b": 1}, storage="s3://bucket")
    assert any("only files written on rank 0's node last" in text for text in world.told)
    world.order(nodes={"b": 1})
    world.obey_halts()
    assert (world.collects, list(world.runs[2])) == (1, ["w2"])


def test_with_workers_per_node_a_node_that_lacks_one_is_left_out():
    world = World({"a": 2, "b": 2}, workers="2..4", workers_per_node=2)
    answer = world._do
    world._do = lambda action: isinstance(action, Start) or answer(action)
    world.gang.exited(world.now, "w4", "crashed", "it died.")
    world.settle()
    world.obey_halts()
    world.wait(61)
    assert list(world.runs[2]) == ["w1", "w2"]
    world.wait(70)
    assert not world.halts  # w3 alone is no reason to grow


def test_ranks_are_restarted_only_while_all_sit_still():
    world = World({"a": 2})
    for worker, stacks in [("w1", "in barrier"), ("w1", None), ("w2", "in read")]:
        world.hear(worker, m.Still(1, stacks))
        world.settle()
    assert not world.halts
    world.hear("w1", m.Still(1, "in barrier"))
    world.settle()
    world.obey_halts()
    assert world.sizes == [2, 2]
    assert any("Rank 0 (w1), in barrierRank 1 (w2), in read" in text for text in world.told)


def test_a_recovery_lasts_until_the_script_logs_again():
    world = World({"a": 2})
    world.hear("w1", m.Logged(1, 120, 130))
    world.gang.exited(world.now, "w2", "crashed", "it died.")
    world.settle()
    world.obey_halts()
    world.wait(30)
    world.hear("w1", m.Logged(2, 110, 115))
    world.settle()
    assert world.gang.failures.step == 115
    assert world.told[-1] == (
        "Training went on 30.00 s after the loss of w2. It redoes at least 21 steps."
    )
