"""What the code after a loop sees of the tracked objects: all that the loop may have changed.

Gradients and an optimiser's moments are left out if they are large, as few scripts read them there.
"""

from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surefoot.checkpoints.snapshot import Snapshot
from surefoot.training.nested import fingerprints
from surefoot.training.sharded_tensor import ShardedTensor
from surefoot.training.state.tracked import Tracked

_SMALL = 8 << 20  # bytes of trained weights


def frozen_fingerprints(tracked: Tracked) -> dict[str, int]:
    frozen = {name: it for name, it in tracked.parameters.items() if not it.requires_grad}
    return dict(zip(frozen, fingerprints(frozen.values()), strict=True))


def capture(tracked: Tracked, frozen_before: dict[str, int]) -> dict[str, Any]:
    """It holds the live tensors."""
    unchanged = {name for name, _ in frozen_before.items() & frozen_fingerprints(tracked).items()}
    held_by_others = {name.partition(".")[0] for name in tracked.optimizers}
    moments = {
        name: {key: dict(it.state[p]) for key, p in tracked.parameters.items() if p in it.state}
        for name, it in tracked.optimizers.items()
    }
    gradients = {name: it.grad for name, it in tracked.parameters.items() if it.grad is not None}
    small = sum(it.nbytes for it in tracked.parameters.values() if it.requires_grad) <= _SMALL
    return {
        "moments": _whole(moments) if small else {},
        "gradients": _whole(gradients) if small else {},
        "weights": {name: it for name, it in tracked.weights() if name not in unchanged},
        "training": {name: module.training for name, module in tracked.modules.items()},
        "trainable": {name: it.requires_grad for name, it in tracked.parameters.items()},
        "rates": {name: _rates(optimizer) for name, optimizer in tracked.optimizers.items()},
        "objects": {
            name: thing.state_dict()
            for name, thing in tracked.objects.items()
            if not isinstance(thing, nn.Module) and name not in held_by_others
        },
    }


def _whole(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _whole(it) for key, it in value.items()}
    if isinstance(value, list):
        return [_whole(it) for it in value]
    return value.whole() if isinstance(value, ShardedTensor) else value


def _rates(optimizer: Optimizer) -> list[dict[str, float]]:
    groups = optimizer.param_groups
    return [{key: it for key, it in group.items() if type(it) is float} for group in groups]


@torch.no_grad()
def restore(tracked: Tracked, record: Snapshot, device: torch.device) -> None:
    """What does not fit is passed over here, and named when the whole state is loaded."""
    saved = record.part("value", lazy=True)  # on the host, as a GPU may lack room for two models
    weights: dict[str, Tensor] = dict(tracked.weights())
    for name, value in saved["weights"].items():
        if name in weights and weights[name].shape == value.shape:
            weights[name].copy_(value)
    for name, module in tracked.modules.items():
        module.training = saved["training"].get(name, module.training)
    for name, parameter in tracked.parameters.items():
        parameter.requires_grad_(saved["trainable"].get(name, parameter.requires_grad))
    for name, optimizer in tracked.optimizers.items():
        for group, rates in zip(optimizer.param_groups, saved["rates"].get(name, ()), strict=False):
            group.update(rates)
    own = deepcopy(record.entries("value", ["objects", "moments", "gradients"], device))
    objects, parameters = own["objects"], tracked.parameters
    for name, optimizer in tracked.optimizers.items():
        moments = own["moments"].get(name, {})
        optimizer.state.update(
            {parameters[key]: moments[key] for key in moments.keys() & parameters}
        )
    for name, gradient in own["gradients"].items():
        with suppress(KeyError, RuntimeError):
            parameters[name].grad = gradient
    for name in tracked.objects.keys() & objects.keys():
        with suppress(KeyError, ValueError, RuntimeError):
            tracked.objects[name].load_state_dict(objects[name])
