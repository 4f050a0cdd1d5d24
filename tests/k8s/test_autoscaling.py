"""The whole loop: the chart's RayCluster and server, with Ray's own KubeRay autoscaler."""

import base64
import signal

import psutil
import pytest

from surefoot import Client
from surefoot_harness.waiting import until
from tests.support.kuberay import Operator
from tests.support.kubernetes import Namespace
from tests.support.paced import PacedJob

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(600)]
pytest_plugins = ["tests.support.kubernetes"]

VALUES = {
    "workerDefaults": {"cpus": 1, "gpus": 1, "maxReplicas": 2, "accelerator": "L4"},
    "workerGroups": {"gpu": {}, "spot": {"labels": {"market": "spot"}}},
    "ray": {"idleTimeoutSeconds": 5},
}
ON_SPOT = {"cpu": 1, "accelerator": "L4", "labels": {"market": "spot"}}


@pytest.fixture(scope="module")
def namespace(kubernetes, tmp_path_factory):
    namespace = Namespace(kubernetes, tmp_path_factory.mktemp("helm"))
    namespace.install("surefoot", VALUES)
    return namespace


@pytest.fixture(scope="module")
def operator(namespace, tmp_path_factory):
    with Operator(namespace, "surefoot", tmp_path_factory.mktemp("pods")) as operator:
        operator.start()
        yield operator


@pytest.fixture
def start_server(namespace, operator):
    token = base64.b64decode(namespace.get("secrets/surefoot")["data"]["token"]).decode()
    started = []

    def start():
        started.append(server := operator.server())
        server.client = Client(server.url, token)
        return server.start()

    yield start
    for server in started:
        server.close()


def supervisors(node):
    return [p for p in node.processes() if p.name().startswith("ray::Supervisor")]


@pytest.mark.long
def test_pods_scale_from_zero_with_a_job_and_back(namespace, operator, start_server, tmp_path):
    server = start_server()
    assert "#token=" not in server.log()
    never = PacedJob(server, tmp_path, "never", workers=3, resources=ON_SPOT)
    never.until(lambda job: "Can never start" in job["reason"])
    view = server.client.cluster()
    assert view["autoscaling"] and not view["demand"] and not operator.pods()

    job = PacedJob(server, tmp_path, workers="1..2", resources=ON_SPOT)
    job.until(lambda now: now["reason"].startswith("Waiting for nodes"))
    until(operator.pods, describe=operator.log)
    before = job.trains(workers=2)
    assert operator.replicas == {"gpu": [0], "spot": [0, 1, 2]}
    assert len(supervisors(operator.ray.head)) == 1

    namespace.upgrade("surefoot", {**VALUES, "env": {"CHANGED": "yes"}})
    assert server.stop() == 0
    never.server = job.server = server = start_server()
    after = job.trains(workers=2)
    assert [w["pid"] for w in after["workers"]] == [w["pid"] for w in before["workers"]]
    assert operator.replicas["spot"] == [0, 1, 2]

    leader = next(worker for worker in after["workers"] if worker["leader"])
    (pod,) = (name for name, node in operator.nodes.items() if node.id == leader["node"])
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    namespace.call("POST", f"pods/{pod}/eviction", eviction)
    until(lambda: pod not in operator.pods(), describe=operator.log)
    (left,) = job.events("worker_left")
    assert (left["worker"], left["data"]["cause"]) == (leader["id"], "drain")
    job.trains(workers=2)

    server.client.scale(job.id, 1)
    (kept,) = job.trains(workers=1)["workers"]
    until(lambda: len(operator.pods()) == 1, describe=operator.log)
    assert operator.nodes[operator.pods()[0]].id == kept["node"]

    assert job.finish()["attempt"] == 1 and job.printed_each_step_once()
    assert not job.events("worker_lost") and not job.events("resumed")
    until(lambda: not operator.pods(), describe=operator.log)
    assert (operator.replicas["gpu"], operator.replicas["spot"][-1]) == ([0], 0)
    assert max(operator.replicas["spot"]) == 2
    assert not server.client.cluster()["demand"]
    assert never.now()["state"] == "queued"


@pytest.mark.long
def test_two_jobs_that_each_need_every_pod_take_turns(operator, start_server, tmp_path):
    server = start_server()
    first, second = (PacedJob(server, tmp_path, n, workers=2, resources=ON_SPOT) for n in "ab")
    nodes = {worker["node"] for worker in first.trains(workers=2)["workers"]}
    assert second.now()["attempt"] == 0

    server.client.pause(first.id)
    assert {worker["node"] for worker in second.trains(workers=2)["workers"]} == nodes
    server.client.cancel(second.id)
    until(lambda: not operator.pods(), describe=operator.log)
    assert (first.now()["state"], second.now()["state"]) == ("paused", "cancelled")
    assert operator.replicas["spot"][-1] == 0 and not server.client.cluster()["demand"]


@pytest.mark.long
def test_an_autoscaler_that_dies_is_started_again_and_ends_on_sigterm(
    operator, start_server, tmp_path
):
    def autoscalers():
        found = psutil.Process(operator.sidecar.pid).children(recursive=True)
        return [it for it in found if it.name() == "ray"]

    (first,) = until(autoscalers)
    first.kill()
    server = start_server()
    job = PacedJob(server, tmp_path, resources=ON_SPOT)
    job.trains()
    server.client.cancel(job.id)
    (second,) = autoscalers()
    operator.sidecar.terminate()
    assert operator.sidecar.wait(60) == 128 + signal.SIGTERM
    second.wait(60)
