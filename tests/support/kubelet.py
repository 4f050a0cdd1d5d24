"""A Kubernetes of one node that runs containers, and a stand-in for the KubeRay operator on it.

It has no kube-proxy and no DNS. So the API server listens at its Service's own address, and pods
find the head through `hostAliases`.
"""

import json
import subprocess
import threading
from contextlib import ExitStack

from surefoot_harness.waiting import until
from tests.support.kuberay import bind_role
from tests.support.kubernetes import Kubernetes
from tests.support.needs import TOOLS, program

GATEWAY, NODE = "10.0.0.1", "node"
_SOCKET = "/run/containerd/containerd.sock"


def start_cluster(folder, stack):
    kubernetes = Kubernetes(folder, stack, GATEWAY, 443)
    addresses = {"subnet": "10.0.0.0/16", "rangeStart": "10.0.1.1", "gateway": GATEWAY}
    network = {"type": "bridge", "bridge": "pods", "ipam": {"type": "host-local", **addresses}}
    (folder / "cni").mkdir()
    (folder / "cni/pods.conf").write_text(
        json.dumps({"cniVersion": "0.4.0", "name": "pods", **network})
    )
    (folder / "containerd.toml").write_text(f"""
version = 2
root = "{folder}/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "pause:1"
restrict_oom_score_adj = true
cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni"}}
""")
    kubernetes.run("containerd", "--config", folder / "containerd.toml")
    ctr = ["ctr", "--namespace", "k8s.io"]
    until(lambda: subprocess.run([*ctr, "version"], capture_output=True).returncode == 0)
    for image in ("pause", "image"):
        subprocess.run([*ctr, "images", "import", TOOLS / f"kubelet/{image}.tar"], check=True)
    stack.callback(subprocess.run, ["umount", "--all", "--lazy", "--types", "overlay"])

    certificate, key = kubernetes.authority.issue(NODE, address=GATEWAY)
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{_SOCKET}",
        "address": GATEWAY,
        "tlsCertFile": certificate,
        "tlsPrivateKeyFile": key,
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "makeIPTablesUtilChains": False,
        "resolvConf": "",
        "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
        "imageGCHighThresholdPercent": 100,
    }
    (folder / "kubelet.json").write_text(json.dumps(settings))
    config = f"--kubeconfig={kubernetes.kubeconfig}"
    kubernetes.run(
        program("kubelet", "kubelet"),
        config,
        f"--config={folder}/kubelet.json",
        f"--root-dir={folder}/kubelet",
        f"--hostname-override={NODE}",
        f"--node-ip={GATEWAY}",
    )
    alone = [config, "--leader-elect=false", "--secure-port=0"]
    kubernetes.run(program("kube-scheduler", "kubernetes"), *alone)
    authority = f"--root-ca-file={kubernetes.authority.certificate}"
    kubernetes.run(program("kube-controller-manager", "kubernetes"), *alone, authority)
    return kubernetes


def add_volume(kubernetes, folder, mode):
    folder.mkdir()
    here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [NODE]}
    spec = {
        "capacity": {"storage": "1Ti"},
        "accessModes": [mode],
        "local": {"path": str(folder)},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
    }
    volume = {"metadata": {"name": folder.name}, "spec": spec}
    kubernetes.http.post("/api/v1/persistentvolumes", json=volume).raise_for_status()


def is_ready(pod):
    conditions = pod["status"].get("conditions", ())
    return any(it["type"] == "Ready" and it["status"] == "True" for it in conditions)


class Operator(ExitStack):
    """Makes pods of the chart's templates, and adds to them what KubeRay 1.7 does."""

    def __init__(self, namespace, name):
        super().__init__()
        self._namespace, self._name = namespace, name
        self._done = threading.Event()

    def start_head(self):
        """Returns its `hostAliases`."""
        spec = self._spec()
        pod, options = (
            self._pod("head", "headgroup", spec["headGroupSpec"]),
            spec["autoscalerOptions"],
        )
        ray, logs = pod["spec"]["containers"][0], {"name": "logs", "mountPath": "/tmp/ray"}
        ray["args"][0] += " --head --no-monitor --dashboard-host=0.0.0.0"
        ray["env"].append({"name": "RAY_enable_autoscaler_v2", "value": "true"})
        ray["volumeMounts"].append(logs)
        pod["spec"]["volumes"].append({"name": "logs", "emptyDir": {}})
        sidecar = {key: options[key] for key in ("command", "args", "securityContext")}
        sidecar |= {"name": "autoscaler", "image": ray["image"], "volumeMounts": [logs]}
        sidecar["resources"] = {"requests": {"cpu": "10m"}, "limits": {"memory": "512Mi"}}
        sidecar["env"] = [
            *self._token(),
            _field("RAY_HEAD_POD_NAME", "metadata.name"),
            _field("RAY_CLUSTER_NAMESPACE", "metadata.namespace"),
            {"name": "RAY_CLUSTER_NAME", "value": self._name},
            {"name": "KUBERAY_CRD_VER", "value": "v1"},
            {"name": "RAY_USAGE_STATS_ENABLED", "value": "0"},
        ]
        pod["spec"]["containers"].append(sidecar)
        bind_role(self._namespace, self._name, pod["spec"]["serviceAccountName"])
        self.head = self._namespace.call("POST", "pods", pod)["metadata"]["name"]
        ip = until(lambda: self._namespace.get(f"pods/{self.head}")["status"].get("podIP"))
        self._aliases = [{"ip": ip, "hostnames": [f"{self._name}-head-svc"]}]
        thread = threading.Thread(target=self._keep_reconciling)
        thread.start()
        self.callback(thread.join)
        self.callback(self._done.set)
        return self._aliases

    def pods(self, selector="ray.io/node-type=worker"):
        return self._namespace.call("GET", "pods", labelSelector=selector)["items"]

    def _spec(self):
        return self._namespace.get(f"rayclusters/{self._name}")["spec"]

    def _keep_reconciling(self):
        while not self._done.wait(0.5):
            for group in self._spec()["workerGroupSpecs"]:
                name, staying = group["groupName"], 0
                for pod in (it["metadata"] for it in self.pods(f"ray.io/group={name}")):
                    if "deletionTimestamp" in pod:
                        continue
                    if pod["name"] in group["scaleStrategy"]["workersToDelete"]:
                        self._namespace.call("DELETE", f"pods/{pod['name']}")
                    else:
                        staying += 1
                for _ in range(group["replicas"] - staying):
                    pod = self._pod("worker", name, group)
                    pod["spec"]["hostAliases"] = self._aliases
                    ray = pod["spec"]["containers"][0]
                    ray["args"][0] += f" --address={self._name}-head-svc:6379"
                    ray["resources"]["requests"]["cpu"] = "10m"  # or a small machine fits few
                    self._namespace.call("POST", "pods", pod)

    def _pod(self, kind, name, group):
        pod = json.loads(json.dumps(group["template"]))
        ours = {"ray.io/cluster": self._name, "ray.io/node-type": kind, "ray.io/group": name}
        pod["metadata"]["labels"] |= ours
        pod["metadata"]["generateName"] = f"{self._name}-{name}-"
        (ray,) = pod["spec"]["containers"]
        given = group["rayStartParams"] | {"dashboard-agent-listen-port": 52365}
        if labels := group.get("labels"):
            given["labels"] = ",".join(map("=".join, labels.items()))
        flags = " ".join(f"--{key}={value}" for key, value in given.items())
        ray["command"] = ["/bin/bash", "-c", "--"]
        ray["args"] = [f"ulimit -n 65536; ray start --block {flags}"]
        ray["env"] += [
            *self._token(),
            _field("RAY_CLOUD_INSTANCE_ID", "metadata.name"),
            {"name": "RAY_NODE_TYPE_NAME", "value": name},
        ]
        probe = {"httpGet": {"path": "/api/healthz", "port": 52365}, "periodSeconds": 5}
        ray["readinessProbe"] = probe | {"timeoutSeconds": 5, "failureThreshold": 10}
        ray["livenessProbe"] = probe | {"timeoutSeconds": 5, "failureThreshold": 120}
        ray.setdefault("volumeMounts", []).append({"name": "shm", "mountPath": "/dev/shm"})
        memory = {"medium": "Memory", "sizeLimit": ray["resources"]["limits"]["memory"]}
        pod["spec"].setdefault("volumes", []).append({"name": "shm", "emptyDir": memory})
        return pod

    def _token(self):
        secret = {"name": self._spec()["authOptions"]["secretName"], "key": "auth_token"}
        return [
            {"name": "RAY_AUTH_MODE", "value": "token"},
            {"name": "RAY_AUTH_TOKEN", "valueFrom": {"secretKeyRef": secret}},
        ]


def _field(name, path):
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}
