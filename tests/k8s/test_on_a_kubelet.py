"""The image, under the chart's pod specs, probes and security contexts. See on_a_kubelet.sh."""

import base64
import os
import re
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from surefoot import Client
from surefoot_harness.waiting import until
from tests.support import kubelet
from tests.support.kubernetes import Namespace
from tests.support.paced import SCRIPT, SPEC, STEPS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.long,
    pytest.mark.timeout(900),
    pytest.mark.skipif("SUREFOOT_TEST_KUBELET" not in os.environ, reason="needs on_a_kubelet.sh"),
]

VALUES = {
    "workerGroups": {"gpu": {"enabled": False}, "cpu": {"cpus": 1, "memory": "3Gi"}},
    "ray": {"idleTimeoutSeconds": 5},
}
BRAKE = "/var/lib/surefoot/storage/brake"


def processes(text):
    found = psutil.process_iter(["cmdline"])
    return [it for it in found if text in " ".join(it.info["cmdline"] or ())]


def test_a_job_scales_from_zero_and_trains_through_an_eviction(tmp_path):
    with ExitStack() as stack:
        kubernetes = kubelet.start_cluster(tmp_path, stack)
        kubelet.add_volume(kubernetes, tmp_path / "home", "ReadWriteOnce")
        kubelet.add_volume(kubernetes, tmp_path / "storage", "ReadWriteMany")
        namespace = Namespace(kubernetes, tmp_path)
        namespace.install("surefoot", VALUES)
        operator = stack.enter_context(kubelet.Operator(namespace, "surefoot-ray"))

        def logs():
            files = Path("/var/log/pods").rglob("*.log")
            events = [it["message"] for it in namespace.get("events")["items"]]
            return "\n".join([*events[-20:], *(f"{it}\n{it.read_text()[-2500:]}" for it in files)])

        def wait(condition):
            return until(condition, 180, describe=logs)

        aliases = operator.start_head()
        patch = [{"op": "add", "path": "/spec/template/spec/hostAliases", "value": aliases}]
        namespace.call("PATCH", "deployments/surefoot", patch)
        wait(lambda: kubelet.is_ready(namespace.get(f"pods/{operator.head}")))
        servers = "app.kubernetes.io/component=server"
        (server,) = wait(lambda: list(filter(kubelet.is_ready, operator.pods(servers))))
        token = base64.b64decode(namespace.get("secrets/surefoot")["data"]["token"]).decode()
        client = stack.enter_context(Client(f"http://{server['status']['podIP']}:8470", token))

        # The autoscaler must come back by itself for any pod to appear.
        (first,) = wait(lambda: processes("bin/ray kuberay-autoscaler"))
        first.kill()
        (tmp_path / "storage/brake").touch()
        (tmp_path / "train.py").write_text(SCRIPT)
        spec = {**SPEC, "workers": "1..2", "env": {"BRAKE": BRAKE}, "heartbeat_timeout": 60}
        job = client.submit(spec, tmp_path / "train.py")["id"]

        def training():
            workers = [it for it in client.job(job)["workers"] if it["state"] == "training"]
            return workers if len(workers) == 2 else None

        leader = next(it for it in wait(training) if it["leader"])
        wait(lambda: all(map(kubelet.is_ready, operator.pods())))
        status = Path(f"/proc/{processes('ray::WorkerActor')[0].pid}/status").read_text()
        confined = {"Uid": "1000", "CapEff": "0" * 16, "NoNewPrivs": "1", "Seccomp": "2"}
        assert confined.items() <= dict(re.findall(r"(\w+):\s+(\w+)", status)).items()
        (pod,) = (it["hostname"] for it in client.cluster()["nodes"] if it["id"] == leader["node"])
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        namespace.call("POST", f"pods/{pod}/eviction", eviction)
        wait(lambda: pod not in [it["metadata"]["name"] for it in operator.pods()])
        wait(training)

        (tmp_path / "storage/brake").unlink()
        wait(lambda: client.job(job)["finished_at"])
        assert (client.job(job)["state"], client.job(job)["attempt"]) == ("succeeded", 1)
        printed = [it["text"] for it in client.logs(job) if it["text"].startswith("step ")]
        assert printed == [f"step {step}" for step in range(STEPS)]
        left = [it for it in client.events(job) if it["kind"] in ("worker_left", "worker_lost")]
        assert (left[0]["worker"], left[0]["data"]["cause"]) == (leader["id"], "drain")
        assert [it["path"] for it in client.artifacts(job)] == ["done.txt"]
        wait(lambda: not operator.pods())

        # Neither of the head's containers may sit out its grace, which is longer than this wait.
        namespace.call("DELETE", f"pods/{operator.head}", gracePeriodSeconds=600)
        wait(lambda: not operator.pods("ray.io/node-type=head"))
        (status,) = operator.pods(servers)[0]["status"]["containerStatuses"]
        assert status["restartCount"] == 0
