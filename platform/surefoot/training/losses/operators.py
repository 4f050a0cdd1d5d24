"""Torch's operators as the probe runs them: without chance, so that only the cut can matter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from surefoot.training import devices
from surefoot.training.forward.parameters import Parameters, WriteWatch

# Each random operator's constant. It is given the operator's arguments.
_CONSTANTS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "rand": lambda _: 0.5,
    "randn": lambda _: 0.5,
    "bernoulli": lambda _: 1,
    "exponential": lambda _: 1,
    "uniform": lambda given: (given.get("from", 0) + given.get("to", 1)) / 2,
    "normal": lambda given: given.get("mean", 0) + given.get("std", 1) / 2,
    "randint": lambda given: (given.get("low", 0) + given["high"] - 1) // 2,
    "random": lambda given: given.get("from", 0),
}
_SUMMING = ("mm", "mv", "dot", "conv", "rnn", "attention", "linear")  # parts of their names
_TF32_EPS = 2.0**-10


class Operators(WriteWatch):
    """With `jitter`, matrix products are off by a rounding error, as with another batch size."""

    def __init__(self, parameters: Parameters, jitter: int = 0) -> None:
        super().__init__(parameters)
        self.eps = torch.finfo(torch.float64).eps  # of the least precise type that was used
        self.batch_statistics = False  # BatchNorm has run without running ones
        self._jitter = jitter

    def run(self, name: str, arguments: dict[str, Any], written: list[str], call: Any) -> Any:
        for key in {"dropout", "dropout_p"} & arguments.keys():
            arguments[key] = 0.0
        if name == "native_dropout":
            arguments["p"] = 0.0
        if "batch_norm" in name and arguments.get("training") and len(arguments["input"]) > 1:
            self.batch_statistics = True
        result = super().run(name, arguments, written, call)
        first = result[0] if isinstance(result, tuple) and result else result
        if not isinstance(first, Tensor) or first.layout != torch.strided:
            return result
        self._replace_random(name.removesuffix("_").removesuffix("_like"), arguments, first)
        if first.is_floating_point():
            self.eps = max(self.eps, torch.finfo(first.dtype).eps)
            if self._jitter and any(part in name for part in _SUMMING):
                self._round_otherwise(name, first)
        return result

    def _replace_random(self, name: str, arguments: dict[str, Any], drawn: Tensor) -> None:
        if name in _CONSTANTS:
            drawn.zero_().add_(_CONSTANTS[name](arguments) if drawn.dtype != torch.bool else True)
        elif name == "randperm":
            drawn.copy_(drawn.sort().values)
        elif name == "multinomial":
            drawn.copy_(arguments["self"].argmax(-1, keepdim=True))

    def _round_otherwise(self, name: str, result: Tensor) -> None:
        eps = torch.finfo(result.dtype).eps
        if result.itemsize > 2:  # enough to flip some ReLUs, if rounding may flip one
            eps *= 128
        if result.device.type == devices.GPU and result.dtype == torch.float32:
            fast = "conv" in name or "rnn" in name
            eps = _TF32_EPS if fast or torch.get_float32_matmul_precision() != "highest" else eps
        self._jitter += 1
        generator = torch.Generator().manual_seed(self._jitter)
        pattern = torch.rand(4099, generator=generator, device=devices.CPU).sub_(0.5).mul_(4 * eps)
        errors = pattern.to(result.device, result.dtype).repeat(result.numel() // len(pattern) + 1)
        result.add_(result * errors[: result.numel()].view(result.shape))
