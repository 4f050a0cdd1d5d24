"""The squared gradient norms from which `state/noise_scale.py` estimates the noise scale."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from surefoot.training import devices
from surefoot.training.gradients.buckets import sum_dtype
from surefoot.training.gradients.results import scalar
from surefoot.training.state.tracked import Tracked

Norms = dict[str, Tensor]  # of each parameter's gradient, still on its device

_WINDOW = 1 << 16  # elements: a larger tensor is looked at one part at a time, in turn
_FLOOR = 0.01  # of the mean: a rare row's second moment is near zero, and would swamp the rest


class NoiseSample:
    """Squared norms for one `backward`, in the units in which the optimiser will step."""

    def __init__(self, tracked: Tracked, parameters: Mapping[str, Tensor], turn: int) -> None:
        self.ready = True  # False until each Adam has taken its first step
        self._terms: Norms = {}
        self._rows = {name: _window(parameter, turn) for name, parameter in parameters.items()}
        self._scales: dict[str, Tensor] = {}
        names = {parameter: name for name, parameter in parameters.items()}
        for optimizer in tracked.optimizers.values():
            for group in optimizer.param_groups:
                ours = [p for p in group["params"] if p in names]
                if ours and "betas" in group and not optimizer.state:
                    self.ready = False
                for parameter in ours:
                    self._precondition(names[parameter], optimizer.state.get(parameter, {}), group)

    def _precondition(self, name: str, state: Mapping[str, Tensor], group: Mapping) -> None:
        if "exp_avg_sq" not in state or "betas" not in group or "step" not in state:
            return
        moment = self._part(name, state["exp_avg_sq"]).abs()
        decay, step = scalar("beta", group["betas"][1]), scalar("step", state["step"])
        moment /= 1 - decay**step  # a fused optimiser keeps its count on the GPU
        scale = moment.clamp_min_(moment.mean() * _FLOOR).rsqrt_()
        self._scales[name] = scale.nan_to_num_(posinf=0.0)

    def _part(self, name: str, tensor: Tensor) -> Tensor:
        rows = self._rows[name][0]
        return (tensor if rows is None else tensor[rows]).detach().to(sum_dtype(tensor.dtype))

    def observe(self, name: str, gradient: Tensor) -> None:
        part = self._part(name, gradient)
        scale = self._scales.get(name)
        self._terms[name] = torch.linalg.vector_norm(part if scale is None else part * scale)

    def take(self) -> Norms:
        """All that was observed since the last call."""
        terms, self._terms = self._terms, {}
        return terms

    def squares(self, taken: Sequence[Norms]) -> list[float]:
        """The squared norm of each."""
        numbers = iter(devices.read(norm for norms in taken for norm in norms.values()))
        named = ([(name, next(numbers)) for name in norms] for norms in taken)
        return [sum(sorted(self._rows[n][1] * x * x for n, x in norms)) for norms in named]


def _window(parameter: Tensor, turn: int) -> tuple[slice | None, int]:
    """The rows to look at, and how many such parts there are."""
    if parameter.numel() <= _WINDOW:
        return None, 1
    rows = len(parameter)
    parts = min(rows, math.ceil(parameter.numel() / _WINDOW))
    part = turn % parts
    return slice(rows * part // parts, rows * (part + 1) // parts), parts


def mean_square(squares: Sequence[float], weights: Sequence[float], guess: float) -> float:
    """Of the squared norms of gradients that were each multiplied by their weight over `guess`."""
    pairs = zip(squares, weights, strict=True)
    return sum(square / weight for square, weight in pairs) * guess**2 / sum(weights)
