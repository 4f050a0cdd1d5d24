"""Making groups of workers, and passing bytes within one."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from surefoot.checkpoints.codec import as_bytes, as_tensor
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.supervision import messages as m
from surefoot.training import sharing
from surefoot.training.errors import Interrupted
from surefoot.training.mailbox import Mailbox
from surefoot.training.transport import Transport
from surefoot.workers.link import Link

_SLOT = 1024  # bytes: a note that fits takes one transfer, a longer one two
_MOST_SHARING = 64  # members: each costs every other a few file descriptors
_PACKED_BELOW = 64 << 10  # bytes: smaller tensors are not worth a transfer each
_CHUNK = 16 << 20  # bytes: each one that arrives shows the supervisor progress


@dataclass(frozen=True)
class Network:
    link: Link
    new_group: Callable[[str, int, int], Transport]  # by name, rank and size; must not block
    host: str  # this node's address
    nccl_device: torch.device | None
    timeout: float  # the job's `heartbeat_timeout`

    def connect(self, group: Transport, name: str, members: tuple[str, ...], nccl: bool) -> None:
        peers = tuple(member for member in members if member != self.link.worker)
        exchange = partial(self.link.exchange, name, peers)
        # Longer than the supervisor waits, so that it is the one to decide.
        group.connect(exchange, self.host, self.nccl_device if nccl else None, 8 * self.timeout)

    def probe(self, order: m.Probe) -> None:
        """Tell the supervisor which members this worker can exchange data with."""
        me, reached, groups, threads = self.link.worker, set(), [], []

        def try_pair(peer: str, group: Transport, name: str) -> None:
            with suppress(Interrupted):
                self.connect(group, name, (peer,), nccl=False)
                group.wait(group.all_reduce(torch.ones(1)))
                reached.add(peer)

        for peer in order.members:
            if peer != me:
                name = f"probe{order.probe}/{min(me, peer)}/{max(me, peer)}"
                groups.append(self.new_group(name, int(me > peer), 2))
                threads.append(_start(partial(try_pair, peer, groups[-1], name)))
        deadline = time.monotonic() + self.timeout / 2
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
        self.link.send(m.Reached(order.probe, frozenset(reached)))
        self.link.wait(lambda: self.link.generation(m.Plan) > order.probe)
        for group in groups:  # not before: a peer may still be reading
            group.abort()


def _start(target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name="surefoot-probe", daemon=True)
    thread.start()
    return thread


def gather_bytes(group: Transport, size: int, data: bytes) -> list[bytes]:
    """Everyone's bytes. Whoever returns knows that all have called."""

    def gather(mine: bytes, width: int) -> list[bytes]:
        everyone = torch.empty(size * width, dtype=torch.uint8)
        group.wait(group.all_gather(everyone, as_tensor(mine.ljust(width, b"\0"))))
        return [as_bytes(row) for row in everyone.view(size, width)]

    framed = len(data).to_bytes(8, "little") + data
    rows = gather(framed[:_SLOT], _SLOT)
    ends = [8 + int.from_bytes(row[:8], "little") for row in rows]
    if max(ends) > _SLOT:
        rests = gather(framed[_SLOT:], max(ends) - _SLOT)
        rows = [row + rest for row, rest in zip(rows, rests, strict=True)]
    return [row[8:end] for row, end in zip(rows, ends, strict=True)]


def share_memory(group: Transport, rank: int, size: int) -> bool:
    """Whether every member can open every other's memory. If so, the group gets a mailbox."""
    willing = sharing.available() and size <= _MOST_SHARING
    answers = gather_bytes(group, size, json.dumps([group.node, willing]).encode())
    if not willing or len(set(answers)) > 1:
        return False
    mailbox = Mailbox(rank, size)
    offers = gather_bytes(group, size, json.dumps(mailbox.offer).encode())
    opened = mailbox.accept([json.loads(offer) for offer in offers])
    if not all(gather_bytes(group, size, b"yes" * opened)):
        return False
    group.mailbox = mailbox
    return True


def broadcast_state(
    group: Transport, source: int, snapshot: Snapshot | None, keep: bool, tick: Callable[[], None]
) -> Snapshot | None:
    """From the source's own tensors straight into new ones, on members that `keep` it."""
    header = None
    if snapshot is not None:
        kinds = [(str(t.dtype).removeprefix("torch."), t.shape) for t in snapshot.tensors]
        header = json.dumps([snapshot.parts, kinds]).encode()
    parts, kinds = json.loads(broadcast_bytes(group, source, header))
    device = "cpu" if keep else "meta"
    tensors = (
        [torch.empty(shape, dtype=getattr(torch, dtype), device=device) for dtype, shape in kinds]
        if snapshot is None
        else snapshot.tensors
    )
    flats = [t.reshape(-1).view(torch.uint8) for t in tensors if t.numel()]
    small = [flat for flat in flats if len(flat) < _PACKED_BELOW]
    packed = torch.cat(small) if small else torch.empty(0, dtype=torch.uint8)
    for flat in (packed, *(flat for flat in flats if len(flat) >= _PACKED_BELOW)):
        for chunk in flat.split(_CHUNK) if len(flat) else ():
            group.wait(group.send_to_all(_in_memory(chunk), source))
            tick()
    if not keep:
        return None
    for flat, values in zip(small, packed.split([len(flat) for flat in small]), strict=True):
        flat.copy_(values)
    return Snapshot(parts, tensors)


def _in_memory(chunk: Tensor) -> Tensor:
    """A member that has the state already still takes part in passing it on."""
    return torch.empty_like(chunk, device="cpu") if chunk.is_meta else chunk


def broadcast_bytes(group: Transport, source: int, data: bytes | None) -> bytes:
    """The source passes its bytes, and the others None."""
    length = torch.tensor([len(data or b"")])
    group.wait(group.send_to_all(length, source))
    if not length:
        return b""
    body = torch.empty(int(length), dtype=torch.uint8) if data is None else as_tensor(data)
    group.wait(group.send_to_all(body, source))
    return as_bytes(body) if data is None else data
