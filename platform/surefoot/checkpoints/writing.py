"""Writes a job's snapshots as files, so that a tensor that has not changed is stored once."""

import json
import posixpath
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from torch import Tensor

from surefoot.checkpoints import catalog
from surefoot.checkpoints.catalog import STATE, CheckpointFile, Content
from surefoot.checkpoints.codec import save_tensors
from surefoot.checkpoints.snapshot import TABLE, Snapshot, files_within
from surefoot.storage import Storage

ALONE_FROM = 1 << 20  # bytes: such a tensor has a file to itself, under the key `ALONE`
# Bounds the extra memory that reading takes, and how long one call holds the interpreter.
PACKED_BYTES = 64 << 20
# Less is not worth having one damaged file spoil several checkpoints.
SHARED_FROM = 64 << 10
ALONE = "0"

Files = dict[str, CheckpointFile]
Slice = Mapping[int, Mapping[str, Tensor]]  # one worker's files, by their numbers
Place = tuple[CheckpointFile, str]  # a tensor's file, and its key there


@dataclass
class _Stored:
    """What one checkpoint holds. A tensor's digest is the SHA-256 of a file with it alone."""

    places: dict[str, Place] = field(default_factory=dict)  # by digest
    fixed: dict[str, Files] = field(default_factory=dict)  # by folder


class SnapshotWriter:
    """It lists only files that the checkpoint before lists, which are never pruned meanwhile."""

    def __init__(self, job: Storage, write: Callable[[str, Content], object]) -> None:
        self._job = job
        self._write = write
        self._before: _Stored | None = None
        self._now = _Stored()
        self._name = ""
        self._present: set[str] = set()
        self._checked: set[CheckpointFile] = set()  # written here, or read back

    def write(self, name: str, state: Snapshot, fixed: Mapping[str, Snapshot | None]) -> Files:
        """What is in `fixed`, by folder within the checkpoint, never changes.

        So it may be None, and is then listed if the checkpoint before has it.
        """
        self._before = before = self._before or self._read_newest()
        self._name, self._now = name, _Stored()
        self._present = set(self._job.names(catalog.SHARED))
        files: Files = {}
        for folder, snapshot in fixed.items():
            own = before.fixed.get(folder, {})
            if not (own and all(map(self._usable, own.values()))):
                own = self._write_snapshot(folder, snapshot, fixed=True) if snapshot else {}
            if not (snapshot and snapshot.sliced_files):  # or the others' files are not known here
                self._now.fixed[folder] = own
            files |= own
        files |= self._write_snapshot("", state, fixed=False)
        self._before = self._now
        self._checked &= set(files.values())
        return files

    def write_slice(self, name: str, contents: Slice) -> Files:
        """A writer that is used for this has no other use."""
        known = self._before.places if self._before else {}
        self._name, self._present = name, set(self._job.names(catalog.SHARED))
        files: Files = {}
        for number, tensors in contents.items():
            content, path = Content(save_tensors(tensors)), file_name("", number)
            place = known.get(content.file.sha256)
            reusable = place is not None and self._usable(place[0])
            files[path] = place[0] if place and reusable else self._write_file(path, content, True)
        self._before = _Stored({file.sha256: (file, ALONE) for file in files.values()})
        self._checked &= set(files.values())
        return files

    def _read_newest(self) -> _Stored:
        """What another worker, or an earlier attempt, has left."""
        found, job = _Stored(), self._job
        if (manifest := catalog.newest_resumable(job)) is None:
            return found
        for name, state in manifest.files.items():
            folder, last = posixpath.split(name)
            if last != STATE:
                continue
            files = files_within(manifest, folder)
            if state.shared:
                found.fixed[folder] = files
                continue
            _, *numbered = files.values()
            with suppress(catalog.InvalidCheckpoint):
                parts = json.loads(catalog.read_file(job, f"{manifest.folder}/{name}", state))
                for number, key in parts.get(TABLE, ()):
                    file = numbered[number]
                    found.places[file.sha256 if key == ALONE else key] = file, key
        return found

    def _usable(self, file: CheckpointFile) -> bool:
        """A file from another writer is read once, as it may be why a checkpoint was invalid."""
        if file.shared not in self._present:
            return False
        if file not in self._checked:
            try:
                catalog.read_file(self._job, file.location("", ""), file)
            except catalog.InvalidCheckpoint:
                self._present.remove(file.shared)
                return False
            self._checked.add(file)
        return True

    def _write_snapshot(self, folder: str, snapshot: Snapshot, fixed: bool) -> Files:
        assert self._before is not None
        own = {n: it for n, it in enumerate(snapshot.tensors) if n not in snapshot.sliced}
        alone = {n: Content(save_tensors({ALONE: tensor})) for n, tensor in own.items()}
        by_digest = {alone[n].file.sha256: (tensor, alone[n]) for n, tensor in own.items()}
        known = self._before.places | self._now.places
        places = self._reusable({it: by_digest[it][1] for it in by_digest if it in known}, known)
        reused, first = dict.fromkeys(file for file, _ in places.values()), snapshot.sliced_files
        numbers = {file: number for number, file in enumerate(reused, first)}

        def add(content: Content, keys: dict[str, str]) -> None:
            shared = fixed or content.file.size >= SHARED_FROM
            file = self._write_file(file_name(folder, first + len(numbers)), content, shared)
            numbers.setdefault(file, first + len(numbers))
            places.update({digest: (file, key) for digest, key in keys.items()})

        small: dict[bool, dict[str, Tensor]] = {True: {}, False: {}}
        for digest, (tensor, content) in by_digest.items():
            if digest not in places and tensor.nbytes >= ALONE_FROM:
                add(content, {digest: ALONE})
            elif digest not in places:
                small[digest in known][digest] = tensor
        if sum(tensor.nbytes for tensor in small[True].values()) < SHARED_FROM:
            small[False] |= small.pop(True)
        for tensors in small.values():  # those that have not changed go apart, to stay
            for packed in _packs(tensors):
                add(Content(save_tensors(packed)), {digest: digest for digest in packed})
        self._now.places |= places

        rows = dict(snapshot.sliced)
        for n, content in alone.items():
            file, key = places[content.file.sha256]
            rows[n] = numbers[file], key
        table = [rows[n] for n in sorted(rows)]
        text = json.dumps(snapshot.parts | {TABLE: table}, allow_nan=False)
        path = posixpath.join(folder, STATE)
        state = self._write_file(path, Content([memoryview(text.encode())]), fixed)
        return {path: state} | {file_name(folder, number): file for file, number in numbers.items()}

    def _reusable(self, wanted: dict[str, Content], known: dict[str, Place]) -> dict[str, Place]:
        """A file is listed again if at least half of it is still needed."""
        needed = Counter[CheckpointFile]()
        for digest, content in wanted.items():
            needed[known[digest][0]] += content.file.size
        files = {file for file, size in needed.items() if 2 * size >= file.size}
        usable = {file for file in files if file.size >= SHARED_FROM and self._usable(file)}
        return {digest: known[digest] for digest in wanted if known[digest][0] in usable}

    def _write_file(self, path: str, content: Content, shared: bool) -> CheckpointFile:
        file = content.file
        if shared:
            name = f"{self._name}-{file.sha256[:20]}"
            file = file.model_copy(update={"shared": name})
            self._present.add(name)
        self._write(file.location(f"checkpoints/{self._name}", path), content)
        self._checked.add(file)
        return file


def file_name(folder: str, number: int) -> str:
    return posixpath.join(folder, f"tensors-{number:05}.safetensors")


def _packs(tensors: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    packed, size = {}, 0
    for digest, tensor in tensors.items():
        packed[digest], size = tensor, size + tensor.nbytes
        if size >= PACKED_BYTES:
            yield packed
            packed, size = {}, 0
    if packed:
        yield packed
