"""A job's uploaded code, on a node."""

import hashlib
import io
import os
import re
import socket
import zipfile
from pathlib import Path

from surefoot.checkpoints import catalog
from surefoot.jobs.left_out import LeftOut
from surefoot.jobs.spec import JobSpec
from surefoot.protocol.reports import Launch
from surefoot.storage import NotShared, Storage, StorageOutage

_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_THE_PROJECT = re.compile(r"(?:(?:-e|--editable)[ =]*)?\./?(?:\[.*\])?")


class Code:
    def __init__(self, archive: bytes) -> None:
        self._zip = zipfile.ZipFile(io.BytesIO(archive))
        self.left_out = LeftOut.from_comment(self._zip.comment)

    @classmethod
    def fetch(cls, launch: Launch) -> "Code":
        storage = Storage(launch.storage_url)
        try:
            return cls(catalog.inputs_of(storage, launch.job_id).read(catalog.CODE))
        except FileNotFoundError:
            raise NotShared(
                f"The node {socket.gethostname()}", storage.job(launch.job_id).url
            ) from None
        except Exception as error:
            raise StorageOutage(error) from error

    def read(self, path: str) -> bytes | None:
        return self._zip.read(path) if path in self._zip.NameToInfo else None

    def mentions(self, text: str) -> bool:
        """In any of its Python or YAML files."""
        names = (it for it in self._zip.namelist() if it.endswith((".py", ".yaml", ".yml")))
        return any(text.encode() in self._zip.read(name) for name in names)

    def digest(self) -> str:
        """Of the files' names and bytes."""
        digest = hashlib.sha256()
        for name in sorted(self._zip.namelist()):
            digest.update(f"{name}\0".encode() + hashlib.sha256(self._zip.read(name)).digest())
        return digest.hexdigest()

    def unpack(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for member in self._zip.infolist():
            path = Path(self._zip.extract(member, folder))
            if member.external_attr >> 16 & 0o100:
                path.chmod(0o755)


def enter(spec: JobSpec, folder: Path) -> list[str]:
    """Make it the current folder, and return where the script and its children find modules.

    Those are the spec's PYTHONPATH, and then a project's packages, as if it were installed.
    """
    os.chdir(folder := folder.resolve())
    paths = [folder / entry for entry in spec.env.get("PYTHONPATH", "").split(os.pathsep) if entry]
    installed = any(map(_THE_PROJECT.fullmatch, spec.pip))
    if not installed and any((folder / name).is_file() for name in _PROJECT_FILES):
        paths += [path for path in (folder / "src", folder) if path.is_dir()]
    found = list(map(os.path.normpath, paths))
    inherited = [] if "PYTHONPATH" in spec.env else [os.environ.get("PYTHONPATH", "")]
    if found:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*found, *inherited]))
    return found
