"""How the micro-batches' changes to a buffer are merged: as `run.merge` says, or as torch needs."""

from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from surefoot.torch_private import BufferSlot, buffer_slots, uncompiled
from surefoot.training.errors import TrainingError

RULES = ("mean", "sum", "min", "max", "first")
_OF_NORMS = {"running_mean": "mean", "running_var": "mean", "num_batches_tracked": "first"}
_OF_OBSERVERS = {"min_val": "min", "max_val": "max"}  # right for a moving average of those too


class MergeRules:
    def __init__(self) -> None:
        self._declared = WeakKeyDictionary[nn.Module, dict[str, str]]()

    def declare(self, module: Any, rules: dict[str, Any]) -> None:
        if not isinstance(module, nn.Module):
            raise TrainingError(f"run.merge takes a module, not a {type(module).__name__}.")
        slots = {
            f"{prefix}.{slot.key}".removeprefix("."): slot
            for prefix, part in uncompiled(module).named_modules()
            for slot in buffer_slots(part)
        }
        for name, rule in rules.items():
            if not isinstance(rule, str) or rule not in RULES:
                raise TrainingError(f"run.merge({name}={rule!r}): the rules are {list(RULES)}.")
            found = [it for path, it in slots.items() if f".{path}".endswith(f".{name}")]
            if not found:
                raise TrainingError(
                    f"run.merge({name}=...): {type(module).__name__} has no buffer of that name. "
                    f"Make it one with register_buffer. Its buffers are {list(slots)[:20]}."
                )
            for slot in [slots[name]] if name in slots else found:
                self._declared.setdefault(slot.module, {})[slot.key] = rule

    def between_replicas(self, slot: BufferSlot | None, tensor: torch.Tensor) -> str:
        """For a buffer, or without a slot for a parameter that no optimiser steps."""
        if slot and (rule := self.of(slot)) in ("sum", "min", "max"):
            return str(rule)
        return "mean" if tensor.is_floating_point() or tensor.is_complex() else "first"

    def of(self, slot: BufferSlot) -> str | None:
        return self._declared.get(slot.module, {}).get(slot.key) or _torchs_rule(slot)


def _torch_classes(module: nn.Module) -> set[str]:
    return _names_in(type(module).__mro__)


@cache
def _names_in(classes: tuple[type, ...]) -> set[str]:
    """By name, since quantisation is moving from torch to torchao."""
    return {cls.__name__ for cls in classes if cls.__module__.startswith("torch")}


def _torchs_rule(slot: BufferSlot) -> str | None:
    classes, key = _torch_classes(slot.module), slot.key
    if is_norm(slot.module):
        return _OF_NORMS.get(key)
    if "ObserverBase" in classes and "HistogramObserver" not in classes:
        return _OF_OBSERVERS.get(key)
    if is_quantizer(slot.module):
        return "first"
    # A power iteration reads only the weight, so every micro-batch takes the same one.
    hooked = key.endswith(("_u", "_v")) and hasattr(slot.module, f"{key[:-2]}_orig")
    return "first" if hooked or "_SpectralNorm" in classes else None


def is_norm(module: nn.Module) -> bool:
    """BatchNorm or InstanceNorm."""
    return "_NormBase" in _torch_classes(module)


def is_quantizer(module: nn.Module) -> bool:
    return "FakeQuantize" in _torch_classes(module)


@torch.no_grad()
def update_quantizer(module: Any) -> None:
    """Its scale and zero point follow from its observer's range."""
    scale, zero_point = module.calculate_qparams()
    module.scale.resize_(scale.shape).copy_(scale)
    module.zero_point.resize_(zero_point.shape).copy_(zero_point)
