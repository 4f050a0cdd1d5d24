"""The folder where a local server keeps its files, and where its clients look for it."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

DEFAULT_HOME = Path("~/.surefoot")
URL_FILE = "url"
TOKEN_FILE = "token"
CLUSTER_TOKEN_FILE = "cluster-token"  # Ray's, for `surefoot node`


def find_home() -> Path:
    return Path(os.environ.get("SUREFOOT_HOME") or DEFAULT_HOME).expanduser()


def make_private(folder: Path) -> None:
    """Make a folder, or close one that is there, to all but its owner."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_mode & 0o077:
        folder.chmod(0o700)


def write_url(home: Path, url: str) -> None:
    """Tell this machine's clients where the server listens."""
    _draft(home, url).replace(home / URL_FILE)


def lasting_secret(path: Path) -> str:
    """The secret in a file that only its owner can read. The first caller makes it."""
    if not path.exists():
        draft = _draft(path.parent, secrets.token_hex(32))
        with suppress(FileExistsError):  # of processes that start together, one wins
            path.hardlink_to(draft)
        draft.unlink()
    secret = path.read_text().strip()
    if not secret:
        raise ValueError(f"{path} is empty; delete it to have a new one made")
    return secret


def _draft(folder: Path, line: str) -> Path:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:  # made with mode 0600
        file.write(f"{line}\n")
        file.flush()
        os.fsync(file.fileno())
    return Path(file.name)
