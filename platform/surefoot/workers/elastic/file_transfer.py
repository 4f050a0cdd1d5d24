"""Passes a listing of output files, and the blobs that they lack, from one member to the others."""

import io
import json
from collections.abc import Iterator

import torch

from surefoot.checkpoints.catalog import Artifact
from surefoot.checkpoints.codec import as_bytes, as_tensor
from surefoot.training.comm.group import WorkerGroup
from surefoot.training.devices import CPU
from surefoot.workers.elastic.blobs import Blob, Blobs, Listing
from surefoot.workers.elastic.network import broadcast_bytes, gather_bytes
from surefoot.workers.synced_folder import CHUNK

_SMALL = 64 << 10  # bytes; such files travel together, as each transfer has its latency


def share_listing(group: WorkerGroup, source: int, own: Listing, blobs: Blobs) -> Listing:
    """All members call it with the listing that they have, and all get the source's."""
    with group.doing("waiting"):
        stamps = gather_bytes(group.transport, group.size, own.stamp.encode())
    if len(set(stamps)) == 1:
        return own
    with group.doing("communication"):
        sending = group.rank == source
        rows = json.dumps([_row(*it) for it in own.blobs.items()]).encode() if sending else None
        artifacts, bases = {}, {}
        for name, fields, base in json.loads(broadcast_bytes(group.transport, source, rows)):
            artifacts[name], bases[name] = Artifact(**fields), blobs.get(base)
        held = {name: blob for name, it in artifacts.items() if (blob := blobs.get(it.blob))}
        # Of each blob that this member lacks, how many of the first bytes it has.
        lacking = {name: _size(bases[name]) for name in artifacts if name not in held}
        starts: dict[str, int] = {}
        for theirs in gather_bytes(group.transport, group.size, json.dumps(lacking).encode()):
            for name, start in json.loads(theirs).items():
                starts[name] = min(start, starts.get(name, start))
        small = [name for name, start in starts.items() if artifacts[name].size - start <= _SMALL]
        for at in range(0, len(small), CHUNK // _SMALL):
            names = small[at : at + CHUNK // _SMALL]
            parts = (part for name in names for part in held[name].read(starts[name]))
            joined = b"".join(parts) if sending else None
            packed = io.BytesIO(broadcast_bytes(group.transport, source, joined))
            group.tick()
            for name in names:
                artifact, start = artifacts[name], starts.pop(name)
                data = iter([packed.read(artifact.size - start)])
                if name not in held:
                    held[name] = blobs.receive(artifact, bases[name] if start else None, data)
        for name, start in starts.items():
            artifact = artifacts[name]
            sent = held[name].read(start) if sending else None
            data = broadcast_chunks(group, source, sent, start, artifact.size)
            if name in held:
                for _ in data:
                    pass
            else:
                held[name] = blobs.receive(artifact, bases[name] if start else None, data)
    return Listing(stamps[source].decode(), held)


def _row(name: str, blob: Blob) -> tuple[str, dict[str, object], str | None]:
    return name, blob.artifact.model_dump(), blob.base


def _size(blob: Blob | None) -> int:
    return blob.artifact.size if blob else 0


def broadcast_chunks(
    group: WorkerGroup, source: int, sent: Iterator[bytes] | None, start: int, size: int
) -> Iterator[bytes]:
    """The source passes its chunks, and the others None."""
    for at in range(start, size, CHUNK):
        if sent is None:
            chunk = torch.empty(min(CHUNK, size - at), dtype=torch.uint8, device=CPU)
        else:
            chunk = as_tensor(next(sent))
        group.wait([group.transport.send_to_all(chunk, source)])
        yield as_bytes(chunk)
