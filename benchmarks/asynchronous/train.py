"""A worker waits for each micro-batch, as for a GPU, and logs when it was busy."""

import os
import time
from pathlib import Path

import torch
from torch.utils.data import TensorDataset
from work import MODELS, loss

import surefoot

run = surefoot.init()
params, folder = run.params, Path(os.environ["SHARED_FOLDER"])
build, _, size, rate, _ = MODELS[params["model"]]
seconds = params["seconds"] * float(os.environ["SLOWNESS"])
model, data = build(), TensorDataset(*torch.load(params["data"], mmap=True))
opt = torch.optim.AdamW(model.parameters(), lr=rate)
run.track(model=model, opt=opt)
log = os.open(folder / f"busy-{os.getpid()}", os.O_WRONLY | os.O_CREAT)


def loss_fn(batch):
    time.sleep(seconds * len(batch[0]) / size)
    return loss(model, batch)


batch, steps = size // params["split"], params["steps"] * params["split"]
micro = batch // params["micro_batches"]
for step in run.steps(data, batch_size=batch, micro_batch_size=micro, max_steps=steps):
    began = time.monotonic()
    opt.zero_grad()
    step.backward(loss_fn)
    opt.step()
    os.write(log, f"{began} {time.monotonic()}\n".encode())

if run.is_leader:
    torch.save(model.state_dict(), folder / "final.pt")
