"""A job's checkpoints and artifacts as files in its storage folder.

code.zip                          the uploaded code
inputs                            in a trial, in place of code.zip and start/: the folder with those
checkpoints/NAME/manifest.json    written last: without it there is no checkpoint
checkpoints/NAME/...              the files that the manifest lists, unless they are in shared/
shared/NAME-HASH                  files that later checkpoints may list too; NAME is the first's
spot_checks/NAME                  what the step after that checkpoint computed first
best.json                         which checkpoint `keep_best` keeps, and its metric
attempts/NUMBER                   one for each supervisor; only the highest may commit
attempts/NUMBER-TOKEN             a supervisor's claim to its number, written before that
start/                            the checkpoint copied in for `start_from`, laid out likewise
packages.json                     the versions that the requirements under `pip` came to
artifacts.json                    the newest published contents of `run.output_dir`
blobs/                            those files' bytes, which checkpoints share
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from pydantic import BaseModel, TypeAdapter, ValidationError

from surefoot.storage import Storage

FORMAT = 2
BEST = "best.json"
CODE = "code.zip"
START = "start"
FINAL = "final"  # within that
INPUTS = "inputs"
LISTING = "artifacts.json"
PACKAGES = "packages.json"
SHARED = "shared"
STATE = "state.json"
SPOT_CHECKS = "spot_checks"
METRICS = "metrics.json"  # in a checkpoint: the points that the database may lack
# Workers name checkpoints and blobs ATTEMPT-GENERATION-SERIAL.
_WORKERS_NAME = re.compile(r"(\d{5,})-\d+-\d+")
_ATTEMPT_FILE = re.compile(r"(\d+)")


class InvalidCheckpoint(ValueError):
    """A checkpoint's files are missing or damaged."""


class StoredFile(BaseModel, frozen=True):
    size: int
    sha256: str


class CheckpointFile(StoredFile, frozen=True):
    shared: str | None = None  # its name in shared/, if it is not in the checkpoint's own folder

    def location(self, folder: str, name: str) -> str:
        return f"{SHARED}/{self.shared}" if self.shared else f"{folder}/{name}"


class Artifact(StoredFile, frozen=True):
    blob: str
    # In the working folder: twice the call in which it appeared, plus one if after that call's end.
    since: int = -1

    @property
    def location(self) -> str:
        return f"blobs/{self.blob}"


Artifacts = dict[str, Artifact]  # by path within `run.output_dir`
WORKING = "./"  # before a path, in all but artifacts.json: it is within the working folder
_APART = "working-folder"
ARTIFACTS = TypeAdapter(Artifacts)


class Best(BaseModel, frozen=True):
    name: str  # of the checkpoint
    metric: str
    value: float


class Manifest(BaseModel, frozen=True):
    format: int = FORMAT
    name: str  # names sort from oldest to newest
    step: int  # steps finished
    created: float
    reason: str
    objects: list[str]  # the names given to `run.track`
    files: dict[str, CheckpointFile]  # by the path that a download gives each
    artifacts: Artifacts
    calls: int = 0  # of the script that have ended
    unstored: list[str] = []  # records that a replay should have, and this checkpoint lacks
    final: bool = False  # of the weights at the script's end, from which no job resumes

    @property
    def folder(self) -> str:
        return f"checkpoints/{self.name}"

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    @property
    def shared(self) -> set[str]:
        return {file.shared for file in self.files.values() if file.shared}


def inputs_of(storage: Storage, job_id: str) -> Storage:
    """The folder with a job's code, and with the checkpoint that it starts from."""
    job = storage.job(job_id)
    return job if job.exists(CODE) else storage.within(job.read(INPUTS).decode())


def is_present(job: Storage) -> bool:
    """A lost mount looks like an empty folder, which must not pass for a job's lack of files."""
    return job.exists(CODE) or job.exists(INPUTS)


def require_present(job: Storage) -> None:
    if not is_present(job):
        raise FileNotFoundError(f"the job's files are no longer at {job.url}")


def last_attempt(job: Storage, *, ignoring: str) -> int:
    """The highest attempt number in use, or 0. `ignoring` is the caller's own claim.

    Checkpoints and blobs count too, since a copy of a live storage may have missed a mark.
    """
    marks = [name for name in job.names("attempts") if not name.startswith(ignoring)]
    files = [*job.names("checkpoints"), *job.names("blobs"), *job.names(SHARED)]
    matches = [*map(_ATTEMPT_FILE.match, marks), *map(_WORKERS_NAME.match, files)]
    return max((int(match[1]) for match in matches if match), default=0)


@dataclass(frozen=True)
class Content:
    """A file's bytes, in pieces."""

    pieces: Sequence[memoryview]

    @cached_property
    def file(self) -> CheckpointFile:
        digest = hashlib.sha256()
        for piece in self.pieces:
            digest.update(piece)
        return CheckpointFile(size=sum(map(len, self.pieces)), sha256=digest.hexdigest())


def write_file(job: Storage, path: str, data: bytes | Content) -> CheckpointFile:
    content = Content([memoryview(data)]) if isinstance(data, bytes) else data
    with job.create(path) as file:
        for piece in content.pieces:
            file.write(piece)
    return content.file


def read_file(job: Storage, path: str, expected: StoredFile) -> bytes:
    try:
        data = job.read(path)
    except FileNotFoundError:
        raise InvalidCheckpoint(f"{path} is missing") from None
    if hashlib.sha256(data).hexdigest() != expected.sha256:
        raise InvalidCheckpoint(f"{path} does not match its checksum")
    return data


def _checksum(body: object) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def write_manifest(job: Storage, folder: str, manifest: Manifest) -> None:
    body = manifest.model_dump()
    job.write(f"{folder}/manifest.json", json.dumps({**body, "checksum": _checksum(body)}).encode())


def read_manifest(job: Storage, folder: str) -> Manifest:
    """Raises FileNotFoundError if the checkpoint was never committed."""
    path = f"{folder}/manifest.json"
    try:
        body = TypeAdapter(dict[str, object]).validate_json(job.read(path))
        if body.pop("checksum", None) != _checksum(body):
            raise InvalidCheckpoint(f"{path} does not match its checksum")
        if body["format"] not in (1, FORMAT):
            raise InvalidCheckpoint(f"{path} has format {body['format']}; upgrade Surefoot")
        return Manifest.model_validate(body)
    except ValidationError:
        raise InvalidCheckpoint(f"{path} is not a whole manifest") from None


def committed(job: Storage) -> Iterator[Manifest | InvalidCheckpoint]:
    """Newest first, each committed checkpoint's manifest or why that cannot be read."""
    for name in reversed(job.names("checkpoints")):
        try:
            yield read_manifest(job, f"checkpoints/{name}")
        except (FileNotFoundError, NotADirectoryError):
            continue
        except InvalidCheckpoint as problem:
            yield problem


def unfinished(job: Storage) -> list[str]:
    """The names of those that were never committed, or not yet."""
    names = job.names("checkpoints")
    return [name for name in names if not job.exists(f"checkpoints/{name}/manifest.json")]


def list_checkpoints(job: Storage) -> list[Manifest]:
    """Newest first. The files that the manifests list are not checked."""
    return [found for found in committed(job) if isinstance(found, Manifest)]


def newest_resumable(job: Storage) -> Manifest | None:
    """It reads no older manifest, and checks no file."""
    return next((it for it in committed(job) if isinstance(it, Manifest) and not it.final), None)


def read_best(job: Storage) -> Best | None:
    try:
        return Best.model_validate_json(job.read(BEST))
    except (FileNotFoundError, ValidationError):
        return None


def write_artifacts(job: Storage, artifacts: Artifacts) -> None:
    """As users see them. A working file whose name `run.output_dir` also has goes in a folder."""
    shown = {path: it for path, it in artifacts.items() if not path.startswith(WORKING)}
    working = {p.removeprefix(WORKING): it for p, it in artifacts.items() if p not in shown}
    folders = {parent.as_posix() for path in shown for parent in PurePosixPath(path).parents}
    taken, tops = folders | shown.keys(), {path.partition("/")[0] for path in shown}
    apart = _APART
    while apart in tops:
        apart += "_"
    for path, artifact in working.items():
        clash = path in taken or any(
            it.as_posix() in artifacts for it in PurePosixPath(path).parents
        )
        shown[f"{apart}/{path}" if clash else path] = artifact
    job.write(LISTING, ARTIFACTS.dump_json(shown))


def as_published(shown: Artifacts) -> Artifacts:
    """What `write_artifacts` was given, if each working file has a `since`."""
    found = {path: it for path, it in shown.items() if it.since < 0}
    tops = {path.partition("/")[0] for path in found}
    for path in shown.keys() - found.keys():
        top, _, rest = path.partition("/")
        moved = top.rstrip("_") == _APART and rest.partition("/")[0] in tops
        found[WORKING + (rest if moved else path)] = shown[path]
    return found


def list_artifacts(job: Storage) -> Artifacts:
    try:
        return ARTIFACTS.validate_json(job.read(LISTING))
    except FileNotFoundError:
        return {}
