"""The work that every system is given, and the log by which each is measured."""

import json
import os
import resource
import signal
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from surefoot.workers.process import keep_freed_memory

BATCHES = 16  # in the dataset, which all read in order, again and again


def mlp(width, batch, inputs=784):
    model = nn.Sequential(
        *(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()),
        *(nn.Linear(width, width // 2), nn.ReLU(), nn.Linear(width // 2, 10)),
    )
    samples = BATCHES * batch
    return model, torch.randn(samples, inputs), torch.randint(10, (samples,))


class Transformer(nn.Module):
    def __init__(self, tokens, context, width):
        super().__init__()
        self.token = nn.Embedding(tokens, width)
        self.position = nn.Parameter(torch.zeros(context, width))
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 4)
        self.head = nn.Linear(width, tokens)

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1], ids.device)
        hidden = self.layers(self.token(ids) + self.position, mask, is_causal=True)
        return self.head(hidden)


def transformer():
    model, text = Transformer(256, 64, 128), torch.randint(256, (BATCHES * 32, 65))
    return model, text[:, :-1].contiguous(), text[:, 1:].contiguous()


def cnn():
    def block(before, after):
        return nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()

    model = nn.Sequential(
        *(*block(3, 32), nn.MaxPool2d(2), *block(32, 64), nn.MaxPool2d(2), *block(64, 128)),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2048, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
    return model, torch.randn(BATCHES * 128, 3, 32, 32), torch.randint(10, (BATCHES * 128,))


MODELS = {
    "mlp": lambda: mlp(1024, batch=512),  # 2.4 M parameters
    "transformer": transformer,  # 0.9 M
    "cnn": cnn,  # 0.4 M
    "mlp-24m": lambda: mlp(3730, batch=512),
    "mlp-100m": lambda: mlp(7906, batch=64),
    "mlp-tiny": lambda: mlp(32, batch=64, inputs=32),
}


def read_plan(folder):
    """The harness's `Plan`."""
    plan = json.loads(Path(folder, "plan.json").read_text())
    return SimpleNamespace(**plan, folder=Path(folder))


class Work:
    def __init__(self, plan, device):
        keep_freed_memory()  # the allocator settings of Surefoot's workers, for every system
        # Or steps would slow down as Adam's moments decay, and early ones be no guide to later.
        torch.set_flush_denormal(True)
        torch.manual_seed(0)
        model, self.inputs, self.labels = MODELS[plan.model]()
        self.plan, self.device, self.model = plan, device, model.to(device)
        self.opt = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        self.batch_size = len(self.inputs) // BATCHES
        parts = plan.most_workers if plan.one_batch else plan.micro_batches
        self.micro_batch_size = self.batch_size // parts
        self._log = os.open(plan.folder / "steps", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def loss(self, batch, model=None):
        inputs, labels = batch
        return F.cross_entropy((model or self.model)(inputs).flatten(0, -2), labels.flatten())

    def share(self, step, rank, size):
        """For the peers: one rank's micro-batches, which are the ones that Surefoot cuts."""
        rows = self.batch_size // size
        first = step % BATCHES * self.batch_size + rank * rows
        size = self.micro_batch_size
        return [
            (
                self.inputs[at : at + size].to(self.device),
                self.labels[at : at + size].to(self.device),
            )
            for at in range(first, first + rows, size)
        ]

    def state(self):
        return {"model": self.model.state_dict(), "opt": self.opt.state_dict()}

    def load(self, state):
        self.model.load_state_dict(state["model"])
        self.opt.load_state_dict(state["opt"])

    def clock(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.monotonic()

    def finished(self, step, began, loss, part=1.0):
        """Log a step that covered this part of the batch, and die here if the harness asks.

        A kill from outside could land after the reduction, and then cost the survivors no step.
        """
        if self.device.type == "cuda":
            peak = torch.cuda.max_memory_allocated(self.device)
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        row = [os.getpid(), step, began, self.clock(), float(loss), part, peak, False]
        if step >= self.plan.kill_from:
            with suppress(FileNotFoundError):
                (self.plan.folder / "kill").unlink()  # which only one worker can
                row[-1] = True
        os.write(self._log, f"{json.dumps(row)}\n".encode())
        if row[-1]:
            os.kill(os.getpid(), signal.SIGKILL)
