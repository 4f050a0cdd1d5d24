import re
import subprocess
import sys
from pathlib import Path

import pytest

from surefoot_harness import hosts
from tests.support.needs import need


@pytest.mark.slow
@pytest.mark.long
def test_the_benchmark_runs_both_settings_on_hosts_with_latency():
    need(not hosts.why_not(), hosts.why_not())
    options = "--steps 30 --seeds 1 --models transformer --methods diloco:10 async_sgd:10"
    command = [sys.executable, "-m", "benchmarks.asynchronous", *options.split()]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert re.search(r"async_sgd:10: [\d.]+ of it", ran.stdout) and "% busy" in ran.stdout
    assert float(re.search(r"allreduce on 3: ([\d.]+)", ran.stdout)[1]) > 30 * 0.1  # 2 round trips
