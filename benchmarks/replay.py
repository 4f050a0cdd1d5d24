"""What a worker pays to join a script that has run many loops, and what that script stores.

    python benchmarks/replay.py [ROUND ...]

Each round makes 1 MB of rollouts with `run.once`, and trains on them in a loop of its own. The time
is from asking for a second worker until it has trained a step: the median of five workers.
"""

import io
import statistics
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from surefoot.checkpoints import catalog
from surefoot.jobs.spec import JobSpec
from surefoot.local_runner.runner import LocalRunner
from surefoot.protocol.reports import Launch
from surefoot.storage import Storage

STEPS = 8  # of a round
JOINS = 5
SCRIPT = f"""
import torch, surefoot
run = surefoot.init()
policy = torch.nn.Sequential(torch.nn.Linear(60, 64), torch.nn.Tanh(), torch.nn.Linear(64, 4))
opt = torch.optim.Adam(policy.parameters())
run.track(policy=policy, opt=opt)

@torch.no_grad()
def play():
    seen = torch.randn(4096, 60)
    return seen, policy(seen).tanh()

rewards = []
while True:
    rollouts = torch.utils.data.TensorDataset(*run.once(play))
    rewards.append(rollouts.tensors[1].mean().item())
    for step in run.steps(rollouts, batch_size=512, micro_batch_size=256, max_steps={STEPS}):
        opt.zero_grad()
        step.backward(lambda batch: (policy(batch[0]) - batch[1]).square().mean())
        opt.step()
"""


def join_seconds(runner: LocalRunner, step: int) -> float:
    runner.run_to(step)
    started = time.monotonic()
    runner.resize(2)
    report = runner.run_to(step + 1)
    seconds = time.monotonic() - started
    assert len(report.workers) == 2, report
    runner.resize(1)
    runner.run_to(step + 2)
    return seconds


def main() -> None:
    rounds = [int(it) for it in sys.argv[1:]] or [10, 100, 1000]
    joins = {at: [(at + n) * STEPS + 3 for n in range(JOINS)] for at in rounds}
    stops = tuple(step + more for steps in joins.values() for step in steps for more in (0, 1, 2))
    spec = {
        "entrypoint": "train.py",
        "workers": {"min": 1, "max": 2},
        "resources": {"cpu": 1, "gpu": 0},
    }
    with tempfile.TemporaryDirectory() as folder:
        with zipfile.ZipFile(archive := io.BytesIO(), "w") as code:
            code.writestr("train.py", SCRIPT)
        Storage(folder).job("it").write(catalog.CODE, archive.getvalue())
        launch = Launch("it", 1, JobSpec.model_validate(spec), folder, folder, {}, {}, stops)
        print("| Round | To join | Stored |\n| --- | --- | --- |")
        with LocalRunner(launch, 1) as runner:
            for at, steps in joins.items():
                seconds = statistics.median(join_seconds(runner, step) for step in steps)
                stored = sum(it.stat().st_size for it in Path(folder).rglob("*") if it.is_file())
                print(f"| {at:,} | {seconds:.2f} s | {stored / 1e6:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
