"""What a step with `encode` costs, and one whose cross-entropy needs its divisors first.

    python benchmarks/whole_batch.py

Each is timed beside a plain step on the same model and micro-batches, in turns within one loop of
one process. A ratio is the median over those turns.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import surefoot
from surefoot.workers.process import keep_freed_memory

BATCH, MICRO_BATCH, TURNS = 256, 32, 40


def transformer() -> tuple[nn.Module, torch.Tensor]:
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
    layers = nn.TransformerEncoder(layer, 2)
    model = nn.Sequential(nn.Embedding(100, 128), layers, nn.Flatten(), nn.Linear(32 * 128, 64))
    return model, torch.randint(100, (BATCH, 32))


def cnn() -> tuple[nn.Module, torch.Tensor]:
    sizes = [(3, 32), (32, 64), (64, 64)]
    blocks = [it for a, b in sizes for it in (nn.Conv2d(a, b, 3, 2), nn.GroupNorm(8, b), nn.ReLU())]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(64 * 49, 64)), torch.randn(
        BATCH, 3, 64, 64
    )


def mlp() -> tuple[nn.Module, torch.Tensor]:
    layers = [it for _ in range(3) for it in (nn.Linear(1024, 1024), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(1024, 64)), torch.randn(BATCH, 1024)


def contrastive(encoded: torch.Tensor) -> torch.Tensor:
    first, second = F.normalize(encoded[:, :32]), F.normalize(encoded[:, 32:])
    return F.cross_entropy(10 * first @ second.T, torch.arange(len(encoded)))


def measure(build: Callable[[], tuple[nn.Module, torch.Tensor]]) -> str:
    run, (model, inputs) = surefoot.init(), build()
    data = torch.utils.data.TensorDataset(inputs, torch.randint(-1, 3, (BATCH,)))
    opt = torch.optim.AdamW(model.parameters(), lr=1e-4)
    run.track(model=model, opt=opt)

    def mixed(batch: Any) -> torch.Tensor:
        outputs = model(batch[0])
        return F.cross_entropy(outputs, batch[1], ignore_index=-1) + outputs.square().mean()

    kinds: list[Callable[[surefoot.Step], object]] = [
        lambda step: step.backward(lambda it: contrastive(model(it[0])), per_micro_batch=True),
        lambda step: step.backward(contrastive, encode=lambda it: model(it[0])),
        lambda step: step.backward(mixed),
    ]
    seconds = []
    for step in run.steps(data, batch_size=BATCH, micro_batch_size=MICRO_BATCH, epochs=3 * TURNS):
        started = time.perf_counter()
        opt.zero_grad()
        kinds[step.index % 3](step)
        opt.step()
        seconds.append(time.perf_counter() - started)
    plain, encoded, divided = (seconds[kind::3] for kind in range(3))
    ratios = [statistics.median(map(float.__truediv__, it, plain)) for it in (encoded, divided)]
    first = plain[0] / statistics.median(plain) - 1
    return (
        f"{build.__name__}: a plain step {1000 * statistics.median(plain):.0f} ms; with encode "
        f"{ratios[0]:.2f}; with divisors first {ratios[1]:.2f}; the first probe {first:.1f} steps"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    keep_freed_memory()  # as a worker does
    for builder in (transformer, cnn, mlp):
        print(measure(builder), flush=True)
