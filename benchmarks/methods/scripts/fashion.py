"""An MLP on Fashion-MNIST that stops at a goal. Its params are set by the benchmarks."""

import gzip
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import surefoot

run = surefoot.init()
params = run.params


def dataset(split, count):
    def read(name, header):
        data = gzip.decompress(Path(params["data"], f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header)

    images = read("images-idx3", 16).view(-1, 784)[:count] / 255 - 0.29
    return TensorDataset(images, read("labels-idx1", 8)[:count].long())


train_set, test_set = dataset("train", 60_000), dataset("t10k", 4000)
model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
opt = torch.optim.SGD(model.parameters(), lr=params["lr"])
run.track(model=model, opt=opt)


def metrics_fn(batch):
    outputs, labels = model(batch[0]), batch[1]
    right = outputs.argmax(1) == labels
    return {"loss": F.cross_entropy(outputs, labels), "accuracy": right.float().mean()}


for step in run.steps(train_set, **params["steps"]):
    began = run.state.setdefault("began", time.monotonic())
    opt.zero_grad()
    step.backward(lambda batch: F.cross_entropy(model(batch[0]), batch[1]))
    opt.step()
    if (step.index + 1) % params["check_every"] == 0:
        found = run.evaluate(test_set, metrics_fn, micro_batch_size=1000)
        step.log(**found, seconds=time.monotonic() - began)
        if found["accuracy"] >= params.get("accuracy", 2) or found["loss"] <= params.get("loss", 0):
            break
