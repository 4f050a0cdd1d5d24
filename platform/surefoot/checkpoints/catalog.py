"""A job's checkpoints and artifacts as files in its storage folder.

code.zip                          the uploaded code
inputs                            in a trial, in place of code.zip and start/: the folder with those
checkpoints/NAME/manifest.json    written last: without it there is no checkpoint
checkpoints/NAME/...              the files that the manifest lists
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

from pydantic import BaseModel, TypeAdapter, ValidationError

from surefoot.storage import Storage

FORMAT = 1
CODE = "code.zip"
START = "start"
INPUTS = "inputs"
PACKAGES = "packages.json"
METRICS = "metrics.json"  # in a checkpoint: the points that the database may lack
# Workers name checkpoints and blobs ATTEMPT-GENERATION-SERIAL.
_WORKERS_NAME = re.compile(r"(\d{5,})-\d+-\d+")
_ATTEMPT_FILE = re.compile(r"(\d+)")


class InvalidCheckpoint(ValueError):
    """A checkpoint's files are missing or damaged."""


class StoredFile(BaseModel, frozen=True):
    size: int
    sha256: str


class Artifact(StoredFile, frozen=True):
    blob: str

    @property
    def location(self) -> str:
        return f"blobs/{self.blob}"


Artifacts = dict[str, Artifact]  # by path within `run.output_dir`
ARTIFACTS = TypeAdapter(Artifacts)


class Manifest(BaseModel, frozen=True):
    format: int = FORMAT
    name: str  # names sort from oldest to newest
    step: int  # steps finished
    created: float
    reason: str
    objects: list[str]  # the names given to `run.track`
    files: dict[str, StoredFile]
    artifacts: Artifacts

    @property
    def folder(self) -> str:
        return f"checkpoints/{self.name}"

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())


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
    files = [*job.names("checkpoints"), *job.names("blobs")]
    matches = [*map(_ATTEMPT_FILE.match, marks), *map(_WORKERS_NAME.match, files)]
    return max((int(match[1]) for match in matches if match), default=0)


def write_file(job: Storage, path: str, data: bytes | Sequence[memoryview]) -> StoredFile:
    """`data` may come in pieces."""
    pieces, digest = [memoryview(data)] if isinstance(data, bytes) else data, hashlib.sha256()
    with job.create(path) as file:
        for piece in pieces:
            digest.update(piece)
            file.write(piece)
    return StoredFile(size=sum(map(len, pieces)), sha256=digest.hexdigest())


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
        if body["format"] != FORMAT:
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


def copy_start(source: Storage, target: Storage, *, with_artifacts: bool) -> Manifest:
    """Copy one job's newest valid checkpoint in as the start of another."""
    problems = []
    for manifest in list_checkpoints(source):
        # Under their old names, the new job's workers would write over them. No attempt is 0.
        artifacts = {
            path: artifact.model_copy(update={"blob": f"00000-0000000-{number:09}"})
            for number, (path, artifact) in enumerate(manifest.artifacts.items())
            if with_artifacts
        }
        try:
            for name, file in manifest.files.items():
                target.write(
                    f"{START}/{name}", read_file(source, f"{manifest.folder}/{name}", file)
                )
            for path, artifact in artifacts.items():
                source.copy_to(manifest.artifacts[path].location, target, artifact.location)
        except (InvalidCheckpoint, FileNotFoundError) as problem:
            problems.append(str(problem))
            continue
        manifest = manifest.model_copy(update={"artifacts": artifacts})
        write_manifest(target, START, manifest)
        return manifest
    raise InvalidCheckpoint("; ".join(problems) or "it has no checkpoint")


def write_artifacts(job: Storage, artifacts: Artifacts) -> None:
    job.write("artifacts.json", ARTIFACTS.dump_json(artifacts))


def list_artifacts(job: Storage) -> Artifacts:
    try:
        return ARTIFACTS.validate_json(job.read("artifacts.json"))
    except FileNotFoundError:
        return {}
