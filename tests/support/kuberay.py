"""Stands in for the KubeRay operator and the kubelet, and for nothing else.

Pods are real objects in the API server, made from the chart's own templates. Each container runs
as a local process, with its volumes as folders and its addresses on loopback.
"""

import base64
import os
import subprocess
import sys
import threading
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

from surefoot.linux import end_session
from surefoot_harness.ray_cluster import RayCluster, free_port
from surefoot_harness.server import Server
from tests.support.needs import program


def bind_role(namespace, cluster, account):
    """What the operator lets the head's account do, for the autoscaler."""
    rules = [
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list", "watch", "patch"]},
        {"apiGroups": [""], "resources": ["pods/resize"], "verbs": ["patch"]},
        {"apiGroups": ["ray.io"], "resources": ["rayclusters"], "verbs": ["get", "patch"]},
    ]
    namespace.call("POST", "roles", {"metadata": {"name": cluster}, "rules": rules})
    binding = {
        "metadata": {"name": cluster},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": cluster},
        "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": namespace.name}],
    }
    namespace.call("POST", "rolebindings", binding)


class Operator(ExitStack):
    def __init__(self, namespace, release, folder):
        super().__init__()
        self._namespace, self._release, self._folder = namespace, release, folder
        self._name = f"{release}-ray"
        self.nodes = {}  # by pod
        self.replicas = {}  # by group: each value that it has had
        self._deadlines, self._failure, self._done = {}, None, threading.Event()

    def start(self):
        spec = self._namespace.get(f"rayclusters/{self._name}")["spec"]
        assert spec["enableInTreeAutoscaling"] and spec["authOptions"]["mode"] == "token"
        self._token = self._secret(spec["authOptions"]["secretName"], "auth_token")
        pod, options = self._make_pod("head", "headgroup", spec["headGroupSpec"])
        version_2 = {
            "RAY_enable_autoscaler_v2": str(int(spec["autoscalerOptions"]["version"] == "v2"))
        }
        env = {**options.pop("env"), **version_2}
        self.ray = RayCluster({"RAY_AUTH_TOKEN": self._token}, node_env=env, **options)
        self.enter_context(self.ray)
        bind_role(self._namespace, self._name, pod["spec"]["serviceAccountName"])
        self._start_autoscaler(pod, spec["autoscalerOptions"])
        thread = threading.Thread(target=self._keep_reconciling)
        thread.start()
        self.callback(thread.join)
        self.callback(self._done.set)

    def server(self):
        """A server with the Deployment's present command and environment, not yet started."""
        pod = self._namespace.get(f"deployments/{self._release}")["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        server = Server(self._volume(pod, "home"))
        local = {
            f"{self._name}-head-svc:6379": self.ray.address,
            "0.0.0.0": "127.0.0.1",
            str(container["ports"][0]["containerPort"]): str(server.port),
        }
        name, *arguments = container["args"]
        server.command = [Path(sys.executable).with_name(name)]
        for argument in arguments:
            flag, equals, value = argument.partition("=")
            server.command.append(flag + equals + self._mounted(pod, local.get(value, value)))
        # The chart must bring Ray's token by itself.
        loopback = {k: v for k, v in self.ray.env.items() if not k.startswith("RAY_AUTH")}
        server.env = {**loopback, **self._env(pod)}
        self.callback(server.close)
        return server

    def pods(self):
        """The names of the worker pods."""
        assert self._failure is None, self._failure
        pods = self._namespace.call("GET", "pods", labelSelector="ray.io/node-type=worker")
        return [pod["metadata"]["name"] for pod in pods["items"]]

    def log(self):
        return f"{self._failure}\n{(self._folder / 'autoscaler.log').read_text()[-6000:]}"

    def _start_autoscaler(self, pod, options):
        kubernetes, namespace = self._namespace.kubernetes, self._namespace.name
        account = f"system:serviceaccount:{namespace}:{pod['spec']['serviceAccountName']}"
        certificate, key = kubernetes.authority.issue(account)
        program("tini", "kubernetes")
        # In a pod, the autoscaler finds the head at its own address and the usual port.
        ray, real = self._folder / "ray", Path(sys.executable).with_name("ray")
        told = f'[ "$1" = kuberay-autoscaler ] && set -- "$@" --gcs-address {self.ray.address}'
        ray.write_text(f'#!/bin/sh\n{told}\nexec {real} "$@"\n')
        ray.chmod(0o755)
        env = {
            **self.ray.node_env,
            "PATH": os.pathsep.join([str(self._folder), os.environ["PATH"]]),
            "RAY_CLUSTER_NAME": self._name,
            "RAY_CLUSTER_NAMESPACE": namespace,
            "NO_PROXY": "127.0.0.1",
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT_HTTPS": str(kubernetes.port),
            "RAY_KUBERAY_CA_CERT_PATH": kubernetes.authority.certificate,
            "RAY_KUBERAY_CLIENT_CERT_PATH": certificate,
            "RAY_KUBERAY_CLIENT_KEY_PATH": key,
            "RAY_HEAD_POD_NAME": pod["metadata"]["name"],
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "AUTOSCALER_METRIC_PORT": str(free_port()),
        }
        command = [*options["command"], *options["args"]]
        with (self._folder / "autoscaler.log").open("w") as log:
            self.sidecar = process = subprocess.Popen(
                command, env=env, stdout=log, stderr=log, start_new_session=True
            )
        self.callback(process.wait)
        self.callback(end_session, process.pid)

    def _keep_reconciling(self):
        try:
            while not self._done.wait(0.3):
                spec = self._namespace.get(f"rayclusters/{self._name}")["spec"]
                for group in spec["workerGroupSpecs"]:
                    self._reconcile(group)
        except Exception as error:
            self._failure = error

    def _reconcile(self, group):
        name, call = group["groupName"], self._namespace.call
        seen = self.replicas.setdefault(name, [])
        if seen[-1:] != [group["replicas"]]:
            seen.append(group["replicas"])
        staying = 0
        for pod in call("GET", "pods", labelSelector=f"ray.io/group={name}")["items"]:
            meta = pod["metadata"]
            if "deletionTimestamp" in meta:
                self._terminate(meta["name"], meta["deletionGracePeriodSeconds"])
            elif meta["name"] in group["scaleStrategy"]["workersToDelete"]:
                call("DELETE", f"pods/{meta['name']}")
            else:
                staying += 1  # even if its raylet has ended, as `ray start --block` stays up
        for _ in range(group["replicas"] - staying):
            pod, options = self._make_pod("worker", name, group)
            self.nodes[pod["metadata"]["name"]] = self.ray.add_node(**options)

    def _terminate(self, pod, grace):
        node = self.nodes[pod]
        if pod not in self._deadlines:
            self._deadlines[pod] = time.monotonic() + grace
            node.drain()
        if node.ended or time.monotonic() > self._deadlines[pod]:
            node.kill()
            self._namespace.call("DELETE", f"pods/{pod}", gracePeriodSeconds=0)

    def _make_pod(self, kind, group_name, group):
        name, template = f"{self._name}-{group_name}-{uuid.uuid4().hex[:5]}", group["template"]
        ours = {"ray.io/cluster": self._name, "ray.io/node-type": kind, "ray.io/group": group_name}
        labels = {**template["metadata"]["labels"], **group.get("labels", {}), **ours}
        spec = {**template["spec"], "nodeName": "stand-in"}
        pod = {"metadata": {**template["metadata"], "name": name, "labels": labels}, "spec": spec}
        self._namespace.call("POST", "pods", pod)
        running = {"name": "ray", "state": {"running": {}}, "image": "-", "imageID": "-"}
        status = {"phase": "Running", "podIP": "127.0.0.1", "containerStatuses": [running]}
        patch = [{"op": "add", "path": f"/status/{key}", "value": v} for key, v in status.items()]
        self._namespace.call("PATCH", f"pods/{name}/status", patch)
        identity = {"RAY_CLOUD_INSTANCE_ID": name, "RAY_NODE_TYPE_NAME": group_name}
        return pod, {
            "cpus": int(group["rayStartParams"]["num-cpus"]),
            "gpus": int(group["rayStartParams"]["num-gpus"]),
            "labels": group.get("labels"),
            "env": {**self._env(spec), **identity},
        }

    def _secret(self, name, key):
        return base64.b64decode(self._namespace.get(f"secrets/{name}")["data"][key]).decode()

    def _env(self, pod):
        return {
            variable["name"]: self._mounted(pod, variable["value"])
            if "value" in variable
            else self._secret(**variable["valueFrom"]["secretKeyRef"])
            for variable in pod["containers"][0]["env"]
            if "fieldRef" not in variable.get("valueFrom", ())
        }

    def _volume(self, pod, name):
        (volume,) = (volume for volume in pod["volumes"] if volume["name"] == name)
        claim = volume["persistentVolumeClaim"]["claimName"]
        assert self._namespace.get(f"persistentvolumeclaims/{claim}")
        return self._folder / claim

    def _mounted(self, pod, value):
        """The folder that stands for a path, if a volume is mounted there."""
        for mount in pod["containers"][0].get("volumeMounts", ()):
            if value == mount["mountPath"]:
                return str(self._volume(pod, mount["name"]))
        return value
