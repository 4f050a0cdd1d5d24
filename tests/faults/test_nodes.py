"""Nodes that fail or are given notice, with the whole service, whose scheduler must answer."""

import pytest

from surefoot_harness.server import Server
from surefoot_harness.waiting import until
from tests.support import mlp
from tests.support.jobs import FAULTS
from tests.support.paced import PacedJob

pytestmark = [pytest.mark.ray, pytest.mark.timeout(900)]  # a test may start cold nodes

ONE_PER_NODE = {"cpu": 1, "gpu": 1}


@pytest.fixture(scope="module")
def server(site, tmp_path_factory):
    home = tmp_path_factory.mktemp("server") / "home"
    with Server(home, cluster=site.cluster, env={"SUREFOOT_SETTLE_TIME": "0"}) as server:
        yield server


@pytest.mark.slow
def test_a_node_on_which_workers_keep_crashing_is_avoided(site, server, digest, tmp_path):
    site.nodes()
    crash = """
if once("cursed"): once(os.environ["NODE"])
if step.index == 5 and os.path.exists(os.environ["MARKS"] + "/" + os.environ["NODE"]):
    os.kill(os.getpid(), 9)
"""
    (code := tmp_path / "code").mkdir()
    (code / "train.py").write_text(mlp.script(in_loss=crash))
    (code / "faults.py").write_text(FAULTS)
    spec = {"entrypoint": "train.py", "exact": True, "resources": ONE_PER_NODE}
    job = server.client.submit(spec | {"env": {"MARKS": str(tmp_path)}}, code)
    assert server.until(job, lambda now: now["state"] == "succeeded")["digest"] == digest
    events = server.client.events(job)
    *cursed, last = (e["data"]["node"] for e in events if e["kind"] == "worker_joined")
    assert len(set(cursed)) == 1 and last not in cursed


@pytest.mark.slow
def test_a_killed_node_and_notice_to_one_and_to_all_cost_no_step(site, server, tmp_path):
    def listed(node):
        return node in [found["id"] for found in server.client.cluster()["nodes"]]

    def causes(kind):
        return [(event["worker"], event["data"]["cause"]) for event in job.events(kind)]

    site.nodes()
    job = PacedJob(server, tmp_path, workers=2, resources=ONE_PER_NODE)
    leader, killed = sorted(job.trains(2)["workers"], key=lambda worker: not worker["leader"])
    site.cluster.node(killed["node"]).kill()
    (recovery,) = until(lambda: job.events("recovered"), describe=job.events)
    assert listed(killed["node"])  # Ray has not given its verdict
    assert recovery["data"]["steps_redone"] == 0 and killed["id"] in recovery["message"]
    assert causes("worker_lost") == [(killed["id"], "node")]
    job.until(lambda now: killed["id"] not in [worker["id"] for worker in now["workers"]])
    survivor, replacement = job.trains(2)["workers"]
    assert survivor["pid"] == leader["pid"]
    assert replacement["node"] not in (killed["node"], leader["node"])

    site.cluster.node(leader["node"]).drain()
    until(lambda: (leader["id"], "drain") in causes("worker_left"), describe=job.events)
    assert job.trains(1)["workers"][0]["pid"] == replacement["pid"]

    site.cluster.node(replacement["node"]).drain()
    until(lambda: (replacement["id"], "drain") in causes("worker_left"), describe=job.events)
    until(lambda: not listed(killed["node"]))
    server.client.scale(job.id, 1)
    site.add_node()
    job.finish()
    (resumed,) = job.events("resumed")
    planned = [event for event in job.events("checkpoint") if "periodic" not in event["message"]]
    assert resumed["step"] == planned[0]["step"]
    assert job.printed_each_step_once()
    assert [event["worker"] for event in job.events("drain")] == [leader["id"], replacement["id"]]
    for node in (leader["node"], replacement["node"]):
        site.cluster.node(node).kill()
