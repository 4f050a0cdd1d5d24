"""The journal entries from which a worker replays its script, up to where the job is."""

from surefoot.checkpoints.snapshot import Snapshot
from surefoot.protocol import messages as m
from surefoot.workers.elastic.output_files import OutputFiles
from surefoot.workers.supervisor_channel import SupervisorChannel


class Replay:
    """Entries come from the supervisor while the others train, and the rest with the state."""

    def __init__(self, channel: SupervisorChannel, files: OutputFiles) -> None:
        self._channel = channel
        self._files = files
        self._journal: list[bytes] | None = None  # the state's, once this worker has that
        self._storage_failed = False  # so it waits to get the files with the state

    def learn(self, snapshot: Snapshot) -> None:
        self._journal = snapshot.part("journal")

    def has(self, call: int) -> bool:
        if self._journal is not None:
            return call < len(self._journal)
        # The code after a call may read the output files, so those must be in the storage.
        entry, published = self._channel.entries.get(call), self._channel.latest(m.Published)
        stored = entry is not None and published is not None and entry.files <= published.stamp
        return stored and not self._storage_failed

    def take(self, call: int) -> bytes | None:
        """The call's entry, with the output folder filled. None if it cannot be replayed yet."""
        available = self.has(call)
        if self._journal is None and not self._files.fetch_published():
            self._storage_failed, available = True, False
        if not available:
            return None
        self._files.restore()
        return self._channel.entries[call].data if self._journal is None else self._journal[call]

    def end(self) -> None:
        self._journal = None
        self._channel.entries.clear()

    def announce(self, call: int, data: bytes) -> None:
        """Let workers that are starting go past this call."""
        self._channel.send(m.Entry(call, data, self._files.listing.stamp))
