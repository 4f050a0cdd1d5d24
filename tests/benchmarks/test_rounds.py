"""The simulation of a large job's rounds."""

import subprocess
import sys
from pathlib import Path


def test_a_steps_hops_grow_with_the_logarithm_of_the_workers():
    command = [sys.executable, "-m", "benchmarks.rounds", "8", "64"]
    lines = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).splitlines()
    assert [line.split()[-4] for line in lines if "a step" in line] == ["6", "12"]
