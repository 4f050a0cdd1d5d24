"""The two LoRA examples as `kind: trainer`, beside the same scripts under torchrun.

    python -m benchmarks.frameworks [--turns 4]

Both systems have two processes of one thread, and four micro-batches for each in a step. They take
turns. A hook on torch's optimisers notes each step's end, and in the end kills one process.
"""

import argparse
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from itertools import pairwise
from pathlib import Path

from surefoot.checkpoints import catalog
from surefoot.jobs.spec import JobSpec
from surefoot.local_runner.runner import LocalRunner
from surefoot.protocol.reports import Launch
from surefoot.storage import Storage
from surefoot_harness.waiting import until

EXAMPLES = Path(__file__).parents[1] / "examples"
ARGUMENTS = {"trainer_lora": ["--length=32"], "lightning_lora": ["--length=32", "--devices=2"]}
WARM_UP, TIMED = 3, 8

# One of the two processes dies as it ends its last timed step.
HOOK = f"""
import os, time
from torch.optim.optimizer import register_optimizer_step_post_hook

def note(*_):
    with open(os.environ["STEPS"], "a+") as file:
        print(os.getpid(), time.time(), file=file, flush=True)
        file.seek(0)
        pids = [int(line.split()[0]) for line in file]
    if len(set(pids)) == 2 and os.getpid() == max(pids):
        if pids.count(os.getpid()) == {WARM_UP + TIMED + 1}:
            os.kill(os.getpid(), 9)

register_optimizer_step_post_hook(note)
"""


def measured(steps: Path) -> tuple[float, float] | None:
    """The median step, and the seconds from the kill to the end of the next."""
    ends: dict[int, list[float]] = {}
    for line in steps.read_text().splitlines() if steps.exists() else ():
        ends.setdefault(int(line.split()[0]), []).append(float(line.split()[1]))
    count = WARM_UP + TIMED + 1
    if len(ends) < 2 or len(killed := ends[max([*ends][:2])]) < count:
        return None
    survivor, *newcomers = (it for it in ends.values() if it is not killed)
    if not (later := [*survivor[count:], *(it[0] for it in newcomers)]):
        return None
    step = statistics.median(b - a for a, b in pairwise(killed[WARM_UP:]))
    return step, min(later) - killed[-1]


def under_torchrun(name: str, script: str, folder: Path) -> tuple[float, float]:
    (folder / "train.py").write_text(script)
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=3"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, "train.py"]
    env = os.environ | {"STEPS": str(folder / "steps"), "OMP_NUM_THREADS": "1"}
    # With the agent's store, restarted ranks find the dead ones' addresses.
    env |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [*command, *ARGUMENTS[name]], cwd=folder, env=env, stdout=log, stderr=log
        )
    try:
        return until(lambda: measured(folder / "steps"), 300, (folder / "log").read_text)
    finally:
        process.terminate()
        process.wait()


def under_surefoot(name: str, script: str, folder: Path) -> tuple[float, float]:
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as code:
        code.writestr("train.py", script)
    Storage(str(folder)).job("job").write(catalog.CODE, archive.getvalue())
    spec = {
        "entrypoint": " ".join(["train.py", *ARGUMENTS[name]]),
        "kind": "trainer",
        "trainer": {"devices": 2},
        "workers": "1..2",
        "resources": {"cpu": 1, "gpu": 0},
        "env": {"STEPS": str(folder / "steps")},
    }
    launch = Launch(
        "job", 1, JobSpec.model_validate(spec), str(folder), str(folder), breakpoints=(0,)
    )
    with LocalRunner(launch, 2, patience=300) as runner:
        runner.run_to(0)  # so that both take part from the first step
        runner.run_to(1, unless=lambda _: True)

        def done(_: object) -> object:
            time.sleep(0.1)  # as a controller would, it leaves the cores to training
            return measured(folder / "steps")

        report = runner.until(done)
    found = measured(folder / "steps")
    assert found, report.error
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("examples", nargs="*", default=list(ARGUMENTS))
    options = parser.parse_args()
    for name in options.examples:
        script = HOOK + (EXAMPLES / name / "train.py").read_text()
        found: dict[object, list[tuple[float, float]]] = {under_surefoot: [], under_torchrun: []}
        for turn in range(options.turns):
            for system in (under_surefoot, under_torchrun)[:: -1 if turn % 2 else 1]:
                with tempfile.TemporaryDirectory() as folder:
                    found[system].append(system(name, script, Path(folder)))
                print(name, system.__name__, *found[system][-1], file=sys.stderr)
        ours, theirs = found.values()
        ratios = [own[0] / other[0] for own, other in zip(ours, theirs, strict=True)]
        error = statistics.stdev(ratios) / len(ratios) ** 0.5 if options.turns > 1 else 0
        print(f"{name}: a step takes {statistics.mean(ratios):.3f} ± {error:.3f} of torchrun's")
        for label, runs in (("Surefoot", ours), ("torchrun", theirs)):
            step, gap = map(statistics.median, zip(*runs, strict=True))
            print(f"  {label}: {step:.2f} s; after a kill, {gap:.2f} s or {gap / step:.2f} steps")


if __name__ == "__main__":
    main()
