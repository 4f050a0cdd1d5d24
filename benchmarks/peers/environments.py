"""The peers' own environments, under .tools/. Each sees this one's packages behind its own."""

import site
import subprocess
import sys
import venv
from importlib.metadata import version
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[2] / ".tools"
REQUIREMENTS = {
    "ray-train": [f"ray[train]=={version('ray')}"],
    "torchft": ["torchft==0.2.0", "opentelemetry-sdk==1.39.1"],  # it fails with later ones
}


def python_of(peer: str) -> Path:
    """Installs the peer on first use."""
    folder, wanted = TOOLS / peer, [*REQUIREMENTS[peer], f"torch=={version('torch')}"]
    python, record = folder / "bin" / "python", folder / "installed"
    if not record.exists() or record.read_text().splitlines() != [sys.prefix, *wanted]:
        print(f"Installing {peer} in {folder}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True)
        (packages,) = folder.glob("lib/python*/site-packages")
        lines = (f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
        (packages / "outer.pth").write_text("".join(lines))
        install = [python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", *wanted]
        subprocess.run(install, check=True)
        record.write_text("\n".join([sys.prefix, *wanted]))
    return python
