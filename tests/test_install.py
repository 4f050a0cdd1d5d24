"""The demo, as someone without a checkout gets it."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.slow, pytest.mark.ray, pytest.mark.timeout(900)]


def _call(*command, **more):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **more)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_the_demo_runs_from_an_installed_copy(tmp_path, source):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    # It borrows the libraries, but not this checkout: a folder named so has its .pth files ignored.
    site = sysconfig.get_path("purelib", vars={"base": home})
    Path(site, "libraries.pth").write_text(sysconfig.get_path("purelib"))
    python, wanted = home / "bin" / "python", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        _call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
        (wanted,) = tmp_path.glob("*.whl")
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"]
    _call(python, "-m", "pip", "install", *offline, wanted)
    assert _call(python, "-c", "import surefoot; print(surefoot)", cwd=tmp_path).count(site) == 1

    said = _call(home / "bin" / "surefoot", "demo", "--steps", "500", cwd=tmp_path)
    assert "SIGKILL" in said and "0 steps redone" in said
    assert "the token is in" in said and "#token=" not in said
    assert said.endswith("The weights are identical, bit for bit.\n")
