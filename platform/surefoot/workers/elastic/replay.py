"""The journal entries from which a worker replays its script, up to where the job is."""

from surefoot.checkpoints import catalog
from surefoot.checkpoints.catalog import STATE
from surefoot.checkpoints.codec import unpack
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.protocol import messages as m
from surefoot.storage import Storage, StorageOutage
from surefoot.training.state.journal import Recorded
from surefoot.training.state.records import Records, folder_of
from surefoot.training.state.training_state import journal_in, records_in
from surefoot.workers.elastic.output_files import OutputFiles
from surefoot.workers.elastic.start_state import Stored
from surefoot.workers.supervisor_channel import SupervisorChannel


class Replay:
    """Entries come from the supervisor while the others train, and the rest with the state.

    Their records come from the newest checkpoint, or likewise with the state.
    """

    def __init__(
        self, channel: SupervisorChannel, files: OutputFiles, job: Storage, sharded: bool
    ) -> None:
        self.read: dict[str, Snapshot] = {}  # the records that have been replayed
        self.checkpoint: Stored | None = None
        self._channel = channel
        self._files = files
        self._job, self._sharded = job, sharded
        self._journal: list[bytes] | None = None  # the state's, once this worker has that
        self._records = Records()
        self._needs_state = False  # as the storage has failed, or lacks a record

    def learn(self, snapshot: Snapshot) -> None:
        self._journal, self._records = journal_in(snapshot), records_in(snapshot)

    def has(self, call: int) -> bool:
        if self._journal is not None:
            return call < len(self._journal)
        # The code after a call may read the output files, so those must be in the storage.
        entry, published = self._channel.entries.get(call), self._channel.latest(m.Published)
        stored = entry is not None and published is not None and entry.files <= published.stamp
        return stored and not self._needs_state

    def take(self, call: int) -> Recorded | None:
        """With the output folder filled. None if the call cannot be replayed yet."""
        available = self.has(call)
        if self._journal is None and not self._files.fetch_published():
            self._needs_state, available = True, False
        if not available:
            return None
        journal = self._journal
        entry = unpack(self._channel.entries[call].data if journal is None else journal[call])
        names: dict[str, str] = entry.get("records", {})
        if journal is not None:
            records = {kind: self._with_state(name, call) for kind, name in names.items()}
        else:
            try:
                records = {kind: self._from_storage(name, call) for kind, name in names.items()}
            except Exception:  # each kind of storage has errors of its own
                self._needs_state = True
                return None
        self._files.restore_for_replay(call, in_block=False)
        found = {kind: record for kind, record in records.items() if record is not None}
        self.read |= {names[kind]: record for kind, record in found.items()}
        return Recorded(entry, found)

    def _from_storage(self, name: str, call: int) -> Snapshot | None:
        """None if it has been dropped."""
        if self.checkpoint is None or self.checkpoint.manifest.calls <= call:
            self._look_again()
        if (checkpoint := self.checkpoint) is None or checkpoint.manifest.calls <= call:
            raise catalog.InvalidCheckpoint(f"no checkpoint has {name} yet")
        if f"{folder_of(name)}/{STATE}" not in checkpoint.manifest.files:
            if name in checkpoint.manifest.unstored:
                raise catalog.InvalidCheckpoint(f"{name} was not stored")
            return None
        return checkpoint.read(folder_of(name))

    def _look_again(self) -> None:
        if manifest := catalog.newest_resumable(self._job):
            self.checkpoint = Stored(self._job, manifest.folder, manifest, self._sharded)

    def _with_state(self, name: str, call: int) -> Snapshot | None:
        if name in self._records.held or all(it.name != name for it in self._records.kept):
            return self._records.held.get(name)
        try:
            return self._from_storage(name, call)
        except catalog.InvalidCheckpoint as problem:
            text = f"The script is replayed without what call {call} recorded, as {problem}."
            self._channel.event("warning", text)
            return None
        except Exception as error:
            raise StorageOutage(error) from error

    def end(self) -> None:
        self._journal, self._records, self.read = None, Records(), {}
        self._channel.entries.clear()

    def announce(self, call: int, data: bytes) -> None:
        """Let workers that are starting go past this call."""
        self._channel.send(m.Entry(call, data, self._files.listing.stamp))
