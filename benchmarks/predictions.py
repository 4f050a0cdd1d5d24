"""Predicted step times against measured ones, on real jobs.

Each job is resized through a list of worker counts. Before each resize the server is asked what
it expects, so no prediction has seen the count that it is about. The measurement is independent
of the model's: steps over wall time, from the times at which the script logged them.

Run: python benchmarks/predictions.py [--quick]
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

from surefoot_harness.server import Server

SCRIPT = """
import time, torch, surefoot

run = surefoot.init()
width, rows, wait = (run.params[key] for key in ("width", "rows", "wait"))
data = torch.utils.data.TensorDataset(torch.randn(8 * rows, width))
model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(2)))
opt = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
run.track(model=model, opt=opt)

def loss_fn(batch):
    time.sleep(wait)
    return model(batch[0]).square().mean()

for step in run.steps(data, batch_size=8 * rows, micro_batch_size=rows, max_steps=10**9):
    opt.zero_grad()
    step.backward(loss_fn)
    opt.step()
    if run.is_leader:
        print("step", step.index, time.monotonic())
"""

CORES = len(os.sched_getaffinity(0))
REAL = [count for count in (1, 2, 4, 8) if count <= CORES]
# A worker that waits for a GPU leaves the cores free. Sleeping does too, so more of them fit.
CASES: dict[str, tuple[dict[str, float], list[int]]] = {
    "computing, growing": ({"width": 512, "rows": 256, "wait": 0}, REAL),
    "computing, shrinking": ({"width": 512, "rows": 256, "wait": 0}, REAL[::-1]),
    "large gradients, growing": ({"width": 1536, "rows": 2, "wait": 0}, REAL),
    "large gradients, shrinking": ({"width": 1536, "rows": 2, "wait": 0}, REAL[::-1]),
    "waiting as for a GPU": ({"width": 512, "rows": 8, "wait": 0.03}, [1, 2, 4, 3, 6, 8]),
}


def measure(server: Server, job: dict[str, Any], workers: int, windows: int) -> float:
    """Seconds per step, once the job has reported so many timings on this many workers."""

    def steps() -> list[int]:
        series = server.client.metrics(job, "sys/workers").get("sys/workers", {})
        pairs = zip(series.get("step", ()), series.get("value", ()), strict=True)
        return [step for step, value in pairs if value == workers]

    server.until(job, lambda _: len(steps()) > windows + 1, timeout=300)
    first, last = steps()[1], steps()[windows]
    lines = (line["text"].split() for line in server.client.logs(job, search="step "))
    clock = {int(words[1]): float(words[2]) for words in lines if words[0] == "step"}
    return (clock[last] - clock[first]) / (last - first)


def check(server: Server, script: Path, name: str, counts: list[int], windows: int) -> list[float]:
    spec = {
        "entrypoint": script.name,
        "params": CASES[name][0],
        "workers": counts[0],
        "resources": {"gpu": 0, "cpu": 1},
        "checkpoint": {"every": "never"},
        "heartbeat_timeout": 60,
    }
    job, errors = server.client.submit(spec, script), []
    measure(server, job, counts[0], windows)
    for workers in counts[1:]:
        items = server.client.speedup(job)["items"]
        expected = next(item for item in items if item["workers"] == workers)
        assert not expected["measured"]
        seen = ", ".join(str(item["workers"]) for item in items if item["measured"])
        server.client.scale(job, workers)
        predicted, measured = expected["step_seconds"], measure(server, job, workers, windows)
        errors.append(predicted / measured - 1)
        figures = f"{1000 * predicted:12.1f} {1000 * measured:12.1f} {errors[-1]:+7.0%}"
        print(f"{name:<28} {seen:<14} {workers:>7} {figures}", flush=True)
    print(f"  {server.client.speedup(job)['advice']}")
    server.client.cancel(job)
    server.client.wait(job)
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one job on 1, 2 and 3 workers")
    quick = parser.parse_args().quick
    cases = {name: counts for name, (_, counts) in CASES.items()}
    cases, windows = ({"waiting as for a GPU": [1, 2, 3]}, 3) if quick else (cases, 6)
    print(f"{'job':<28} {'measured on':<14} {'workers':>7} predicted ms  measured ms   error")
    errors = []
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder, "home"), "--cpus", 8, "--gpus", 0) as server,
    ):
        (script := Path(folder, "train.py")).write_text(SCRIPT)
        for name, counts in cases.items():
            errors += map(abs, check(server, script, name, counts, windows))
    print(f"Median error {statistics.median(errors):.0%}, largest {max(errors):.0%}.")


if __name__ == "__main__":
    main()
