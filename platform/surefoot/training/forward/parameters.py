"""Parameters that the forward pass changes, as `max_norm` or a mask applied in place does.

Each micro-batch starts from the same values. Afterwards an element has the value that any of them
gave it, and they must agree on that.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from surefoot.torch_private import OperatorWatch, memory_id, version
from surefoot.training.errors import TrainingError
from surefoot.training.forward import changes
from surefoot.training.forward.changes import Changes
from surefoot.training.sharded_tensor import ShardedTensor


def _has_memory(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not isinstance(tensor, ShardedTensor)


class Parameters:
    def __init__(self, parameters: Mapping[str, Tensor], written: Collection[str]) -> None:
        """Only those that are known to be `written` are copied. The probe finds them."""
        self.all = parameters
        # A sharded one refuses changes by itself.
        self.plain = {name: it for name, it in parameters.items() if _has_memory(it)}
        self._kept: dict[str, tuple[Tensor, Tensor]] = {}  # each one's memory, and a copy of it
        self._marks = self._mark()
        for name in self.plain.keys() & written:
            self.keep(name)

    @property
    def written(self) -> list[str]:
        return sorted(self._kept)

    def _mark(self) -> list[int]:
        return [version(it) for it in self.all.values()]

    def keep(self, name: str, data: Tensor | None = None) -> None:
        """It is about to be written."""
        if name not in self._kept:
            data = self.all[name].data if data is None else data
            self._kept[name] = data, data.clone()

    @contextmanager
    def watching_memory(self) -> Iterator[None]:
        """Finds those that are given other memory, as by `weight.data = ...`."""
        before = {name: it.data for name, it in self.plain.items()}
        try:
            yield
        finally:
            for name, data in before.items():
                if memory_id(self.all[name]) != memory_id(data):
                    self.keep(name, data)

    def take(self) -> Changes:
        found: Changes = {}
        for name, (_, before) in self._kept.items():
            now = self.all[name].detach().flatten()
            if len(places := (now != before.flatten()).nonzero().flatten()):
                found["elements", "parameter", name] = [places, now[places]]
        self.undo()
        return found

    def undo(self) -> None:
        for name, (data, before) in self._kept.items():
            self.all[name].data = data.copy_(before)

    def refuse_other_changes(self) -> None:
        if (now := self._mark()) == self._marks:
            return
        for name, old, new in zip(self.all, self._marks, now, strict=True):
            if old != new and name not in self._kept:
                raise TrainingError(
                    f"The forward pass has changed the parameter {name}, as no earlier training "
                    "step had shown that it does. Only the workers that ran it would have the "
                    "change. Make it in the step's body instead, under torch.no_grad()."
                )

    @torch.no_grad()
    def commit(self, merged: Changes) -> None:
        for _, name, (places, values) in changes.of(merged, "parameter"):
            parameter = self.all[name]
            flat = parameter.flatten().clone()
            flat[places.to(flat.device)] = values.to(flat.device)
            parameter.copy_(flat.view(parameter.shape))


class WriteWatch(OperatorWatch):
    """Has each parameter kept just before an operator writes to it, through `.data` too."""

    def __init__(self, parameters: Parameters) -> None:
        super().__init__()
        self._parameters = parameters
        self._names = defaultdict[int, list[str]](list)
        for name, parameter in parameters.plain.items():
            self._names[memory_id(parameter)].append(name)

    def run(self, name: str, arguments: dict[str, Any], written: list[str], call: Any) -> Any:
        for target in map(arguments.get, written):
            for tensor in target if isinstance(target, list | tuple) else [target]:
                if isinstance(tensor, Tensor) and _has_memory(tensor):
                    for parameter in self._names.get(memory_id(tensor), ()):
                        self._parameters.keep(parameter)
        return call()
