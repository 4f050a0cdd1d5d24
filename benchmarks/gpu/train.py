"""One worker of either system: `train.py SYSTEM MODEL WORKERS FOLDER`. Both do the same work."""

import json
import os
import resource
import statistics
import sys
import time
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from models import MODELS
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

import surefoot

MICRO_BATCHES = 4  # for each worker
WARM_UP = 3  # steps


class Work:
    """One batch, which lies on the device and is trained on again and again."""

    def __init__(self, name: str, workers: int, device: torch.device) -> None:
        torch.manual_seed(0)
        self.device, self.cuda = device, device.type == "cuda"
        task = MODELS[name](small=not self.cuda)
        self.model, self.micro_batch_size = task.model.to(device), task.micro_batch_size
        self.batch = [
            t.to(device) for t in task.sample(workers * MICRO_BATCHES * self.micro_batch_size)
        ]
        self.opt = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.steps = WARM_UP + (15 if self.cuda else 3)
        self._ends: list[float] = []
        self._losses: list[float] = []

    def loss(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.cuda):
            return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())

    def finish_step(self, loss: Tensor) -> None:
        self.opt.step()
        self._losses.append(loss.item())  # which waits for the device, as logging it would
        self._ends.append(time.perf_counter())

    def report(self, folder: Path) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        figures = {
            "seconds": statistics.median(b - a for a, b in pairwise(self._ends[WARM_UP - 1 :])),
            "peak_bytes": torch.cuda.max_memory_allocated() if self.cuda else peak,
            "losses": self._losses,
        }
        (folder / "figures.json").write_text(json.dumps(figures))


def with_surefoot(name: str, workers: int, folder: Path) -> None:
    run = surefoot.init()
    work = Work(name, workers, run.device)
    run.track(model=work.model, opt=work.opt)
    for step in run.steps(
        TensorDataset(*work.batch),
        batch_size=len(work.batch[0]),
        micro_batch_size=work.micro_batch_size,
        max_steps=work.steps,
        shuffle=False,
    ):
        work.opt.zero_grad()
        work.finish_step(step.backward(lambda batch: work.loss(work.model, *batch)))
    if run.is_leader:
        work.report(folder)


def with_ddp(name: str, workers: int, folder: Path) -> None:
    rank, cuda = int(os.environ["RANK"]), torch.cuda.is_available()
    store = (folder / "store").as_uri()
    dist.init_process_group("nccl" if cuda else "gloo", store, rank=rank, world_size=workers)
    work = Work(name, workers, torch.device("cuda:0" if cuda else "cpu"))
    model = DistributedDataParallel(work.model, gradient_as_bucket_view=True)
    inputs, targets = (t.chunk(workers)[rank].split(work.micro_batch_size) for t in work.batch)
    for _ in range(work.steps):
        work.opt.zero_grad()
        total = torch.zeros((), device=work.device)
        for number in range(MICRO_BATCHES):
            with model.no_sync() if number < MICRO_BATCHES - 1 else nullcontext():
                loss = work.loss(model, inputs[number], targets[number]) / MICRO_BATCHES
                loss.backward()
            total += loss.detach() / workers
        dist.all_reduce(total)
        work.finish_step(total)
    if rank == 0:
        work.report(folder)
    dist.destroy_process_group()
    # Gloo's threads outlive that. One that frees a tensor while Python ends aborts the process.
    os._exit(0)


if __name__ == "__main__":
    system, name, workers, folder = sys.argv[1:]
    {"surefoot": with_surefoot, "ddp": with_ddp}[system](name, int(workers), Path(folder))
