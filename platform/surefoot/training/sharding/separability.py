"""Whether an optimiser treats tensors separately, so that each holder can step its own.

torch's own are known. Any other is tried on tiny parameters, once with all and once with each half.
"""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surefoot.training.errors import TrainingError
from surefoot.training.nested import checksum

_SIDE = 4  # elements
_SCALES = 1.0, 100.0, 0.01, 1.0  # of each step's gradients, for an optimiser that clips


def require_separable(name: str, optimizer: Optimizer) -> None:
    """Best called before its first step, while its state is what its constructor has made."""
    kind, why = type(optimizer), "its update of one tensor depends on the others, or on chance"
    parameters = [it for group in optimizer.param_groups for it in group["params"]]
    if not isinstance(optimizer, torch.optim.LBFGS):
        if kind.step.__module__.startswith("torch.optim.") or len(parameters) < 2:
            return
        try:
            if _is_separable(optimizer, parameters):
                return
        except Exception as error:
            why = f"a trial on some of its tensors failed with {type(error).__name__}: {error}"
    raise TrainingError(
        f"{name} is a {kind.__name__}, which cannot be sharded: {why}. Use an optimiser that "
        "treats tensors separately, such as AdamW, or remove shard from the spec."
    )


def _is_separable(optimizer: Optimizer, parameters: list[Tensor]) -> bool:
    places = range(len(parameters))
    whole, settings = _train(optimizer, parameters, places)
    for half in (places[::2], places[1::2]):
        own, own_settings = _train(optimizer, parameters, half)
        if own_settings != settings or any(own[place] != whole[place] for place in half):
            return False
    return True


def _train(
    optimizer: Optimizer, parameters: list[Tensor], places: Iterable[int]
) -> tuple[list[int], int]:
    """Checksums of each parameter with its state, and of the groups' settings."""
    generator = torch.Generator().manual_seed(0)

    def random(like: Tensor) -> Tensor:
        shape = [min(size, _SIDE) for size in like.shape]
        return torch.randn(shape, generator=generator, device="cpu").to(like.device, like.dtype)

    tiny: list[Tensor] = [nn.Parameter(random(it), it.requires_grad) for it in parameters]
    twin, kept = _twin(optimizer, parameters, tiny), {tiny[place] for place in places}
    for group in twin.param_groups:
        group["params"] = [it for it in group["params"] if it in kept]
        if group.get("lr") is not None and not group["lr"]:  # as a warm-up begins
            group["lr"] = group.get("initial_lr") or 0.001
    device = parameters[0].device
    with torch.random.fork_rng([device] * (device.type != "cpu"), device_type=device.type):
        for scale in _SCALES:
            for parameter in tiny:
                gradient = random(parameter) * scale
                parameter.grad = gradient if parameter.requires_grad and parameter in kept else None
            type(twin).step(twin)
    settings = [{k: it for k, it in group.items() if k != "params"} for group in twin.param_groups]
    shared = {key: it for key, it in twin.state.items() if not isinstance(key, Tensor)}
    return [checksum([it, twin.state.get(it, {})]) for it in tiny], checksum([settings, shared])


def _twin(optimizer: Optimizer, parameters: list[Tensor], tiny: list[Tensor]) -> Any:
    memo: dict[int, Any] = {id(it): small for it, small in zip(parameters, tiny, strict=True)}
    for parameter, small in zip(parameters, tiny, strict=True):
        vars(small).update({k: it for k, it in vars(parameter).items() if k != "shard_view"})
        for value in optimizer.state.get(parameter, {}).values():
            if isinstance(value, Tensor) and value.dim():
                memo[id(value)] = value[tuple(slice(_SIDE) for _ in value.shape)].detach().clone()
    twin = memo[id(optimizer)] = object.__new__(type(optimizer))
    for key, value in vars(optimizer).items():
        if key != "step":  # which a scheduler puts there
            vars(twin)[key] = (
                type(value)() if key.endswith("_hooks") else copy.deepcopy(value, memo)
            )
    return twin
