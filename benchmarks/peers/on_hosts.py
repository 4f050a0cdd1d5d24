"""Surefoot and DDP with each worker on a host of its own, so that gradients cross a network."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from benchmarks.peers.runs import Plan, Run
from benchmarks.peers.systems import SCRIPTS, SYSTEMS, Peer, Surefoot, serving
from surefoot_actors.loopback import LEAN
from surefoot_harness.hosts import Host, Hosts
from surefoot_harness.ray_cluster import RayCluster

LINKS = {"unshaped": None, "1 Gbit/s": "1gbit"}


class TorchrunOnHosts(Peer):
    def __init__(self, plan: Plan, hosts: list[Host]) -> None:
        super().__init__(plan)
        self._hosts = hosts

    def start(self) -> None:
        for rank, host in enumerate(self._hosts):
            command = host.command(
                *(sys.executable, "-m", "torch.distributed.run", f"--node-rank={rank}"),
                *(f"--nnodes={len(self._hosts)}", f"--master-addr={self._hosts[0].address}"),
                *(SCRIPTS / "with_ddp.py", self.folder),
            )
            self.launch(*command, GLOO_SOCKET_IFNAME="eth0")


@contextmanager
def running_on(hosts: Hosts, link: str, plan: Plan, system: str) -> Iterator[Run]:
    """Surefoot's head is one more host, with the settings that `surefoot node` gives Ray."""
    kind, changes = SYSTEMS[system]
    plan = replace(plan, **changes)

    def shaped(host: Host | None) -> Host:
        assert host is not None
        if rate := LINKS[link]:
            host.limit_rate(rate)
        return host

    if kind is not Surefoot:
        with TorchrunOnHosts(plan, [shaped(hosts.add()) for _ in range(plan.workers)]) as run:
            yield run
        return
    with RayCluster(LEAN, hosts) as cluster:
        for _ in range(plan.workers):
            shaped(cluster.add_node().host)
        with serving(plan, cluster) as server, Surefoot(plan, server) as run:
            yield run
