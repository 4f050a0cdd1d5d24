import subprocess
import sys

import pytest

SOAK = [sys.executable, "-m", "surefoot_api.cli", "soak"]


def test_an_unknown_fault_is_refused_with_the_known_ones():
    ran = subprocess.run([*SOAK, "--only", "meteor"], capture_output=True, text=True)
    assert ran.returncode == 2 and "kill_node" in ran.stdout


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("setting", ["shard=off", "shard=optimizer", "shard=full"])
def test_a_short_soak_passes(setting):
    options = ["--faults", "6", "--seed", "1", "--set", setting]
    ran = subprocess.run([*SOAK, *options], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "6 faults" in ran.stdout and "1 of 1 jobs ended with it" in ran.stdout


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.long
def test_a_short_asynchronous_soak_passes():
    faults = ["kill_centre", "kill_leader", "kill_node", "drain_node", "pause", "resize"]
    options = ["--faults", "6", "--set", "sync=async_sgd", *(f"--only={it}" for it in faults)]
    ran = subprocess.run([*SOAK, *options], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "6 faults. 1 jobs counted each sample once" in ran.stdout
