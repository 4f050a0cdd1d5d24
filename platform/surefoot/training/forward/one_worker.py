"""What code that only one worker runs does to the modules, as a preview in train mode does."""

from typing import Any

import torch
from torch import Tensor

from surefoot.torch_private import version
from surefoot.training.forward import metrics
from surefoot.training.forward.buffers import set_buffer
from surefoot.training.forward.modules import Modules
from surefoot.training.nested import fingerprints
from surefoot.training.sharded_tensor import ShardedTensor
from surefoot.training.state.training_state import TrainingState
from surefoot.training.variables.scanner import Scan

Changed = dict[tuple[str, str], Any]  # by kind and name

_READ = 1 << 20  # elements: of a larger tensor, only a change that torch counts is seen


def modules_in(state: TrainingState, scan: Scan) -> Modules:
    """`scan` is of all the script's variables."""
    return Modules(state.current(), state.merge_rules, scan)


class ModuleWatch:
    def __init__(self, state: TrainingState, scan: Scan) -> None:
        self._modules = modules_in(state, scan)
        self._written = state.position.written
        self._before = self._summaries()

    def _tensors(self) -> dict[tuple[str, str], Tensor]:
        modules = self._modules
        found = {("buffer", name): slot.get() for name, slot in modules.buffers.items()}
        for name in {*self._written, *modules.renormalised}:
            found["parameter", name] = modules.tracked.parameters.get(name)
        return {
            key: it
            for key, it in found.items()
            if it is not None
            and it.layout == torch.strided
            and not (torch.nn.parameter.is_lazy(it) or isinstance(it, ShardedTensor))
        }

    def _summaries(self) -> dict[tuple[str, str], Any]:
        tensors, modules = self._tensors(), self._modules
        # BatchNorm's kernel does not raise a tensor's version count.
        read = {k: it for k, it in tensors.items() if it.numel() <= _READ or k[0] == "parameter"}
        sums = dict(zip(read, fingerprints(read.values()), strict=True))
        return (
            {key: (id(it), version(it), sums.get(key)) for key, it in tensors.items()}
            | {("mode", name): it.training for name, it in modules.named.items()}
            | {("metric", name): metrics.summary(it) for name, it in modules.metrics.items()}
        )

    def changed(self) -> Changed:
        now, tensors, found = self._summaries(), self._tensors(), Changed()
        for key in (key for key, summary in now.items() if summary != self._before.get(key)):
            if key[0] == "metric":
                found[key] = metrics.state_of(self._modules.metrics[key[1]])
            else:
                found[key] = tensors[key].detach() if key in tensors else now[key]
        return found


@torch.no_grad()
def apply(changed: Changed, modules: Modules) -> None:
    """A module that only the other worker has is left out."""
    for (kind, name), value in changed.items():
        if kind == "buffer" and name in modules.buffers:
            set_buffer(modules.buffers[name], value)
        elif kind == "parameter":
            modules.tracked.parameters[name].copy_(value)
        elif kind == "mode" and name in modules.named:
            modules.named[name].training = value
        elif kind == "metric" and name in modules.metrics:
            metrics.load(modules.metrics[name], value)
