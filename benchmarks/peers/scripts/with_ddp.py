"""DDP under torchrun. Ray Train runs the same loop."""

import os
import sys
from contextlib import nullcontext
from itertools import count

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves
from work import Work, read_plan


def train(work, checkpoint, save):
    """`checkpoint` is a file to go on from, if any. Every rank calls `save(state)`."""
    plan, rank, size, first = work.plan, dist.get_rank(), dist.get_world_size(), 0
    if checkpoint:
        state = torch.load(checkpoint, map_location=work.device)
        work.load(state)
        first = state["step"]
    model = work.model
    if plan.communicate:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    for step in count(first):
        began, total = work.clock(), 0.0
        # Gradients that stay in DDP's buckets take less memory, but two more passes over it.
        work.opt.zero_grad(set_to_none=not plan.least_memory)
        share = work.share(step, rank, size)
        for batch in share:
            with model.no_sync() if plan.communicate and batch is not share[-1] else nullcontext():
                loss = work.loss(batch, model) / len(share)
                loss.backward()
            total += loss.detach()
        work.opt.step()
        work.finished(step, began, total)
        if plan.checkpoint_every and (step + 1) % plan.checkpoint_every == 0:
            save({**work.state(), "step": step + 1})


def main():
    plan = read_plan(sys.argv[1])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if plan.cuda else "cpu")
    if plan.cuda:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if plan.cuda else "gloo")
    path, copies = plan.folder / "checkpoint.pt", []

    def save(state):
        if dist.get_rank() == 0:
            torch.save(state, path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)

    def copy(state):
        if dist.get_rank() == 0:
            tensors = [leaf for leaf in tree_leaves(state) if torch.is_tensor(leaf)]
            copies[:] = copies or [torch.empty_like(tensor, device="cpu") for tensor in tensors]
            for target, tensor in zip(copies, tensors, strict=True):
                target.copy_(tensor)

    train(Work(plan, device), path.exists() and path, copy if plan.only_copy else save)


if __name__ == "__main__":
    main()
