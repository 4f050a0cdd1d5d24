"""A worker's own model: what it pushes, and how a pull is merged with the steps taken meanwhile."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from surefoot.jobs.methods import Sync
from surefoot.training import devices
from surefoot.training.asynchronous import store
from surefoot.training.asynchronous.rules import DIFFERENCES
from surefoot.training.asynchronous.store import Contents, Pulled, Pushed
from surefoot.training.gradients.buckets import sum_dtype
from surefoot.training.nested import fingerprints
from surefoot.training.state.training_state import TrainingState

# Downpour's own rate: so many times the optimiser's, but no more than torch's default for Adagrad.
_ADAGRAD_FACTOR, _ADAGRAD_RATE = 10, 0.01


class Replica:
    """Of one loop."""

    def __init__(self, state: TrainingState, sync: Sync, compress: bool) -> None:
        self._state, self._sync, self._compress = state, sync, compress
        tracked, tensors = state.tracked, self.tensors
        stepped = {name for name in tracked.optimized if tracked.parameters[name].requires_grad}
        self._rules = {
            name: sync.method
            if name in stepped
            else state.merge_rules.between_replicas(tracked.buffers.get(name), it)
            for name, it in tensors.items()
        }
        frozen = {name for name, it in tracked.parameters.items() if not it.requires_grad}
        # As of the last push or pull. A frozen tensor has none, unless a step changes it.
        self._base = {name: it.clone() for name, it in tensors.items() if name not in frozen}
        self._marks = self._fingerprints()
        self._gradients: dict[str, tuple[Tensor, float]] = {}  # for downpour, each with its rate
        self._hooks = ExitStack()
        if sync.method == "downpour":
            for optimizer in tracked.optimizers.values():
                self._hooks.enter_context(optimizer.register_step_pre_hook(self._add_gradients))

    def close(self) -> None:
        self._hooks.close()

    @property
    def tensors(self) -> dict[str, Tensor]:
        weights = self._state.tracked.weights()
        return {name: it.detach() for name, it in weights if it.layout == torch.strided}

    def _fingerprints(self) -> dict[str, int]:
        tensors = self.tensors
        return dict(zip(tensors, fingerprints(tensors.values()), strict=True))

    def as_centre(self) -> Contents:
        states: dict[str, dict[str, Tensor]] = {name: {} for name in self._base}
        for key, value in self._state.position.momenta.items():
            slot, _, name = key.partition(" of ")
            states.get(name, {})[slot] = value
        return {name: store.entry(base, states[name]) for name, base in self._base.items()}

    @torch.no_grad()
    def _add_gradients(self, optimizer: Optimizer, *_: Any) -> None:
        """As the optimiser gets them: clipped, and not in a step that a `GradScaler` skips."""
        names = {it: name for name, it in self._state.tracked.parameters.items()}
        scale, skipped = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", 0)
        for group in () if skipped else optimizer.param_groups:
            for parameter in (it for it in group["params"] if it.grad is not None):
                gradient = parameter.grad.to_dense().to(sum_dtype(parameter.dtype))
                gradient = gradient.clone() if scale is None else gradient / scale
                if (name := names[parameter]) in self._gradients:
                    gradient += self._gradients[name][0]
                self._gradients[name] = gradient, self._rate(group)

    def _rate(self, group: dict[str, Any]) -> float:
        """It follows the optimiser's schedule."""
        now = float(group.get("lr") or 0)
        peak = float(group.get("max_lr") or group.get("initial_lr") or now)
        base = self._sync.rate or min(_ADAGRAD_FACTOR * peak, _ADAGRAD_RATE)
        return base * now / peak if peak else 0.0

    def take_push(self) -> Pushed:
        """On the host. A tensor that no step has changed is left out."""
        marks, found = self._fingerprints(), Pushed()
        gradients, self._gradients = self._gradients, {}
        for name, tensor in self.tensors.items():
            if marks[name] == self._marks.get(name) and name not in gradients:
                continue
            rule, rate, values = self._rules.get(name, "first"), 0.0, tensor
            if rule == "downpour":
                values, rate = gradients.get(name) or (torch.zeros_like(tensor), 0.0)
            elif rule in DIFFERENCES:
                values = _minus(self._base[name], tensor)
            small = self._compress and values is not tensor and values.is_floating_point()
            found[name] = (
                rule,
                values.to(devices.CPU, torch.bfloat16 if small else None, copy=True),
                rate,
            )
            self._base[name] = tensor.clone()
        self._marks = marks
        return found

    def merge(self, pulled: Pulled) -> None:
        """What the steps since the push have changed stays, on top of the centre's values."""
        tensors, marks = self.tensors, self._fingerprints()
        untouched = [name for name, mark in marks.items() if mark == self._marks.get(name)]
        for name, (values, is_reply) in pulled.items():
            tensor, rule = tensors[name], self._rules.get(name, "first")
            values, base = values.to(tensor.device), self._base.get(name)
            if is_reply and base is not None:
                tensor.sub_(values)
                base.sub_(values)
                continue
            if base is None or name in untouched or rule == "first":
                tensor.copy_(values)
            elif rule in ("min", "max"):
                tensor.copy_((torch.minimum if rule == "min" else torch.maximum)(tensor, values))
            else:
                tensor.copy_(values + _minus(tensor, base))
            self._base[name] = values.to(tensor.dtype)
        now = self._fingerprints()
        self._marks |= {name: now[name] for name in untouched}

    def load(self, contents: Contents) -> None:
        """After its last push. The replica becomes the centre."""
        tensors = self.tensors
        for name, held in contents.items():
            self._base[name] = tensors[name].copy_(held["values"]).clone()
        self._marks = self._fingerprints()
        self._state.position.momenta = {
            f"{slot} of {name}": it
            for name, held in contents.items()
            for slot, it in held["state"].items()
        }


def _minus(one: Tensor, other: Tensor) -> Tensor:
    return one.to(sum_dtype(one.dtype)) - other if one.is_floating_point() else one - other
