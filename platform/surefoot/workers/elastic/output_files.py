"""`run.output_dir`: a folder on each worker, of which the leader's counts.

Its files are part of the job's state. The leader copies those that have changed, and passes them to
all members in a round. So whichever member survives has the files that go with its weights and its
`run.state`, whatever the storage is doing.
"""

from collections.abc import Callable
from pathlib import Path

from surefoot.checkpoints.catalog import Artifact, Artifacts
from surefoot.protocol import messages as m
from surefoot.storage import Storage
from surefoot.training.comm.rounds import Call, RoundMessage
from surefoot.workers.elastic.blobs import Blob, Blobs, Listing
from surefoot.workers.elastic.file_transfer import share_listing
from surefoot.workers.elastic.group import ElasticGroup
from surefoot.workers.elastic.publisher import Publisher
from surefoot.workers.elastic.stamps import Stamper
from surefoot.workers.supervisor_channel import SupervisorChannel
from surefoot.workers.synced_folder import File, SyncedFolder


class OutputFiles:
    def __init__(
        self,
        folder: Path,
        job: Storage,
        group: ElasticGroup,
        channel: SupervisorChannel,
        stamp: Stamper,
    ) -> None:
        self.listing = Listing("", {})  # the same on all members
        self.publisher = Publisher(job, channel, stamp)
        self._folder = SyncedFolder(folder)
        self._blobs = Blobs(folder.with_name("blobs"), stamp, group.tick)
        self._job = job
        self._group = group
        self._channel = channel
        self._stamp = stamp
        self._leading = False
        self._scanned: dict[str, File] = {}  # this worker's folder, when it took the listing
        self._ever_listed: set[str] = set()

    def download(self, artifacts: Artifacts) -> dict[str, Blob]:
        return self._blobs.download(self._job, artifacts)

    def start_from(self, blobs: dict[str, Blob]) -> None:
        """For the job's first worker: the files of its checkpoint are the job's again."""
        self._adopt(Listing(self._stamp(), blobs))
        self._channel.send(m.Published(self.listing.stamp, self.listing.artifacts))
        self.restore()

    def fetch_published(self) -> bool:
        """For a worker that is not yet a member. If this fails, its peers will send the files."""
        published: m.Published | None = self._channel.latest(m.Published)
        if published is None or published.stamp <= self.listing.stamp:
            return True
        try:
            blobs = self.download(published.artifacts)
        except Exception as error:  # each kind of storage has errors of its own
            self._channel.event("storage_failed", f"Could not fetch the output files: {error}")
            return False
        self._adopt(Listing(published.stamp, blobs))
        return True

    def restore(self, keep_newer: bool = True) -> None:
        """Bring the folder up to the listing, but for what the script has changed here since."""
        before = self._folder.scan()
        kept = {name for name, _ in before.items() ^ self._scanned.items() if keep_newer}
        blobs = {blob.artifact.blob: blob for blob in self.listing.blobs.values()}
        self._folder.restore(
            {name: it for name, it in self.listing.artifacts.items() if name not in kept},
            lambda artifact: blobs[artifact.blob].read(),
            remove=self._ever_listed - self.listing.blobs.keys() - kept,
        )
        self._ever_listed = set(self.listing.blobs)
        as_before = {name: it for name, it in self._scanned.items() if name in kept}
        self._scanned = {n: it for n, it in self._folder.scan().items() if n not in kept}
        self._scanned |= as_before

    def take_over(self) -> None:
        if not self._leading:
            self.restore()
            self._leading = True
            self.publisher.publish(self.listing)

    def changed(self) -> bool:
        """Whether the script has touched the folder since the last listing."""
        return self._folder.scan() != self._scanned

    def sync(
        self, call: Call, *, quick: bool = False, unless: Callable[[], bool] = lambda: False
    ) -> bool:
        """A round after which all have the leader's files. False if `unless` has called it off.

        With `quick`, a file that looks appended to is not read in full.
        """
        group, proposed, scanned = self._group, self.listing, self._scanned

        def work() -> RoundMessage[None]:
            nonlocal proposed, scanned
            group.confirm_call()
            if group.rank == 0:
                self.take_over()
            scanned = self._folder.scan()
            own = self._list(scanned, quick) if group.rank == 0 else self.listing
            proposed = share_listing(group, 0, own, self._blobs) if group.size > 1 else own
            return RoundMessage(None)

        if group.run_round_unless(unless, call, work) is None:
            return False
        self._adopt(proposed, scanned)
        return True

    def sync_alone(self) -> None:
        """For a leader that has no peers yet, or whose script has failed."""
        scanned = self._folder.scan()
        self._adopt(self._list(scanned, quick=False), scanned)

    def hand_over(self, source: int) -> None:
        """All members call it as workers join. Only those get a new listing."""
        listing = share_listing(self._group, source, self.listing, self._blobs)
        if listing.stamp != self.listing.stamp:
            self._adopt(listing)

    def _list(self, files: dict[str, File], quick: bool) -> Listing:
        blobs: dict[str, Blob] = {}

        def store(name: str, file: File) -> Artifact:
            old = self.listing.blobs.get(name)
            if old and quick and (longer := self._blobs.add_appended(old, file)):
                blobs[name] = longer
            elif old and self._folder.holds(name, file, old.artifact):
                blobs[name] = old
            else:
                with self._folder.reading(name, file) as (source, hashed):
                    blobs[name] = self._blobs.add(source)
                    hashed(blobs[name].artifact.sha256)
            return blobs[name].artifact

        unchanged = self._folder.store(files, store) == self.listing.artifacts
        return self.listing if unchanged else Listing(self._stamp(), blobs)

    def _adopt(self, listing: Listing, scanned: dict[str, File] | None = None) -> None:
        if listing.stamp != self.listing.stamp:
            self.listing = listing
            self._ever_listed.update(listing.blobs)
            if self._leading:
                self.publisher.publish(listing)
        self._scanned = self._folder.scan() if scanned is None else scanned
