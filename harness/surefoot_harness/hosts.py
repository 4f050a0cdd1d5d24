"""Separate hosts on one machine: network namespaces on a switch, with links that can be cut.

Each has its own address, host name and /dev/shm, and no route beyond the switch. They share files
and process ids. It needs root, iproute2, nftables and util-linux.
"""

import ctypes
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import psutil

from surefoot_harness.waiting import until

_NET = 0x40000000  # CLONE_NEWNET
_RULES = "bridge hosts cuts"


@cache
def why_not() -> str | None:
    """Why this machine cannot have them."""
    if os.geteuid():
        return "root, for network namespaces"
    if missing := [it for it in ("ip", "nft", "unshare", "nsenter") if not shutil.which(it)]:
        return f"the program {missing[0]}"
    trial = ["unshare", "--net", "--uts", "--mount", "nft", "add table bridge hosts"]
    failed = subprocess.run(trial, capture_output=True, text=True, check=False)
    return f"namespaces and nftables, but {failed.stderr.strip()}" if failed.returncode else None


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    pid: int  # of the process that holds its namespaces

    def command(self, *words: object) -> list[str]:
        entering = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", "--wd=/"]
        return [*entering, *map(str, words)]

    def run(self, *words: object) -> None:
        subprocess.run(self.command(*words), check=True)

    def enter(self) -> None:
        """Move this thread, and those that it starts, to its network."""
        with Path(f"/proc/{self.pid}/ns/net").open() as network:
            _enter(network.fileno())

    def limit_rate(self, rate: str) -> None:
        """Of what it sends, as `tc` writes it."""
        self.run(*f"tc qdisc add dev eth0 root tbf rate {rate} burst 256kb latency 100ms".split())


class Hosts:
    """Within `with`, this thread and the processes that it starts are on the network of `head`."""

    def __init__(self, delay: float = 0.0) -> None:
        """`delay` is the head's."""
        self._holders: list[subprocess.Popen[bytes]] = []
        self._hosts: list[Host] = []
        self._switch = self._isolate("switch", "")
        self._switch.run("ip", "link", "add", "switch", "up", "type", "bridge")
        chain = "{ type filter hook forward priority 0; }"
        self._switch.run("nft", f"add table bridge hosts; add chain {_RULES} {chain}")
        self.head = self.add("head", delay)

    def _isolate(self, name: str, address: str) -> Host:
        setup = 'hostname "$0" && mount -t tmpfs shm /dev/shm && ip link set lo up && echo && cat'
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", setup, name]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holders.append(holder)
        assert holder.stdout is not None and holder.stdout.readline(), f"{name} did not start"
        return Host(name, address, holder.pid)

    def add(self, name: str | None = None, delay: float = 0.0) -> Host:
        """All that it sends arrives `delay` seconds later."""
        number = len(self._hosts) + 1
        host = self._isolate(name or f"n{number - 1}", f"10.77.0.{number}")
        port, far_end = _port(host), ("peer", "name", "eth0", "netns", host.pid)
        if delay:
            self._relay(host, delay)
        else:
            self._switch.run("ip", "link", "add", port, "type", "veth", *far_end)
        self._switch.run("ip", "link", "set", port, "up", "master", "switch")
        host.run("sh", "-c", f"ip address add {host.address}/24 dev eth0 && ip link set eth0 up")
        self._hosts.append(host)
        return host

    def _relay(self, host: Host, delay: float) -> None:
        """With jumbo frames, so that the relay has fewer to handle."""
        script, port = Path(__file__).with_name("delay.py"), _port(host)
        command = self._switch.command(sys.executable, "-I", script, "eth0", port, delay)
        self._holders.append(relay := subprocess.Popen(command, stdout=subprocess.PIPE))
        assert relay.stdout is not None and relay.stdout.readline(), "the relay did not start"
        self._switch.run("ip", "link", "set", port, "mtu", 9000)
        self._switch.run("ip", "link", "set", "eth0", "mtu", 9000, "netns", host.pid)

    def cut(self, one: Host, others: Sequence[Host] | None = None) -> None:
        """Drop all that passes between it and these, or all other hosts."""
        for other in (it for it in others or self._hosts if it != one):
            for source, target in ((one, other), (other, one)):
                self._rule(f"iifname {_port(source)} oifname {_port(target)} drop")

    def lose_packets(self, percent: int) -> None:
        self._rule(f"numgen random mod 100 lt {percent} drop")

    def _rule(self, rule: str) -> None:
        self._switch.run("nft", f"add rule {_RULES} {rule}")

    def heal(self) -> None:
        self._switch.run("nft", f"flush chain {_RULES}")

    def __enter__(self) -> Self:
        self._home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        self.head.enter()
        return self

    def __exit__(self, *_: object) -> None:
        _enter(self._home)
        os.close(self._home)
        networks = {Path(f"/proc/{it.pid}/ns/net").readlink() for it in self._holders}
        until(lambda: not _kill_all_on(networks))
        for holder in self._holders:
            holder.communicate()


def _port(host: Host) -> str:
    return f"v-{host.name}"


def _enter(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, _NET):
        raise OSError(number := ctypes.get_errno(), os.strerror(number))


def _kill_all_on(networks: set[Path]) -> bool:
    found = False
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if Path(f"/proc/{process.pid}/ns/net").readlink() in networks:
                process.kill()
                found = True
    return found
