"""Peak memory for each worker, time for each step, and the stall after a kill."""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import zipfile
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from surefoot.checkpoints import catalog
from surefoot.interfaces import socket_settings
from surefoot.jobs.spec import JobSpec
from surefoot.local_runner.runner import LocalRunner
from surefoot.protocol.reports import Launch
from surefoot.storage import Storage

SCRIPT = Path(__file__).with_name("train.py")
Log = list[dict[str, Any]]
# By name: the system, the spec's `shard`, and the peer that it is compared with.
SYSTEMS: dict[str, tuple[str, Any, str | None]] = {
    "Unsharded": ("surefoot", None, None),
    "FSDP2": ("fsdp2", None, None),
    "full, 1 copy": ("surefoot", {"level": "full", "copies": 1}, "FSDP2"),
    "full, 2 copies": ("surefoot", "full", "FSDP2"),
    "ZeRO": ("zero", None, None),
    "optimizer, 1 copy": ("surefoot", {"level": "optimizer", "copies": 1}, "ZeRO"),
    "optimizer, 2 copies": ("surefoot", "optimizer", "ZeRO"),
}
_KILLED = "FSDP2", "full, 2 copies"  # in one more step, after those that are timed


def train(name: str, root: Path, plan: dict[str, Any]) -> Log:
    system, shard, _ = SYSTEMS[name]
    with tempfile.TemporaryDirectory(dir=root) as temporary:
        (folder := Path(temporary)).joinpath("plan.json").write_text(json.dumps(plan))
        if system == "surefoot":
            _run_job(folder, plan, shard)
        else:
            options = ["--standalone", "--local-addr=127.0.0.1", "--max-restarts=1"]
            options += [f"--nproc-per-node={plan['workers']}"]
            env = {**socket_settings("127.0.0.1"), **os.environ, "OMP_NUM_THREADS": "1"}
            env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # or a restart finds the old addresses
            command = [
                sys.executable,
                "-m",
                "torch.distributed.run",
                *options,
                SCRIPT,
                system,
                folder,
            ]
            if (ran := subprocess.run(command, env=env, capture_output=True, text=True)).returncode:
                raise SystemExit(f"{name} failed:\n{ran.stderr[-4000:]}")
        return [json.loads(line) for line in (folder / "log").read_text().splitlines()]


def _run_job(folder: Path, plan: dict[str, Any], shard: Any) -> None:
    job = Storage(str(folder)).job("job")
    with job.create(catalog.CODE) as file, zipfile.ZipFile(file, "w") as code:
        code.write(SCRIPT, SCRIPT.name)
    spec = {"entrypoint": f"train.py surefoot {folder}", "workers": plan["workers"], "shard": shard}
    spec |= {"resources": {"cpu": 1, "gpu": 0}, "checkpoint": {"every": None}}
    launch = Launch("job", 1, JobSpec.model_validate(spec), str(folder), str(folder / "cache"))
    with LocalRunner(launch, plan["workers"]) as runner:
        report = runner.until(lambda report: (report.step or 0) >= plan["steps"])
    if report.phase == "failed":
        raise SystemExit(f"Surefoot failed: {report.error}")


def ends(log: Log) -> dict[int, float]:
    """When each step had ended on all workers."""
    return {line["step"]: line["time"] for line in log if "step" in line}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharding", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="in which the systems take turns")
    parser.add_argument("--quick", action="store_true", help="a tiny model, to see that it works")
    parser.add_argument("--systems", nargs="*", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--steps", type=int, default=8, help="of which the first is not timed")
    options = parser.parse_args()
    plan = {"width": 592, "workers": 6, "steps": options.steps, "kill_at": None}  # 101 M parameters
    plan |= {"width": 16, "workers": 3} if options.quick else {}
    seconds, peaks, stalls, losses = defaultdict(list), defaultdict(list), defaultdict(list), {}
    with tempfile.TemporaryDirectory(prefix="surefoot-bench-") as temporary:
        (root := Path(temporary)).joinpath("plan.json").write_text(json.dumps(plan))
        subprocess.run([sys.executable, SCRIPT, "weights", root], check=True)
        for name in options.systems * options.rounds:
            last = options.steps
            log = train(
                name, root, plan | ({"kill_at": last, "steps": last + 1} if name in _KILLED else {})
            )
            if name in _KILLED:
                stalls[name].append(
                    ends(log)[last] - next(it["time"] for it in log if "killed" in it)
                )
            log = [line for line in log if line.get("step", last) < last]
            seconds[name] += [after - before for before, after in pairwise(ends(log).values())]
            peaks[name].append(max(line["peak"] for line in log))
            losses[name] = log[-1]["loss"]
            print(f"{name}: {median(seconds[name]):.2f} s, {peaks[name][-1] >> 20} MiB", flush=True)
        if not all(math.isclose(it, min(losses.values()), rel_tol=1e-3) for it in losses.values()):
            raise SystemExit(f"The systems' last losses differ: {losses}")
        print("| | s per step | of the peer's | peak MiB | of the peer's | of unsharded |")
        print("| --- " * 6 + "|")
        for name in options.systems:
            own, peer = (median(seconds[name]), median(peaks[name])), SYSTEMS[name][2]
            of_peer = [""] * 2
            if peer in seconds:
                of_peer = [
                    f"{own[0] / median(seconds[peer]):.2f}",
                    f"{own[1] / median(peaks[peer]):.2f}",
                ]
            whole = f"{own[1] / median(peaks['Unsharded']):.2f}" if "Unsharded" in seconds else ""
            cells = name, f"{own[0]:.2f}", of_peer[0], f"{own[1] / 2**20:.0f}", of_peer[1], whole
            print(f"| {' | '.join(cells)} |")
        for name, stall in ((name, median(it)) for name, it in stalls.items()):
            steps = stall / median(seconds[name])
            print(f"{name}: {stall:.1f} s from a kill to a new step, or {steps:.1f} steps")


if __name__ == "__main__":
    main()
