"""One worker of any system: `train.py SYSTEM FOLDER`. Each logs the end of every step."""

import json
import os
import resource
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import surefoot
from surefoot.workers.process import keep_freed_memory, return_large_blocks

SYSTEM, FOLDER = sys.argv[1], Path(sys.argv[2])
PLAN = json.loads((FOLDER / "plan.json").read_text())
WIDTH, LAYERS, CONTEXT, ROWS = PLAN["width"], 24, 64, 2  # rows in a worker's one micro-batch


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.token = nn.Embedding(256, WIDTH)
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    WIDTH, 8, 4 * WIDTH, 0.0, batch_first=True, norm_first=True
                )
                for _ in range(LAYERS)
            )
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, text: Tensor) -> Tensor:
        scores = self.head(self.blocks(self.token(text)))
        return F.cross_entropy(scores.flatten(0, 1), text.flatten())


def build() -> Transformer:
    torch.manual_seed(0)
    return Transformer()


def data() -> Tensor:
    generator = torch.Generator().manual_seed(1)
    return torch.randint(
        256, (PLAN["steps"] * PLAN["workers"] * ROWS, CONTEXT), generator=generator
    )


def log(**fields: object) -> None:
    with (FOLDER / "log").open("a") as file:
        print(json.dumps({"time": time.time(), "pid": os.getpid(), **fields}), file=file)


def begin_step(step: int) -> None:
    if step == PLAN["kill_at"]:
        try:
            (FOLDER / "killed").touch(exist_ok=False)
        except FileExistsError:
            return
        log(killed=step)
        os.kill(os.getpid(), signal.SIGKILL)


def end_step(step: int, loss: float) -> None:
    log(step=step, loss=loss, peak=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)


def with_surefoot() -> None:
    run = surefoot.init()
    model = run.build(build)
    opt = torch.optim.AdamW(model.parameters(), 1e-4)
    run.track(model=model, opt=opt)
    cut = {"batch_size": PLAN["workers"] * ROWS, "micro_batch_size": ROWS}
    for step in run.steps(data(), **cut, epochs=1, shuffle=False):
        begin_step(step.index)
        opt.zero_grad()
        loss = step.backward(model)
        opt.step()
        end_step(step.index, loss.item())


def fsdp2() -> tuple[nn.Module, torch.optim.Optimizer]:
    """Made on the meta device, as a model that fits nowhere must be."""
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        model = Transformer()
    mesh = dist.init_device_mesh("cpu", (PLAN["workers"],))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device="cpu")
    for name, parameter in () if (FOLDER / "checkpoint").exists() else model.named_parameters():
        own, whole = parameter.detach().to_local(), torch.load(FOLDER.parent / "weights" / name)
        own.copy_(whole[-(-len(whole) // PLAN["workers"]) * dist.get_rank() :][: len(own)])
    return model, torch.optim.AdamW(model.parameters(), 1e-4)


def zero() -> tuple[nn.Module, torch.optim.Optimizer]:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = nn.parallel.DistributedDataParallel(build(), gradient_as_bucket_view=True)
    return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-4)


def with_torch() -> None:
    """Where a worker is killed, a checkpoint has just been saved, so that no step is redone."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    keep_freed_memory()  # the allocator's settings are those of Surefoot's workers
    if SYSTEM == "fsdp2":
        return_large_blocks()
    dist.init_process_group("gloo")
    rank, first, saved = dist.get_rank(), 0, FOLDER / "checkpoint"
    model, opt = {"fsdp2": fsdp2, "zero": zero}[SYSTEM]()
    if saved.exists():
        weights, moments = get_state_dict(model, opt)
        dcp.load({"model": weights, "opt": moments}, checkpoint_id=saved)
        set_state_dict(model, opt, model_state_dict=weights, optim_state_dict=moments)
        first = PLAN["kill_at"]
    for step, batch in list(enumerate(data().split(PLAN["workers"] * ROWS)))[first:]:
        if step == PLAN["kill_at"] and not first:
            dcp.save(
                dict(zip(("model", "opt"), get_state_dict(model, opt), strict=True)),
                checkpoint_id=saved,
            )
        begin_step(step)
        opt.zero_grad()
        (loss := model(batch.split(ROWS)[rank])).backward()
        opt.step()
        dist.all_reduce(total := loss.detach() / PLAN["workers"])
        end_step(step, total.item())
    dist.barrier()
    os._exit(0)  # or a thread of Gloo's may abort the process as Python ends


if SYSTEM == "weights":
    (FOLDER / "weights").mkdir()
    for key, tensor in build().state_dict().items():
        torch.save(tensor, FOLDER / "weights" / key)
else:
    with_surefoot() if SYSTEM == "surefoot" else with_torch()
