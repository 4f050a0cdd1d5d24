"""The packages under `pip`, in an environment that sees this one's packages behind its own.

Ray's own `pip` option copies the whole virtual environment, torch and all, for each list of
requirements, and copies it thrice before it reports a bad one.
"""

import hashlib
import json
import os
import re
import site
import subprocess
import sys
import venv
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

_LAST_LINES = 60


class NotInstalled(Exception):
    """The message is pip's last lines."""

    @property
    def cause(self) -> str:
        lines = str(self).splitlines()
        errors = [line.partition(":")[2] for line in lines if line.lower().startswith("error:")]
        return next(iter(errors or lines[-1:]), "").strip()


def install(root: Path, requirements: Sequence[str], env: Mapping[str, str]) -> Path:
    """Returns the environment's Python. One that was made before, under `root`, is used again."""
    lines = list(requirements)
    # Unless torch itself is asked for, no package may replace the build that fits this machine.
    if not any(re.match(r"\s*torch(?![\w.-])", line, re.IGNORECASE) for line in lines):
        lines.append(f"torch=={version('torch').partition('+')[0]}")
    outer = [*[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE), *site.getsitepackages()]
    present = sorted(str(path) for folder in outer for path in Path(folder).glob("*.dist-info"))
    sources = sorted(item for item in env.items() if item[0].startswith("PIP_"))
    key = json.dumps([lines, sources, sys.version, present]).encode()
    folder = root / hashlib.sha256(key).hexdigest()[:16]
    python, complete = folder / "bin" / "python", folder / "complete"
    with FileLock(folder.with_suffix(".lock")):
        if not complete.exists():
            venv.create(folder, clear=True, symlinks=True)
            (packages,) = folder.glob("lib/python*/site-packages")
            behind = "".join(f"import site; site.addsitedir({path!r})\n" for path in outer)
            (packages / "outer.pth").write_text(behind)
            (folder / "requirements.txt").write_text("\n".join(lines), encoding="utf-8")
            _run_pip(python, folder, env)
            complete.touch()
    return python


def _run_pip(python: Path, folder: Path, env: Mapping[str, str]) -> None:
    options = ["--no-input", "--disable-pip-version-check", "--no-warn-conflicts"]
    result = subprocess.run(
        [python, "-m", "pip", "install", *options, "--requirement", "requirements.txt"],
        cwd=folder,
        env={**os.environ, **env},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if result.returncode:
        lines = result.stdout.splitlines()
        lines = [line for line in lines if not line.startswith("Requirement already satisfied")]
        raise NotInstalled("\n".join(lines[-_LAST_LINES:]))
