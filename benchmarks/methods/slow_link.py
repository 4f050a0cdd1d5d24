"""Seconds until two workers on a 100 Mbit/s link reach the test loss that all-reduce ends with.

The link is the loopback device of a new network namespace, so both directions share its rate. It
needs root, `unshare` and iproute2.
"""

import os
import subprocess
import sys
from statistics import median
from typing import Any

from benchmarks.methods.jobs import FASHION, is_quick, metrics

_INSIDE = "SUREFOOT_BENCHMARK_NAMESPACE"
_SHAPING = (
    "ip link set lo mtu 9000 up",
    "tc qdisc add dev lo root tbf rate 100mbit burst 32kb latency 500ms",
)
_EVERY = 10
_METHODS: dict[str, dict[str, Any]] = {
    "allreduce": {},
    "allreduce, bf16": {"compress": "bf16"},
    **{
        method: {"sync": {"method": method, "every": _EVERY}}
        for method in ("local_sgd", "diloco", "easgd")
    },
}


def _train(
    seed: int, max_steps: int, goal: float, spec: dict[str, Any]
) -> tuple[float, float, int]:
    """The last test loss, and the seconds and steps until then."""
    steps = {"batch_size": 128, "micro_batch_size": 64, "max_steps": max_steps}
    params = {"data": FASHION, "lr": 0.1, "steps": steps, "check_every": 2 * _EVERY, "loss": goal}
    env = {"SUREFOOT_SHARED_MEMORY": "0"}
    loss, seconds = metrics(
        "fashion.py", 2, ["loss", "seconds"], params=params, env=env, seed=seed, **spec
    )
    last = max(loss)
    return loss[last], seconds[last], last + 1


def main() -> None:
    quick = is_quick(__doc__)
    if _INSIDE not in os.environ:
        command = ["unshare", "--net", sys.executable, *sys.orig_argv[1:]]
        os.execvpe(command[0], command, os.environ | {_INSIDE: "1"})
    for line in _SHAPING:
        subprocess.run(line.split(), check=True)
    length = 40 if quick else 300
    ends = [_train(seed, length, 0, {})[0] for seed in range(1 if quick else 3)]
    print(f"All-reduce's test loss after {length} steps, by seed:", *(f"{x:.3f}" for x in ends))
    base = None
    for name, spec in _METHODS.items():
        runs = [_train(seed, 5 * length, goal, spec) for seed, goal in enumerate(ends)]
        missed = sum(loss > goal for (loss, _, _), goal in zip(runs, ends, strict=True))
        seconds, steps = median(run[1] for run in runs), median(run[2] for run in runs)
        base = base or seconds
        verdict = f"{missed} never got there" if missed else f"{base / seconds:.1f} times sooner"
        print(f"{name:16} {seconds:6.1f} s {steps:5.0f} steps  {verdict}")


if __name__ == "__main__":
    main()
