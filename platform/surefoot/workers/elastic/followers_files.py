"""Output files that only another worker than the leader has written, such as its profiler's trace.

They are copied into the leader's folder, and go on from there as its own do.
"""

import json
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path

from surefoot.checkpoints.catalog import WORKING
from surefoot.training.comm.group import WorkerGroup
from surefoot.workers.elastic.file_transfer import broadcast_chunks
from surefoot.workers.elastic.network import gather_bytes
from surefoot.workers.synced_folder import CHUNK, File, SyncedFolder


class FollowersFiles:
    def __init__(self, folder: SyncedFolder, group: WorkerGroup) -> None:
        self.own: set[str] = set()  # which the leader takes from this worker
        self.sent: dict[str, File] = {}  # as they were then
        self.replayed: dict[str, File] = {}  # as a replay left them
        self._folder = folder
        self._group = group
        self._received: set[str] = set()

    def to_offer(self, files: dict[str, File], listed: Container[str]) -> dict[str, File]:
        return {
            name: file
            for name, file in files.items()
            if (name in self.own or name not in listed)
            and file not in (self.sent.get(name), self.replayed.get(name))
            and not name.startswith(WORKING)
        }

    def collect(self, offered: dict[str, File], leaders: Container[str]) -> bool:
        """All members call it, within a round. Returns whether any file was copied."""
        group = self._group
        offer = {name: [file.size, name in self.own] for name, file in offered.items()}
        with group.doing("waiting"):
            rows = gather_bytes(group.transport, group.size, json.dumps(offer).encode())
        if not any(offers := list(map(json.loads, rows))):
            return False
        taken: dict[str, tuple[int, int]] = {}
        for rank, theirs in enumerate(offers if group.rank == 0 else ()):
            for name, (size, own) in theirs.items():
                if own or name in self._received or name not in leaders:
                    taken.setdefault(name, (rank, size))
        taken = json.loads(group.broadcast(None if group.rank else json.dumps(taken).encode()))
        with group.doing("communication"):
            for name, (rank, size) in taken.items():
                sent = _read(offered[name], size) if rank == group.rank else None
                self.own |= {name} if sent else set()
                self._take(name, broadcast_chunks(group, rank, sent, 0, size))
        return bool(taken)

    def _take(self, name: str, chunks: Iterator[bytes]) -> None:
        if self._group.rank:
            for _ in chunks:
                pass
            return
        draft, path = self._folder.path.with_name("received"), self._folder.path_of(name)
        with draft.open("wb") as file:
            file.writelines(chunks)
        with suppress(FileExistsError, NotADirectoryError, IsADirectoryError):  # the leader's stays
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(path)
            self._received.add(name)


def _read(file: File, size: int) -> Iterator[bytes]:
    """Always `size` bytes. A file that changes meanwhile is offered again."""
    for start in range(0, size, CHUNK):
        data, length = b"", min(CHUNK, size - start)
        with suppress(FileNotFoundError), Path(file.path).open("rb") as source:
            source.seek(start)
            data = source.read(length)
        yield data.ljust(length, b"\0")
