"""`make test-gpu` must run on a machine that has only the packages that docs/gpus.md lists."""

import os
import re
import subprocess
import sys
import tomllib

from tests.support.examples import ROOT

MODULES = {"nvidia-ml-py": "pynvml", "pyyaml": "yaml"}


def test_its_core_runs_without_ray_and_the_servers_packages(tmp_path):
    listed = re.search(r"pip install (.*pytest.*)", (ROOT / "docs/gpus.md").read_text())[1].split()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    others = {re.match(r"[\w-]+", line)[0] for line in project["dependencies"]} - set(listed)
    assert "ray" in others
    for name in others - {"jinja2"}:  # which comes with torch
        module = MODULES.get(name, name.replace("-", "_"))
        (tmp_path / f"{module}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "no:schemathesis",
        "tests/gpu",
        "-k",
        "calm_digest",
    ]
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    ran = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert "1 passed, 2 skipped" in ran.stdout, ran.stdout + ran.stderr
