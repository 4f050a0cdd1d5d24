"""The whole loop: the chart's RayCluster and server, with Ray's own KubeRay autoscaler."""

import base64

import pytest

from surefoot import Client
from tests.support.clusters import until
from tests.support.kuberay import Operator
from tests.support.paced import STEPS, PacedJob

pytestmark = pytest.mark.ray
pytest_plugins = ["tests.support.kubernetes"]

VALUES = {
    "workerDefaults": {"cpus": 1, "gpus": 1, "maxReplicas": 2, "accelerator": "L4"},
    "workerGroups": {"gpu": {}, "spot": {"labels": {"market": "spot"}}},
    "ray": {"idleTimeoutSeconds": 5},
}
ON_SPOT = {"cpu": 1, "accelerator": "L4", "labels": {"market": "spot"}}


def test_pods_scale_from_zero_with_the_queue_and_back(namespace, tmp_path):
    namespace.install("surefoot", VALUES)
    token = base64.b64decode(namespace.get("secrets/surefoot")["data"]["token"]).decode()

    def start_server():
        server = operator.server()
        server.client = Client(server.url, token)
        return server.start()

    with Operator(namespace, "surefoot", tmp_path) as operator:
        operator.start()
        server = start_server()
        never = PacedJob(server, tmp_path, "never", workers=3, resources=ON_SPOT)
        never.until(lambda job: "Can never start" in job["reason"])
        view = server.client.cluster()
        assert view["autoscaling"] and not view["demand"] and not operator.pods()

        job = PacedJob(server, tmp_path, workers="1..2", resources=ON_SPOT)
        job.until(lambda now: now["reason"].startswith("Waiting for nodes"))
        until(operator.pods, describe=operator.log)
        before = job.trains(workers=2)
        assert operator.replicas == {"gpu": [0], "spot": [0, 1, 2]}

        namespace.upgrade("surefoot", {**VALUES, "env": {"CHANGED": "yes"}})
        assert server.stop() == 0
        job.server = server = start_server()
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

        assert job.finish()["attempt"] == 1
        assert job.steps_printed() == list(range(STEPS))
        assert not job.events("worker_lost") and not job.events("resumed")
        until(lambda: not operator.pods(), describe=operator.log)
        assert (operator.replicas["gpu"], operator.replicas["spot"][-1]) == ([0], 0)
        assert max(operator.replicas["spot"]) == 2
        assert not server.client.cluster()["demand"]
