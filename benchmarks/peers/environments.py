"""The peers' own environments, under .tools/. Each sees this one's packages behind its own."""

import io
import sys
import zipfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

from surefoot.workers import packages
from surefoot.workers.code import Code

FOLDER = Path(__file__).resolve().parents[2] / ".tools" / "peers"
REQUIREMENTS = {
    "ray-train": [f"ray[train]=={version('ray')}"],
    "torchft": ["torchft==0.2.0", "opentelemetry-sdk==1.39.1"],  # it fails with later ones
}


@cache
def python_of(peer: str) -> Path:
    """Installs the peer on first use, and again when this environment's packages have changed."""
    zipfile.ZipFile(no_code := io.BytesIO(), "w").close()
    try:
        return packages.install(FOLDER, REQUIREMENTS[peer], {}, Code(no_code.getvalue())).python
    except packages.NotInstalled as error:
        sys.exit(f"{error}\n{peer} could not be installed. Run --install with a network first.")
