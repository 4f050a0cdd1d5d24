"""Making groups of workers, and passing bytes within one."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch

from surefoot.checkpoints.codec import as_bytes, as_tensor
from surefoot.protocol import messages as m
from surefoot.training.comm import shared_memory
from surefoot.training.comm.mailbox import Mailbox
from surefoot.training.comm.transport import Transport
from surefoot.training.devices import CPU
from surefoot.training.errors import Interrupted
from surefoot.workers.supervisor_channel import SupervisorChannel

_SLOT = 1024  # bytes: a message that fits takes one transfer, a longer one two
_MOST_SHARING = 64  # members: each costs every other a few file descriptors


@dataclass(frozen=True)
class Network:
    channel: SupervisorChannel
    new_transport: Callable[[str, int, int], Transport]  # by name, rank and size; must not block
    host: str  # this node's address
    gpu: torch.device | None
    timeout: float  # the job's `heartbeat_timeout`
    all_to_all: bool  # whether the job's steps use that

    def connect(
        self, transport: Transport, name: str, members: tuple[str, ...], nccl: bool
    ) -> None:
        peers = tuple(member for member in members if member != self.channel.worker)
        exchange = partial(self.channel.exchange, name, peers)
        # Longer than the supervisor waits, so that it is the one to decide.
        timeout = 8 * self.timeout
        transport.connect(exchange, self.host, self.gpu if nccl else None, timeout, self.all_to_all)

    def check_links(self, order: m.CheckLinks, blocked: Callable[[], bool]) -> None:
        """Tell the supervisor which members this worker can exchange data with."""
        channel, generation = self.channel, self.channel.generation(m.Regroup)
        me, reached, transports, threads = channel.worker, set(), {}, []

        def try_pair(peer: str, transport: Transport, name: str) -> None:
            with suppress(Interrupted):
                self.connect(transport, name, (peer,), nccl=False)
                transport.wait(transport.all_reduce(torch.ones(1, device=CPU)))
                reached.add(peer)

        for peer in order.members:
            if peer != me:
                name = f"links{order.number}/{min(me, peer)}/{max(me, peer)}"
                transports[peer] = self.new_transport(name, int(me > peer), 2)
                threads.append(_start(partial(try_pair, peer, transports[peer], name)))
        deadline = time.monotonic() + self.timeout / 2
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
        channel.send(m.Reached(order.number, found := frozenset(reached), blocked()))
        for peer in transports.keys() - found:
            transports[peer].abort()
        channel.wait(
            lambda: (
                channel.generation(m.Regroup) > max(generation, order.number)
                or channel.latest(m.CheckLinks) is not order
            )
        )
        for transport in transports.values():  # not before: a peer may still be reading
            transport.abort()


def _start(target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name="surefoot-links", daemon=True)
    thread.start()
    return thread


def gather_bytes(transport: Transport, size: int, data: bytes) -> list[bytes]:
    """Everyone's bytes. Whoever returns knows that all have called."""

    def gather(mine: bytes, width: int) -> list[bytes]:
        everyone = torch.empty(size * width, dtype=torch.uint8, device=CPU)
        transport.wait(transport.all_gather(everyone, as_tensor(mine.ljust(width, b"\0"))))
        joined = as_bytes(everyone)
        return [joined[start : start + width] for start in range(0, len(joined), width)]

    framed = len(data).to_bytes(8, "little") + data
    rows = gather(framed[:_SLOT], _SLOT)
    ends = [8 + int.from_bytes(row[:8], "little") for row in rows]
    if max(ends) > _SLOT:
        rests = gather(framed[_SLOT:], max(ends) - _SLOT)
        rows = [row + rest for row, rest in zip(rows, rests, strict=True)]
    return [row[8:end] for row, end in zip(rows, ends, strict=True)]


def share_memory(transport: Transport, rank: int, size: int) -> bool:
    """Whether every member can open every other's memory. If so, the group gets a mailbox."""
    willing = shared_memory.available() and size <= _MOST_SHARING
    answers = gather_bytes(transport, size, json.dumps([transport.node, willing]).encode())
    if not willing or len(set(answers)) > 1:
        return False
    mailbox = Mailbox(rank, size)
    offers = gather_bytes(transport, size, json.dumps(mailbox.offer).encode())
    opened = mailbox.accept([json.loads(offer) for offer in offers])
    if not all(gather_bytes(transport, size, b"yes" * opened)):
        return False
    transport.mailbox = mailbox
    return True


def broadcast_bytes(transport: Transport, source: int, data: bytes | None) -> bytes:
    """The source passes its bytes, and the others None."""
    length = torch.tensor([len(data or b"")], device=CPU)
    transport.wait(transport.send_to_all(length, source))
    if not length:
        return b""
    body = as_tensor(bytes(int(length)) if data is None else data)
    transport.wait(transport.send_to_all(body, source))
    return as_bytes(body) if data is None else data
