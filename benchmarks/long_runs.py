"""Costs that could grow with a job's state, its age, or the number who watch it.

    python -m benchmarks.long_runs [join] [drain] [stream] [loops] [watchers]

Workers are plain processes on this machine, under the real supervisor.
"""

import argparse
import io
import statistics
import tempfile
import time
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import httpx2
import psutil
import torch

from surefoot.checkpoints import catalog
from surefoot.jobs.spec import JobSpec
from surefoot.local_runner.runner import LocalRunner
from surefoot.protocol.reports import Event, Launch, MetricPoint
from surefoot.storage import Storage
from surefoot.training.comm.transport import Transport
from surefoot_harness.server import Server

HEAD = "import time, torch, surefoot\nrun = surefoot.init()\n"
STEP = """
        opt.zero_grad()
        step.backward(lambda batch: model(batch).square().mean())
        opt.step()
        step.log(ended=time.monotonic())
"""
WIDTH, LAYERS = 2500, 24  # 150 M parameters
LARGE = f"""
model = torch.nn.Sequential(*(torch.nn.Linear({WIDTH}, {WIDTH}) for _ in range({LAYERS})))
model[: run.params["frozen"]].requires_grad_(False)
opt = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], fused=True)
run.track(model=model, opt=opt)
while True:
    for step in run.steps(torch.randn(4, {WIDTH}), batch_size=4, micro_batch_size=2, epochs=10**6):
{STEP}"""
SMALL = """
model = torch.nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), 0.001)
run.track(model=model, opt=opt)
"""
STREAM = f"""{SMALL}
class Slow(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(0.0002)
            yield torch.randn(4)

while True:
    for step in run.steps(Slow(), batch_size=4, micro_batch_size=2, max_steps=10**6):
{STEP}"""
LOOPS = f"""{SMALL}
data, run.state["history"] = torch.randn(8, 4), []
for epoch in range(2000):
    for step in run.steps(data, batch_size=8, micro_batch_size=4, epochs=1):
{STEP}    run.state["history"].append(epoch / 7)
"""


@contextmanager
def running(script: str, **more: Any) -> Iterator[LocalRunner]:
    spec = {
        "entrypoint": "train.py",
        "workers": {"min": 1, "max": 2},
        "resources": {"cpu": 1, "gpu": 0},
        "checkpoint": {"every": "never"},
    }
    with tempfile.TemporaryDirectory() as folder:
        with zipfile.ZipFile(archive := io.BytesIO(), "w") as code:
            code.writestr("train.py", HEAD + script)
        Storage(folder).job("it").write(catalog.CODE, archive.getvalue())
        launch = Launch("it", 1, JobSpec.model_validate(spec | more), folder, folder, {}, {}, ())
        with LocalRunner(launch, 1, patience=300) as runner:
            yield runner


def step_times(runner: LocalRunner) -> list[float]:
    ends = (it.value for it in runner.records if isinstance(it, MetricPoint) and it.name == "ended")
    return [after - before for before, after in pairwise(ends)]


def events(runner: LocalRunner, kind: str) -> list[Event]:
    return [it for it in runner.records if isinstance(it, Event) and it.kind == kind]


def take_steps(runner: LocalRunner, count: int) -> None:
    until = (runner.report.step or 0) + count
    runner.until(lambda report: (report.step or 0) >= until)


def pause_for_a_joiner(runner: LocalRunner) -> float:
    """The longest step around a join, beyond a usual one on two workers."""
    joined, before = len(events(runner, "worker_joined")), len(step_times(runner))
    runner.resize(2)
    runner.until(lambda _: len(events(runner, "worker_joined")) > joined)
    take_steps(runner, 6)
    times = step_times(runner)
    runner.resize(1)
    runner.until(lambda report: len(report.workers) == 1)
    take_steps(runner, 2)
    return max(times[before:]) - statistics.median(times[-4:])


def seconds_to_send(size: int) -> float:
    """From one Gloo rank into another's new memory, as a joiner's is."""
    keys: dict[str, bytes] = {}
    groups, data = [Transport(rank, 2) for rank in range(2)], torch.ones(size, dtype=torch.uint8)

    def connect(group: Transport) -> None:
        group.connect(lambda mine: keys.update(mine) or keys.copy(), "127.0.0.1", None, 60)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(connect, groups))
    started, sending = time.monotonic(), groups[0].send_to(data, 1)
    groups[1].wait(groups[1].receive_from(torch.empty_like(data), 0))
    groups[0].wait(sending)
    return time.monotonic() - started


def join() -> None:
    layer = 4 * WIDTH * (WIDTH + 1)
    for frozen in (0, LAYERS - 1):
        with running(LARGE, params={"frozen": frozen}) as runner:
            runner.until(lambda report: (report.step or 0) >= 3)
            pause = statistics.median(pause_for_a_joiner(runner) for _ in range(3))
        size = layer * (frozen + 4 * (LAYERS - frozen))
        once = statistics.median(seconds_to_send(size) for _ in range(3))
        print(
            f"{frozen} of {LAYERS} layers frozen: a join pauses the others for {pause:.2f} s. "
            f"Sending its {size / 1e9:.2f} GB once takes {once:.2f} s."
        )


def drain() -> None:
    with running(LARGE, params={"frozen": 0}) as runner:
        runner.until(lambda report: (report.step or 0) >= 3)
        started, runner.orders = time.monotonic(), replace(runner.orders, stop="pause")
        runner.until(lambda _: events(runner, "checkpoint"))
        seconds, saved = time.monotonic() - started, events(runner, "checkpoint")[0].data
    print(
        f"From a pause to its checkpoint of {saved['bytes'] / 1e9:.2f} GB: {seconds:.1f} s, of "
        f"which {saved['seconds']:.1f} s to write it."
    )


def stream() -> None:
    with running(STREAM) as runner:
        for step in (1000, 5000):
            runner.until(lambda report, step=step: (report.step or 0) >= step)
            print(
                f"A join at step {step:,} pauses the others for {pause_for_a_joiner(runner):.2f} s."
            )


def loops() -> None:
    with running(LOOPS) as runner:
        runner.finish()
        times, saved = step_times(runner), events(runner, "checkpoint")
    early, late = (1e3 * statistics.median(it) for it in (times[100:200], times[-100:]))
    print(
        f"2,000 loops of one step wrote {len(saved)} checkpoints, the last of "
        f"{saved[-1].data['bytes'] / 1e6:.1f} MB. One took {early:.1f} ms at first, and "
        f"{late:.1f} ms in the end."
    )


def watchers() -> None:
    def share_of_a_core() -> float:
        before = sum(process.cpu_times()[:2])
        time.sleep(10)
        return (sum(process.cpu_times()[:2]) - before) / 10

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        Path(folder, "code").mkdir()
        Path(folder, "code", "train.py").touch()
        server = stack.enter_context(Server(Path(folder, "home"), "--cpus", 1, "--gpus", 0))
        spec = {"entrypoint": "train.py", "workers": 9}  # so it stays queued
        job = server.client.submit(spec, Path(folder, "code"))["id"]
        process = psutil.Process(server.process.pid)
        alone = share_of_a_core()
        headers = {"Authorization": "Bearer " + (server.home / "token").read_text().strip()}
        for _ in range(50):
            url = f"{server.url}/api/v1/jobs/{job}/stream"
            opened = httpx2.stream("GET", url, headers=headers, trust_env=False)
            stack.enter_context(opened).raise_for_status()
        print(f"The API takes {alone:.1%} of a core, and {share_of_a_core():.1%} with 50 streams.")


def main() -> None:
    parts = {part.__name__: part for part in (join, drain, stream, loops, watchers)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
