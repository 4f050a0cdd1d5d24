"""Connects one node to each of the others as a job would, and times an all-reduce with each."""

import socket
import threading
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from surefoot.checkpoints.codec import pack, unpack
from surefoot.training import devices
from surefoot.training.comm.transport import Transport
from surefoot.training.errors import Interrupted

_NEAREST = 8  # peers on either side: a larger cluster checks no more than these
_LINK_SECONDS = 15.0
_SIZES = (1 << 18, 1 << 23)  # elements; the larger is sent only over a link that is fast enough


@dataclass(frozen=True)
class Peer:
    address: str
    port: int  # of its store, at which the two find each other


def measure_links(
    peers: list[Peer], own: int, device: torch.device, patience: float
) -> dict[int, dict[str, Any]]:
    """By peer. `patience` is how long the others' jobs may take to start."""
    apart = {n: min((n - own) % len(peers), (own - n) % len(peers)) for n in range(len(peers))}
    chosen = [n for n, distance in apart.items() if 0 < distance <= _NEAREST]
    if not chosen:
        return {}
    store = dist.TCPStore(peers[own].address, peers[own].port, None, True, wait_for_workers=False)
    store.set("gpu", str(int(device != devices.CPU)))
    deadline, results = time.monotonic() + patience, {}
    # Both ends take their links in one order, and few nodes send at a time.
    for number in sorted(chosen, key=lambda n: ((n + own) % len(peers), n)):
        try:
            theirs = _store_of(peers[number], deadline)
            both_have_gpus = theirs.get("gpu") == store.get("gpu") == b"1"
            link = _Link(store, theirs, own, number, peers[own].address, deadline)
            results[number] = link.measure(device if both_have_gpus else None)
        except (OSError, RuntimeError, Interrupted) as error:
            results[number] = {"error": str(error).strip().partition("\n")[0][:200]}
    return results


def _store_of(peer: Peer, deadline: float) -> dist.Store:
    while True:  # torch's own tries would outlast the deadline
        try:
            socket.create_connection((peer.address, peer.port), 3).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise OSError(f"no connection to {peer.address}:{peer.port} ({error})") from None
            time.sleep(0.2)
        else:
            return dist.TCPStore(peer.address, peer.port, timeout=timedelta(seconds=_LINK_SECONDS))


class _Link:
    def __init__(
        self, own: dist.Store, theirs: dist.Store, me: int, peer: int, host: str, deadline: float
    ) -> None:
        self._inbox, self._outbox = (
            dist.PrefixStore(str(peer), own),
            dist.PrefixStore(str(me), theirs),
        )
        self._transport = Transport(int(me > peer), 2)
        self._host = host
        self._deadline = deadline
        self._sent = self._received = 0

    def measure(self, gpu: torch.device | None) -> dict[str, Any]:
        self._outbox.set("here", "")  # it may be waiting for a third node, until its own deadline
        waiting = max(0, self._deadline - time.monotonic()) + 2 * _LINK_SECONDS
        self._inbox.wait(["here"], timedelta(seconds=waiting))
        timer = threading.Timer(_LINK_SECONDS * (1 if gpu is None else 3), self._transport.abort)
        timer.start()
        try:
            self._transport.connect(self._exchange, self._host, gpu, _LINK_SECONDS)
            found = {"Gloo": self._bits_per_second(devices.CPU)}
            found |= {} if gpu is None else {"NCCL": self._bits_per_second(gpu)}
            self._all_reduce(1, devices.CPU)  # so that neither leaves while the other still reads
        except Interrupted as error:
            over = "Gloo" if gpu is None else "Gloo or NCCL"
            raise OSError(
                f"{over}: {error}".replace("the group was aborted", "no answer")
            ) from None
        finally:
            timer.cancel()
        return found

    def _exchange(self, mine: dict[str, bytes]) -> dict[str, bytes]:
        if mine:
            self._outbox.set(str(self._sent), pack(mine, "the addresses"))  # type: ignore[arg-type]
            self._sent += 1
        if not self._inbox.check([str(self._received)]):
            return {}
        self._received += 1
        return unpack(self._inbox.get(str(self._received - 1)))

    def _all_reduce(self, elements: int, device: torch.device, value: float = 1.0) -> float:
        tensor = torch.full((elements,), value, dtype=torch.float32, device=device)
        self._transport.wait(self._transport.all_reduce(tensor))
        return float(tensor[-1])

    def _bits_per_second(self, device: torch.device) -> float:
        """In each direction."""
        self._all_reduce(1, device)
        for elements in _SIZES:
            started = time.perf_counter()
            if self._all_reduce(elements, device) != 2:
                raise OSError("a sum came out wrong")
            seconds = self._all_reduce(1, devices.CPU, time.perf_counter() - started) / 2
            if seconds > 0.1:
                break
        return 32 * elements / seconds
