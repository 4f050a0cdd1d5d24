"""Where a script's files are kept from: `run.output_dir`, and its changes to the working folder."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from rich.filesize import decimal

from surefoot.checkpoints.catalog import WORKING
from surefoot.jobs.credentials import has_credentials_name
from surefoot.workers.open_files import Buffers
from surefoot.workers.synced_folder import File, SyncedFolder, files_in
from surefoot.workers.time_budget import TimeBudget

LIMIT = 10_000, 64 * 10**9  # files and bytes
# Every worker runs the script's set-up, so what is larger there is taken for a download.
SETUP_LIMIT = 1000, 64 * 10**6
_SCRATCH = re.compile(r"\..*|__pycache__|wandb|tmp|(.*[_-])?cache")
_CHEAP = 0.02  # seconds for a scan


class ScriptFolders(SyncedFolder):
    def __init__(self, output: Path, working: Path, warn: Callable[[str], None]) -> None:
        super().__init__(output)
        self.working = WorkingFolder(working, warn)
        self._buffers = Buffers()

    def path_of(self, name: str) -> Path:
        return self.working.path_of(name) if name.startswith(WORKING) else self.path / name

    def scan(self, quick: bool = False) -> dict[str, File]:
        files = super().scan() | self.working.scan(quick)
        if files and self._buffers.flush({file.inode for file in files.values()}):
            return super().scan() | self.working.scan(quick)
        return files


class WorkingFolder(SyncedFolder):
    """Holds what has changed there since `unpacked_at`, or else now. Names begin with `WORKING`."""

    def __init__(
        self, path: Path, warn: Callable[[str], None], unpacked_at: float = math.inf
    ) -> None:
        super().__init__(path)
        self.limit = SETUP_LIMIT
        self.listed: set[str] = set()  # these stay, whatever the limit
        self._warn = warn
        # The uploaded code, and later the downloads.
        self._given = {n: it for n, it in self._walk().items() if it.changed <= unpacked_at}
        self._changed: dict[str, File] = {}
        self._left_out: dict[str, File] = {}
        self._warned: set[str] = set()
        self._seconds, self._budget = 0.0, TimeBudget()

    def path_of(self, name: str) -> Path:
        return self.path / name.removeprefix(WORKING)

    def end_setup(self) -> None:
        if self.limit == SETUP_LIMIT:
            self.scan()
            self._given |= self._left_out
            self.limit = LIMIT

    def scan(self, quick: bool = False) -> dict[str, File]:
        """With `quick`, a folder of very many files is looked at only now and then."""
        if not (quick and self._seconds > _CHEAP and self._budget.delay):
            started = time.monotonic()
            with self._budget.spending():
                changed = self.written()
            self._changed, self._seconds = self._within_limit(changed), time.monotonic() - started
        return dict(self._changed)

    def written(self) -> dict[str, File]:
        """Those that the script has made or changed, whatever the limit."""
        return {name: file for name, file in self._walk().items() if file != self._given.get(name)}

    def _walk(self) -> dict[str, File]:
        found = files_in(self.path, _is_kept)
        return {WORKING + name: file for name, file in found.items()}

    def _within_limit(self, changed: dict[str, File]) -> dict[str, File]:
        """Whole files and folders at the top are left out, the largest first."""
        tops = defaultdict[str, dict[str, File]](dict)
        for name, file in changed.items():
            tops[name.removeprefix(WORKING).partition("/")[0]][name] = file
        most_files, most_bytes = self.limit
        sizes = {top: sum(file.size for file in files.values()) for top, files in tops.items()}
        kept, self._left_out, size = dict[str, File](), {}, 0
        for top in sorted(tops, key=lambda it: len(tops[it]) / most_files + sizes[it] / most_bytes):
            if len(kept) + len(tops[top]) <= most_files and size + sizes[top] <= most_bytes:
                kept.update(tops[top])
                size += sizes[top]
                continue
            kept.update({name: file for name, file in tops[top].items() if name in self.listed})
            self._left_out.update(
                {n: file for n, file in tops[top].items() if n not in self.listed}
            )
            if top not in self._warned and self.limit == LIMIT:
                self._warned.add(top)
                self._warn(
                    f"{top} in the working folder is not kept: that would be more than "
                    f"{most_files:,} files or {decimal(most_bytes)} there. Write it to "
                    "run.output_dir or SUREFOOT_CHECKPOINT_DIR, which have no limit."
                )
        return kept


def _is_kept(name: str) -> bool:
    return not (_SCRATCH.fullmatch(name) or has_credentials_name(name))
