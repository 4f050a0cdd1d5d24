"""The lists of files that were last read. A download of many files asks for one once per file."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

from surefoot.checkpoints import catalog
from surefoot.storage import Storage

T = TypeVar("T")

_KEPT = 16


class Listings:
    def __init__(self) -> None:
        self._kept = OrderedDict[tuple[str, str], tuple[str, Any]]()
        self._lock = threading.Lock()

    def artifacts(self, job: Storage, *, afresh: bool = False) -> catalog.Artifacts:
        try:
            return self._read(job, catalog.LISTING, lambda: catalog.list_artifacts(job), afresh)
        except FileNotFoundError:
            return {}

    def manifest(self, job: Storage, name: str) -> catalog.Manifest | None:
        if name not in job.names("checkpoints"):  # so a request's text never reaches the storage
            return None
        folder = f"checkpoints/{name}"
        try:
            path = f"{folder}/manifest.json"
            return self._read(job, path, lambda: catalog.read_manifest(job, folder), afresh=False)
        except (FileNotFoundError, NotADirectoryError, catalog.InvalidCheckpoint):
            return None

    def _read(self, job: Storage, path: str, read: Callable[[], T], afresh: bool) -> T:
        key, version = (job.url, path), job.version(path)
        kept = self._kept.get(key)
        if afresh or kept is None or kept[0] != version:
            kept = version, read()
        with self._lock:
            self._kept[key] = kept
            self._kept.move_to_end(key)
            if len(self._kept) > _KEPT:
                self._kept.popitem(last=False)
        return kept[1]
