"""Skips a test that lacks something outside Python. In CI nothing may be missing."""

import os
import shutil
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / ".tools"


def need(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")
    return found


def program(name, setup, *folders):
    """Looks in `folders`, then where `.ci/setup/SETUP.sh` installs, then on the PATH."""
    path = os.pathsep.join(map(str, [*folders, TOOLS / setup / "bin", os.environ["PATH"]]))
    return need(shutil.which(name, path=path), f"{name}, which .ci/setup/{setup}.sh installs")
