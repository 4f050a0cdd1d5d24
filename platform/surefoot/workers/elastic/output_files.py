"""The script's files: each worker has its own folders, of which the leader's count.

The files are part of the job's state. The leader copies those that have changed, and passes them to
all members in a round. So whichever member survives has the files that go with its weights and its
`run.state`, whatever the storage is doing.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from surefoot.checkpoints.catalog import WORKING, Artifact, Artifacts
from surefoot.protocol import messages as m
from surefoot.storage import Storage
from surefoot.training.comm.rounds import Call, RoundMessage
from surefoot.workers.elastic.blobs import Blob, Blobs, Listing
from surefoot.workers.elastic.file_transfer import share_listing
from surefoot.workers.elastic.followers_files import FollowersFiles
from surefoot.workers.elastic.group import ElasticGroup
from surefoot.workers.elastic.publisher import Publisher
from surefoot.workers.elastic.stamps import Stamper
from surefoot.workers.open_files import open_to_read_and_write
from surefoot.workers.script_folders import LIMIT, ScriptFolders
from surefoot.workers.supervisor_channel import SupervisorChannel
from surefoot.workers.synced_folder import File, files_in


class OutputFiles:
    def __init__(
        self,
        folder: Path,
        working: Path,
        job: Storage,
        group: ElasticGroup,
        channel: SupervisorChannel,
        stamp: Stamper,
    ) -> None:
        self.listing = Listing("", {})  # the same on all members
        self.publisher = Publisher(job, channel, stamp)
        self.moment = -1  # of the script, as an artifact's `since` counts
        self.outputs_appear_in_time = False  # in a replay, as working files do
        self._folder = ScriptFolders(folder, working, self._warn)
        self._followers = FollowersFiles(self._folder, group)
        self._before_first_call: set[str] = set()
        self._replayed: object = None  # what was last restored for a replay
        self._blobs = Blobs(folder.with_name("blobs"), stamp, group.tick)
        self._job = job
        self._group = group
        self._channel = channel
        self._stamp = stamp
        self._leading = False
        self._scanned: dict[str, File] = {}  # this worker's folder, when it took the listing
        self._ever_listed: set[str] = set()

    def _warn(self, text: str) -> None:
        if self._leading:
            self._channel.event("warning", text)

    def download(self, artifacts: Artifacts) -> dict[str, Blob]:
        return self._blobs.download(self._job, artifacts)

    def start_from(self, blobs: dict[str, Blob]) -> None:
        """For the job's first worker: the files of its checkpoint are the job's again."""
        self._adopt(Listing(self._stamp(), blobs))
        self._channel.send(m.Published(self.listing.stamp, self.listing.artifacts))
        self.restore(until=-2)

    def reach_first_call(self, new_code: bool) -> None:
        """New code may have written an inherited file anew, such as its settings. That stays."""
        files = self._folder.scan()
        self._before_first_call = set(files)
        if new_code:
            blobs = self.listing.blobs
            changed = {n: it for n, it in files.items() if it != self._scanned.get(n)}
            anew = {
                n: it for n, it in changed.items() if n not in blobs or not _is_log(it, blobs[n])
            }
            self._adopt(Listing(self._stamp(), blobs | self._list(anew, quick=False).blobs))

    def end_setup(self, by_loop: bool) -> None:
        """The first loop begins, or the script has ended without one."""
        if by_loop:
            self._folder.working.end_setup()
        self._folder.working.limit = LIMIT

    def restore_for_replay(self, call: int, in_block: bool) -> None:
        """Working files appear when they did before, as the script may make their folders again."""
        moment = 2 * call + in_block
        due = sum(blob.artifact.since <= moment for blob in self.listing.blobs.values())
        if self._replayed != (self.listing.stamp, due):
            self._replayed = self.listing.stamp, due
            self.restore(keep_newer=call < 0, until=moment)  # see `reach_first_call`

    def end_replay(self) -> None:
        """What the replay has written was written before, and by a worker that had the weights."""
        self.restore(keep_newer=False)
        files = self._scanned.items()
        self._followers.replayed = {n: it for n, it in files if n not in self._before_first_call}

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

    def restore(self, keep_newer: bool = True, until: float = math.inf) -> None:
        """Bring the folders up to the listing, but for what the script has changed here since."""
        before = self._folder.scan()
        kept = {name for name, _ in before.items() ^ self._scanned.items() if keep_newer}
        left = kept | self._followers.own | (_in_use(before) if keep_newer else set())
        blobs = {blob.artifact.blob: blob for blob in self.listing.blobs.values()}
        due = {
            n: it
            for n, it in self.listing.artifacts.items()
            if not self._appears_in_time(n) or it.since <= until
        }
        self._folder.restore(
            {name: it for name, it in due.items() if name not in left},
            lambda artifact: blobs[artifact.blob].read(),
            remove=self._ever_listed - self.listing.blobs.keys() - left,
        )
        self._ever_listed = set(self.listing.blobs)
        as_before = {name: it for name, it in self._scanned.items() if name in kept}
        self._scanned = {n: it for n, it in self._folder.scan().items() if n not in kept}
        self._scanned |= as_before

    def _appears_in_time(self, name: str) -> bool:
        return self.outputs_appear_in_time or name.startswith(WORKING)

    def take_over(self) -> None:
        if not self._leading:
            self.restore()
            self._leading = True
            self.publisher.publish(self.listing)

    def changed(self) -> bool:
        """Whether the script has written what the next listing should have."""
        files = self._folder.scan(quick=True)
        if self._leading:
            return files != self._scanned
        return bool(self._followers.to_offer(files, self._ever_listed))

    def not_kept(self) -> list[str]:
        """After a sync: what this worker has written that the job does not have."""
        folder, followers = self._folder, self._followers
        written = folder.working.written() if self._leading else {}
        written |= {
            n: it for n, it in files_in(folder.path).items() if it != followers.replayed.get(n)
        }
        return [name.removeprefix(WORKING) for name in written.keys() - self._ever_listed]

    def sync(
        self,
        call: Call,
        *,
        block: bool = False,
        attached: Any = None,
        unless: Callable[[], bool] = lambda: False,
    ) -> RoundMessage[None] | None:
        """A round after which all have the leader's files. Returns the leader's message, with
        what it has `attached`, or None if `unless` has called the round off.

        It ends a `block` under `run.is_leader`, or else all are at one place in the script. For a
        block in a step, a file that looks appended to is not read in full.
        """
        group, proposed, scanned = self._group, self.listing, self._scanned
        quick, offered = block and bool(call.tentative), dict[str, File]()

        def work() -> RoundMessage[None]:
            nonlocal proposed, scanned, offered
            group.confirm_call()
            if group.rank == 0:
                self.take_over()
            scanned = self._folder.scan(quick)
            if group.size > 1 and not block:
                offered = self._followers.to_offer(scanned, self._ever_listed) if group.rank else {}
                if self._followers.collect(offered, scanned) and group.rank == 0:
                    scanned = self._folder.scan()
            own = self._list(scanned, quick) if group.rank == 0 else self.listing
            proposed = share_listing(group, 0, own, self._blobs) if group.size > 1 else own
            return RoundMessage(None, attached)

        if (messages := group.run_round_unless(unless, call, work)) is None:
            return None
        self._followers.sent |= offered
        self._adopt(proposed, scanned)
        return messages[0]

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
            if blobs[name] is not old and self._appears_in_time(name):
                since = old.artifact.since if old else self.moment
                blobs[name].artifact = blobs[name].artifact.model_copy(update={"since": since})
            return blobs[name].artifact

        unchanged = self._folder.store(files, store) == self.listing.artifacts
        return self.listing if unchanged else Listing(self._stamp(), blobs)

    def _adopt(self, listing: Listing, scanned: dict[str, File] | None = None) -> None:
        if listing.stamp != self.listing.stamp:
            self.listing = listing
            self._ever_listed.update(listing.blobs)
            self._folder.working.listed = set(listing.blobs)
            if self._leading:
                self.publisher.publish(listing)
        self._scanned = self._folder.scan() if scanned is None else scanned


def _in_use(files: dict[str, File]) -> set[str]:
    """Working files that this worker reads and writes for itself, such as a mapped cache."""
    working = {file.inode: name for name, file in files.items() if name.startswith(WORKING)}
    return {working[inode] for inode in open_to_read_and_write(working)} if working else set()


def _is_log(file: File, inherited: Blob) -> bool:
    """Whether one begins with the other, as when a script has opened it and written a header."""
    with Path(file.path).open("rb") as source:
        pairs = ((chunk, source.read(len(chunk))) for chunk in inherited.read())
        return all(old.startswith(new) for old, new in pairs)
