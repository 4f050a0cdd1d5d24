"""A CNN that tells ten kinds of clothing apart.

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research, under the MIT
licence. The folder holds its four .gz files; Debian's package is dataset-fashion-mnist.
"""

import gzip
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import surefoot

run = surefoot.init()
folder = Path(run.params.get("data", "/usr/share/datasets/fashion-mnist"))


def read(name, header):
    data = gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes())
    return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header)


def dataset(split):
    images = read(f"{split}-images-idx3", header=16).view(-1, 1, 28, 28)
    labels = read(f"{split}-labels-idx1", header=8).long()
    limit = run.params.get("limit")  # fewer images, for a quick try
    return TensorDataset(images[:limit], labels[:limit])


def block(before, after):
    return nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)


train_set, test_set = dataset("train"), dataset("t10k")
steps = run.steps(
    train_set, batch_size=128, micro_batch_size=32, epochs=run.params.get("epochs", 3)
)
model = nn.Sequential(
    *block(1, 16), *block(16, 32), nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 7 * 7, 10)
).to(run.device)
opt = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(opt, run.params.get("lr", 5e-3), len(steps))
run.track(model=model, opt=opt, schedule=schedule)


def loss_fn(batch):
    images, labels = batch
    return F.cross_entropy(model(images / 255), labels)


def metrics_fn(batch):
    images, labels = batch
    return {"accuracy": (model(images / 255).argmax(1) == labels).float().mean()}


for step in steps:
    opt.zero_grad()
    loss = step.backward(loss_fn)
    opt.step()
    schedule.step()
    step.log(loss=loss)
    if step.ends_epoch:
        step.log(**run.evaluate(test_set, metrics_fn, micro_batch_size=250))

if run.is_leader:
    torch.save(model.state_dict(), run.output_dir / "model.pt")
