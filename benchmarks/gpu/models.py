"""GPT-2 small and ResNet-50, with random weights and data. `small` shrinks them for a CPU."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class Task:
    model: nn.Module
    sample: Callable[[int], tuple[Tensor, Tensor]]  # so many inputs and their targets
    micro_batch_size: int


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), up, nn.GELU("tanh"), down)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt2(nn.Module):
    def __init__(self, words: int, context: int, width: int, layers: int) -> None:
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(words, width))
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)), nn.LayerNorm(width))

    def forward(self, ids: Tensor) -> Tensor:
        return F.linear(self.blocks(F.embedding(ids, self.words) + self.positions), self.words)


def gpt2(small: bool) -> Task:
    words, context, width, layers = (97, 16, 64, 2) if small else (50_257, 1024, 768, 12)

    def sample(count: int) -> tuple[Tensor, Tensor]:
        text = torch.randint(words, (count, context + 1))
        return text[:, :-1], text[:, 1:]

    return Task(Gpt2(words, context, width, layers), sample, 4)


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *(_convolution(inputs, width, 1), nn.ReLU(inplace=True)),
            *(_convolution(width, width, 3, stride), nn.ReLU(inplace=True)),
            _convolution(width, 4 * width, 1),
        )
        same = inputs == 4 * width
        self.shortcut = nn.Identity() if same else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.branch(x) + self.shortcut(x), inplace=True)


class Mean(nn.Module):
    """`AdaptiveAvgPool2d` in general has no deterministic backward pass on CUDA."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))


def resnet50(small: bool) -> Task:
    base, depths, side, classes = (4, (1, 1), 32, 10) if small else (64, (3, 4, 6, 3), 224, 1000)
    layers, inputs = [_convolution(3, base, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], base
    for stage, depth in enumerate(depths):
        for number in range(depth):
            layers.append(Bottleneck(inputs, base << stage, 2 if stage and not number else 1))
            inputs = 4 * base << stage

    def sample(count: int) -> tuple[Tensor, Tensor]:
        return torch.randn(count, 3, side, side), torch.randint(classes, (count,))

    model = nn.Sequential(*layers, Mean(), nn.Linear(inputs, classes))
    return Task(model, sample, 4 if small else 64)


MODELS = {"gpt2": gpt2, "resnet50": resnet50}
