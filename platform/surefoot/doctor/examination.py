"""Submits the doctor's jobs, waits for them, and removes those that went well."""

import json
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from surefoot.client import Client, ClientError
from surefoot.doctor import findings
from surefoot.doctor.findings import PREFIX, REPORT, Finding, Json
from surefoot.jobs.states import FINISHED

_NODE_ID = "ray.io/node-id"  # a label that Ray gives every node
_LITTLE_CPU = 0.01
_PATIENCE = 40.0  # seconds for a job to start
_LIMIT = 120.0  # and to end
_STALE = 30.0
_PORTS = range(20_000, 30_000)  # below those that the kernel gives out
_CLUSTER = "cluster"


def examine(client: Client, say: Callable[[str], None]) -> list[Finding]:
    with tempfile.TemporaryDirectory() as folder:
        doctor = _Doctor(client, Path(folder))
        try:
            return list(doctor.examine(say))
        finally:
            doctor.clean_up()


@dataclass
class _Doctor:
    client: Client
    folder: Path
    _jobs: list[str] = field(default_factory=list)
    _kept: set[str] = field(default_factory=set)  # so that their events can be read

    def examine(self, say: Callable[[str], None]) -> Iterator[Finding]:
        nodes = self._nodes()
        names = _names(nodes)
        usable = []
        for node in nodes:
            if skipped := _why_not(names[node["id"]], node):
                yield skipped
            else:
                usable.append(node)
        if not usable:
            remedy = "Add one with `surefoot node --join`, or wait for a job to end."
            yield Finding(_CLUSTER, "nodes", "fault", "no node has room for a worker", remedy)
            return
        say(f"Checking {len(usable)} node{'s' * (len(usable) > 1)}.")
        found = list(self._check_nodes(usable, names))
        yield from found
        if any(it.status == "fault" for it in found):
            yield Finding(_CLUSTER, "exact job", "skipped", "the faults above come first")
            return
        say("Training a small job through a kill.")
        yield self._through_a_kill(usable)

    def _nodes(self) -> list[Json]:
        """A server that has just started has not looked at Ray yet."""
        deadline = time.monotonic() + _STALE
        while True:
            try:
                return self.client.cluster()["nodes"]
            except ClientError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)

    def _submit(self, module: str, name: str, spec: Json) -> str:
        script = self.folder / f"{module}.py"
        script.write_text(f"from surefoot.doctor.{module} import main\n\nmain()\n")
        # It takes only room that is free, and ends by itself if this command does not end it.
        own = {"entrypoint": script.name, "name": name, "priority": -1_000_000, "timeout": _LIMIT}
        self._jobs.append(self.client.submit(own | spec, script)["id"])
        return self._jobs[-1]

    def _outcome(self, job_id: str, deadline: float) -> tuple[Json, str | None]:
        """The job, and the result that it has printed."""
        with suppress(TimeoutError):
            self.client.wait(job_id, max(deadline - time.monotonic(), 0))
        lines = [line["text"] for line in self.client.logs(job_id)]
        printed = next((it.removeprefix(PREFIX) for it in lines if it.startswith(PREFIX)), None)
        return self.client.job(job_id), printed

    def _check_nodes(self, nodes: list[Json], names: dict[str, str]) -> Iterator[Finding]:
        first = random.randrange(_PORTS.start, _PORTS.stop - len(nodes))
        peers = [{"address": it["address"], "port": first + n} for n, it in enumerate(nodes)]
        jobs = []
        for number, node in enumerate(nodes):
            gpu = int(_free(node, "gpus") >= 1)
            spec = {
                "resources": {"cpu": _LITTLE_CPU, "gpu": gpu, "labels": {_NODE_ID: node["id"]}},
                "params": {"nodes": peers, "index": number, "patience": _PATIENCE},
            }
            jobs.append(self._submit("on_node", f"doctor on {names[node['id']]}", spec))
        deadline = time.monotonic() + _LIMIT
        outcomes = [self._outcome(job, deadline) for job in jobs]
        reports = {n: json.loads(printed) for n, (_, printed) in enumerate(outcomes) if printed}
        named = {number: names[node["id"]] for number, node in enumerate(nodes)}
        for number, (job, _) in enumerate(outcomes):
            name = named[number]
            if number in reports:
                yield from findings.of_node(name, nodes[number], reports[number], reports, named)
                yield self._storage(name, job, reports[number])
            else:
                self._kept.add(job["id"])
                yield findings.of_failed_job(name, job, list(self.client.events(job)))

    def _storage(self, name: str, job: Json, report: Json) -> Finding:
        """The node has read the job's code from the storage, and must have written there."""
        with suppress(ClientError):
            (file,) = self.client.download(job, self.folder, REPORT, overwrite=True)
            if json.loads(file.read_text()) == report:
                return Finding(name, "storage", "ok", "it reads and writes the server's")
        self._kept.add(job["id"])
        remedy = (
            f"Let Ray's user write to the server's --storage. See `surefoot events {job['id']}`."
        )
        return Finding(name, "storage", "fault", "what it writes does not reach the server", remedy)

    def _through_a_kill(self, nodes: list[Json]) -> Finding:
        gpu = int(sum(int(_free(node, "gpus")) for node in nodes) >= 2)
        cpus = sorted(_free(node, "cpus") for node in nodes)[-2:]
        # So much that the two land on different nodes, if two have it.
        apart = not gpu and len(cpus) == 2 and cpus[0] > cpus[1] / 2
        resources = {"cpu": cpus[0] if apart else _LITTLE_CPU, "gpu": gpu}
        spec = {"workers": 2, "exact": True, "resources": resources}
        job_id = self._submit("through_a_kill", "doctor through a kill", spec)
        job, printed = self._outcome(job_id, time.monotonic() + _LIMIT)
        events = list(self.client.events(job))
        recoveries = [it["data"] for it in events if it["kind"] == "recovered"]
        if printed == "same" and recoveries and not any(it["steps_redone"] for it in recoveries):
            used = {it["data"]["node"] for it in events if it["kind"] == "worker_joined"}
            detail = (
                f"the same bits through a kill, on {len(used)} node{'s' * (len(used) > 1)}; "
                f"training stood still for {recoveries[0]['seconds']:.1f} s"
            )
            return Finding(_CLUSTER, "exact job", "ok", detail)
        self._kept.add(job_id)
        if printed == "different":
            remedy = "Keep exact jobs on one type of machine, with resources.labels or accelerator."
            return Finding(_CLUSTER, "exact job", "fault", "the kill changed the weights", remedy)
        detail = "the kill cost finished steps" if printed else job["reason"]
        return Finding(_CLUSTER, "exact job", "fault", detail, f"See `surefoot events {job_id}`.")

    def clean_up(self) -> None:
        for job_id in self._jobs:
            with suppress(ClientError):
                if self.client.job(job_id)["state"] not in FINISHED:
                    self.client.cancel(job_id)
        for job_id in set(self._jobs) - self._kept:
            with suppress(ClientError, TimeoutError):
                self.client.wait(job_id, _STALE)
                self.client.delete(job_id)


def _free(node: Json, kind: str) -> float:
    return node[kind] - node[f"{kind}_used"]


def _names(nodes: list[Json]) -> dict[str, str]:
    hosts = Counter(node["hostname"] for node in nodes)
    return {
        it["id"]: it["hostname"] + (f" ({it['id'][:8]})" if hosts[it["hostname"]] > 1 else "")
        for it in nodes
    }


def _why_not(name: str, node: Json) -> Finding | None:
    if node["unreachable"]:
        remedy = "Start it again, or let the server reach it on every port."
        return Finding(name, "worker", "fault", f"it does not answer at {node['address']}", remedy)
    if node["draining"]:
        return Finding(name, "worker", "skipped", "it is draining")
    if _free(node, "cpus") < _LITTLE_CPU:
        why = "all its CPUs are in use" if node["cpus"] else "it offers no CPUs"
        return Finding(name, "worker", "skipped", why)
    return None
