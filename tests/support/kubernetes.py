"""A real kube-apiserver and etcd on loopback, with KubeRay's schema and real Helm.

A test module gets the fixtures with `pytest_plugins = ["tests.support.kubernetes"]`.
"""

import datetime
import ipaddress
import json
import os
import ssl
import subprocess
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx2
import pytest
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from surefoot_harness.ray_cluster import free_port
from surefoot_harness.waiting import until
from tests.support.needs import need, program

ROOT = Path(__file__).parents[2]
CHART = ROOT / "k8s" / "surefoot"
SCHEMA_FILE = "ray.io_rayclusters.yaml"

_PATH = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
GROUPS = {
    "deployments": "apis/apps/v1",
    "ingresses": "apis/networking.k8s.io/v1",
    "networkpolicies": "apis/networking.k8s.io/v1",
    "rayclusters": "apis/ray.io/v1",
    "rolebindings": "apis/rbac.authorization.k8s.io/v1",
    "roles": "apis/rbac.authorization.k8s.io/v1",
    "servicemonitors": "apis/monitoring.coreos.com/v1",
}

# Prometheus's own schema is not at hand, so this one takes any fields.
SERVICE_MONITORS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: ServiceMonitor, plural: servicemonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


class Authority:
    def __init__(self, folder):
        self._folder, self._key = folder, None
        self.certificate, _ = self.issue("authority")

    def issue(self, name, group=None, address="127.0.0.1"):
        """The paths of a certificate and its key, good for a client or for that address."""
        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
        subject = x509.Name.from_rfc4514_string(f"CN={name}" + (f",O={group}" if group else ""))
        if is_root := self._key is None:
            self._key, self._subject = key, subject
        host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        uses = x509.KeyUsage(True, False, False, False, False, is_root, False, False, False)
        day = datetime.timedelta(days=1)
        certificate = (
            x509.CertificateBuilder(self._subject, subject, key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - day)
            .not_valid_after(now + day)
            .add_extension(x509.BasicConstraints(ca=is_root, path_length=None), critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(issuer, critical=False)
            .add_extension(uses, critical=True)
            .add_extension(host, critical=False)
            .sign(self._key, hashes.SHA256())
        )
        stem, pem = self._folder / uuid.uuid4().hex, serialization.Encoding.PEM
        plain = serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        stem.with_suffix(".crt").write_bytes(certificate.public_bytes(pem))
        stem.with_suffix(".key").write_bytes(key.private_bytes(pem, *plain))
        return f"{stem}.crt", f"{stem}.key"


class Kubernetes:
    def __init__(self, folder, stack, address="127.0.0.1", port=None):
        self._folder, self._stack = folder, stack
        given = Path(os.environ.get("KUBERAY_SCHEMA") or SCHEMA_FILE)
        schema = given / SCHEMA_FILE if given.is_dir() else given
        need(schema.is_file(), f"KUBERAY_SCHEMA to name KubeRay's {SCHEMA_FILE}, or its folder")
        names = "helm", "etcd", "kube-apiserver"
        self._helm, etcd, apiserver = (program(name, "kubernetes") for name in names)
        self.authority, self.port = Authority(folder), port or free_port()
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self.run(
            etcd,
            *(f"--{flag}-client-urls={clients}" for flag in ("listen", "advertise")),
            *(f"--{flag}-peer-urls={peers}" for flag in ("listen", "initial-advertise")),
            f"--initial-cluster=default={peers}",
        )
        certificate, key = self.authority.issue("apiserver", address=address)
        self.run(
            apiserver,
            f"--etcd-servers={clients}",
            f"--secure-port={self.port}",
            *(f"--{flag}-address={address}" for flag in ("bind", "advertise")),
            "--endpoint-reconciler-type=none",
            "--authorization-mode=RBAC",
            f"--client-ca-file={self.authority.certificate}",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}",
            *(f"--service-account-{flag}-file={key}" for flag in ("key", "signing-key")),
            "--service-account-issuer=https://127.0.0.1",
            "--service-cluster-ip-range=10.0.0.0/24",
        )
        url, admin = f"https://{address}:{self.port}", self.authority.issue("a", "system:masters")
        context = ssl.create_default_context(cafile=self.authority.certificate)
        context.load_cert_chain(*admin)
        client = httpx2.Client(base_url=url, verify=context, trust_env=False, timeout=60)
        self.http = stack.enter_context(client)
        cluster = {"server": url, "certificate-authority": self.authority.certificate}
        user = {"client-certificate": admin[0], "client-key": admin[1]}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig = folder / "kubeconfig"
        self.kubeconfig.write_text(json.dumps(config))
        self._await("/readyz")
        self._define(schema.read_text(), "/apis/ray.io/v1/rayclusters")
        self._define(SERVICE_MONITORS, "/apis/monitoring.coreos.com/v1/servicemonitors")

    def _define(self, schema, served_at):
        route = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        _checked(
            self.http.post(route, content=schema, headers={"Content-Type": "application/yaml"})
        )
        self._await(served_at)

    def helm(self, *arguments):
        # Nothing of the user's own: not their clusters, plugins or proxies.
        env = {"HOME": str(self._folder), "KUBECONFIG": str(self.kubeconfig)}
        return subprocess.run([self._helm, *arguments], env=env, capture_output=True, text=True)

    def run(self, *command):
        with (self._folder / "log").open("a") as log:
            process = subprocess.Popen(command, cwd=self._folder, env=_PATH, stdout=log, stderr=log)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)

    def _await(self, route):
        def answers():
            with suppress(httpx2.TransportError):
                return self.http.get(route).status_code == 200

        until(answers, describe=lambda: (self._folder / "log").read_text()[-3000:])


class Namespace:
    """It admits only pods that meet Kubernetes's `restricted` security standard."""

    def __init__(self, kubernetes, folder):
        self.kubernetes, self.name, self._folder = kubernetes, f"t-{uuid.uuid4().hex[:8]}", folder
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        body = {"metadata": {"name": self.name, "labels": labels}}
        _checked(kubernetes.http.post("/api/v1/namespaces", json=body))

    def call(self, method, path, body=None, **params):
        group = GROUPS.get(path.partition("/")[0], "api/v1")
        kind = "application/json-patch+json" if method == "PATCH" else "application/json"
        response = self.kubernetes.http.request(
            method,
            f"/{group}/namespaces/{self.name}/{path}",
            json=body,
            params={"fieldValidation": "Strict", **params},
            headers={"Content-Type": kind},
        )
        return _checked(response)

    def get(self, path):
        return self.call("GET", path)

    def helm(self, verb, release, values, *flags):
        (self._folder / "values.yaml").write_text(yaml.safe_dump(values))
        given = ["--namespace", self.name, "--values", self._folder / "values.yaml", *flags]
        return self.kubernetes.helm(verb, release, CHART, *given)

    def install(self, release, values):
        done = self.helm("install", release, values)
        assert done.returncode == 0 and not done.stderr, done.stderr

    def upgrade(self, release, values, flag="--force-conflicts"):
        done = self.helm("upgrade", release, values, flag)
        assert done.returncode == 0 and not done.stderr, done.stderr


def _checked(response):
    assert response.is_success, response.text
    return response.json()


@pytest.fixture(scope="session")
def kubernetes(tmp_path_factory):
    with ExitStack() as stack:
        yield Kubernetes(tmp_path_factory.mktemp("kubernetes"), stack)


@pytest.fixture
def namespace(kubernetes, tmp_path):
    return Namespace(kubernetes, tmp_path)
