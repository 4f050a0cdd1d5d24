import functools
import json
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

from surefoot.scheduling.settings import ControllerSettings
from surefoot.settings import ServerSettings
from tests.support.kubernetes import CHART

pytest_plugins = ["tests.support.kubernetes"]

PRODUCTION = {
    "image": {"repository": "example.com/surefoot", "tag": "1", "pullSecrets": ["pull"]},
    "workerGroups": {
        "gpu": {"enabled": False},
        "a100": {
            "gpus": 8,
            "cpus": 96,
            "memory": "1000Gi",
            "minReplicas": 1,
            "accelerator": "A100",
            "labels": {"market": "spot"},
            "nodeSelector": {"pool": "a100"},
            "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
            "annotations": {"team": "vision"},
        },
        "cpu": {"maxReplicas": 1_000_000, "image": "example.com/surefoot:1-cpu"},
    },
    "server": {"replicas": 2, "env": {"SUREFOOT_MAX_LOG_BYTES": 100_000_000}},
    "database": {"url": "postgresql://surefoot:hunter2@db/surefoot"},
    "storage": {"url": "s3://bucket/surefoot", "existingSecret": "s3"},
    "env": {"AWS_ENDPOINT_URL": "http://s3:9000"},
    "extraVolumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "datasets"}}],
    "extraVolumeMounts": [{"name": "data", "mountPath": "/data", "readOnly": True}],
    "ingress": {"enabled": True, "host": "surefoot.example.com", "tlsSecret": "tls"},
    "networkPolicy": {"apiFrom": [{"namespaceSelector": {"matchLabels": {"role": "ingress"}}}]},
    "serviceMonitor": {"enabled": True, "tokenSecret": "viewer"},
}
BRING_YOUR_OWN = {
    "workerGroups": {"gpu": {"gpus": 0}},
    "ray": {"existingSecret": "ray", "head": {"nodeSelector": {"pool": "steady"}}},
    "server": {"existingSecret": "server"},
    "database": {"volume": {"existingClaim": "home"}},
    "storage": {"volume": {"existingClaim": "shared"}},
    "networkPolicy": {"enabled": False},
}


@functools.cache
def ray_start_flags():
    command = [Path(sys.executable).with_name("ray"), "start", "--help"]
    return set(re.findall(r"^  --([a-z-]+)", subprocess.check_output(command, text=True), re.M))


def installed(namespace):
    (deployment,) = namespace.get("deployments")["items"]
    (cluster,) = namespace.get("rayclusters")["items"]
    return deployment, cluster


def secrets(namespace):
    found = namespace.get("secrets")["items"]
    return {s["metadata"]["name"]: s["data"] for s in found if s["type"] == "Opaque"}


def check(namespace):
    """What the API server takes on trust in a RayCluster, and Surefoot in its environment."""
    deployment, cluster = installed(namespace)
    groups = [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]
    templates = [deployment["spec"]["template"], *(group["template"] for group in groups)]
    for template in templates:
        pod = {**template, "metadata": {**template["metadata"], "name": "trial"}}
        namespace.call("POST", "pods", pod, dryRun="All")
    with_credentials = [t["spec"].get("automountServiceAccountToken", True) for t in templates]
    assert with_credentials == [False, True] + [False] * (len(groups) - 1)
    assert {name for group in groups for name in group["rayStartParams"]} <= ray_start_flags()
    assert len(cluster["metadata"]["name"]) <= 53

    containers = [template["spec"]["containers"][0] for template in templates]
    env = {variable["name"]: variable.get("value") for variable in containers[0]["env"]}
    known = [*ServerSettings.model_fields, *ControllerSettings.model_fields]
    assert {n for n in env if n.startswith("SUREFOOT_")} <= {f"SUREFOOT_{n.upper()}" for n in known}
    told = ControllerSettings(node_groups=json.loads(env["SUREFOOT_NODE_GROUPS"])).node_groups
    for ours, rays in zip(told, groups[1:], strict=True):
        sizes = [int(rays["rayStartParams"][name]) for name in ("num-cpus", "num-gpus")]
        assert [ours.cpus, ours.gpus] == sizes
        assert (ours.max_nodes, ours.labels) == (rays["maxReplicas"], rays["labels"])
    assert env["SUREFOOT_DEFAULT_GPU"] == str(int(any(group.gpus for group in told)))

    def storage(template):
        mounts = template["spec"]["containers"][0].get("volumeMounts", [])
        names = [m["name"] for m in mounts if m["mountPath"] == env["SUREFOOT_STORAGE"]]
        return [volume for volume in template["spec"].get("volumes", []) if volume["name"] in names]

    shared = storage(templates[0])
    assert bool(shared) != env["SUREFOOT_STORAGE"].startswith("s3://")
    assert all(storage(template) == shared for template in templates)

    for policy in namespace.get("networkpolicies")["items"]:
        selector = policy["spec"]["podSelector"]["matchLabels"].items()
        chosen = [selector <= template["metadata"]["labels"].items() for template in templates]
        public = "ports" in policy["spec"]["ingress"][0]
        assert chosen == [True] + [not public] * len(groups)
    assert "hunter2" not in json.dumps([deployment, cluster])
    return env


@pytest.mark.parametrize(
    ("release", "values"),
    [("surefoot", {}), ("prod", PRODUCTION), ("a-very-long-name-" * 3 + "x", BRING_YOUR_OWN)],
    ids=["defaults", "production", "own"],
)
def test_it_installs_and_an_upgrade_keeps_secrets_and_autoscaled_replicas(
    namespace, release, values
):
    namespace.install(release, values)
    check(namespace)
    before, (_, cluster) = secrets(namespace), installed(namespace)
    assert bool(before) == (values is not BRING_YOUR_OWN)
    scaled = {"replicas": 3, "scaleStrategy": {"workersToDelete": ["idle-pod"]}}
    patch = [
        {"op": "replace", "path": f"/spec/workerGroupSpecs/0/{k}", "value": v}
        for k, v in scaled.items()
    ]
    namespace.call("PATCH", f"rayclusters/{cluster['metadata']['name']}", patch)
    name = cluster["spec"]["workerGroupSpecs"][0]["groupName"]

    # The new group sorts first, so the old ones change places.
    groups = {**values.get("workerGroups", {}), "a": {"cpus": 2}}
    namespace.upgrade(release, {**values, "workerGroups": groups})
    check(namespace)
    new, old, *_ = installed(namespace)[1]["spec"]["workerGroupSpecs"]
    assert (new["groupName"], new["replicas"], old["groupName"]) == ("a", 0, name)
    assert scaled.items() <= old.items()
    assert secrets(namespace) == before


def test_a_plain_upgrade_keeps_replicas_or_refuses_to_touch_them(namespace):
    namespace.install("surefoot", {})
    patch = [{"op": "replace", "path": "/spec/workerGroupSpecs/0/replicas", "value": 5}]
    namespace.call("PATCH", "rayclusters/surefoot-ray", patch)
    assert namespace.helm("upgrade", "surefoot", {"server": {"env": {"A": "b"}}}).returncode == 0
    refused = namespace.helm("upgrade", "surefoot", {"workerDefaults": {"cpus": 2}})
    assert refused.returncode == 1 and "conflict" in refused.stderr
    assert installed(namespace)[1]["spec"]["workerGroupSpecs"][0]["replicas"] == 5


def test_installing_again_finds_the_volumes_and_the_key(namespace):
    def kept():
        claims = namespace.get("persistentvolumeclaims")["items"]
        assert not any("deletionTimestamp" in claim["metadata"] for claim in claims)
        return secrets(namespace)["surefoot"], [claim["metadata"]["uid"] for claim in claims]

    namespace.install("surefoot", {})
    before = kept()
    removed = namespace.kubernetes.helm("uninstall", "surefoot", "--namespace", namespace.name)
    assert removed.returncode == 0 and not namespace.get("rayclusters")["items"]
    namespace.install("surefoot", {})
    assert kept() == before and len(before[1]) == 2


def test_an_upgrade_on_the_client_side_keeps_replicas_too(namespace):
    assert namespace.helm("install", "surefoot", {}, "--server-side=false").returncode == 0
    patch = [{"op": "replace", "path": "/spec/workerGroupSpecs/0/replicas", "value": 5}]
    namespace.call("PATCH", "rayclusters/surefoot-ray", patch)
    for most, kept in ((9, 5), (2, 2)):
        values = {"workerDefaults": {"maxReplicas": most}}
        namespace.upgrade("surefoot", values, "--server-side=false")
        assert installed(namespace)[1]["spec"]["workerGroupSpecs"][0]["replicas"] == kept


def test_an_upgrade_may_not_take_a_group_or_its_room_from_under_its_pods(namespace):
    def upgrade(**spot):
        values = {"workerGroups": {"spot": spot} if spot else {"renamed": {}}}
        return namespace.helm("upgrade", "surefoot", values, "--force-conflicts")

    namespace.install("surefoot", {"workerGroups": {"spot": {}}})
    template = installed(namespace)[1]["spec"]["workerGroupSpecs"][1]["template"]
    for name, cluster in (("a", "surefoot-ray"), ("b", "surefoot-ray"), ("c", "another")):
        labels = {"ray.io/cluster": cluster, "ray.io/node-type": "worker", "ray.io/group": "spot"}
        namespace.call("POST", "pods", {**template, "metadata": {"name": name, "labels": labels}})
    for refused in (upgrade(), upgrade(enabled=False)):
        assert "workerGroups.spot still has pods" in refused.stderr
    assert "spot has 2 pods, and a maxReplicas of 1" in upgrade(maxReplicas=1).stderr
    assert upgrade(maxReplicas=2).returncode == 0
    for name in "ab":
        namespace.call("DELETE", f"pods/{name}", gracePeriodSeconds=0)
    assert upgrade().returncode == 0


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"workerGroups": {"gpu": {"minReplicas": 9}}}, "minReplicas is more than maxReplicas"),
        ({"workerGroups": {"gpu": {"gpus": 0.5}}}, "gpus"),
        ({"workerGroups": {"gpu": {"maxReplica": 2}}}, "maxReplica"),
        ({"workerGroups": {"gpu": {"labels": {"market": "on demand"}}}}, "market"),
        ({"workerGroups": {"Not_A_Name": {}}}, "Not_A_Name"),
        ({"workerGroups": {"gpu": None}}, "at least one"),
        ({"server": {"replicas": 2}}, "needs PostgreSQL"),
        ({"storage": {"url": "/somewhere"}}, "url"),
        ({"ingress": {"enabled": True}}, "ingress.host"),
    ],
)
def test_bad_values_are_refused_by_name(namespace, values, complaint):
    refused = namespace.helm("template", "surefoot", values)
    assert refused.returncode == 1 and complaint in refused.stderr


def test_the_chart_names_the_versions_that_the_image_would_hold():
    chart, values = (yaml.safe_load((CHART / n).read_text()) for n in ("Chart.yaml", "values.yaml"))
    assert chart["appVersion"] == version("surefoot")
    pins = (CHART.parents[1] / "constraints.txt").read_text().split()
    assert f"ray=={values['ray']['version']}" in pins


def test_what_the_dockerfile_copies_builds_the_whole_wheel(tmp_path):
    root, source = CHART.parents[1], tmp_path / "source"
    let_in = (root / "k8s/Dockerfile.dockerignore").read_text().split()
    source.mkdir()
    for line in re.findall(r"^COPY (.*)", (root / "k8s/Dockerfile").read_text(), re.M):
        *names, target = line.split()
        for name in names:
            assert f"!{name}" in let_in
            if target == f"/tmp/source/{name}":
                shutil.copytree(root / name, source / name, symlinks=True)
            elif target == "/tmp/source/":
                shutil.copy(root / name, source)

    def wheel_of(folder, out):
        command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", out]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        with zipfile.ZipFile(next(out.glob("*.whl"))) as wheel:
            return set(wheel.namelist())

    assert wheel_of(source, tmp_path / "image") == wheel_of(root, tmp_path / "whole")
