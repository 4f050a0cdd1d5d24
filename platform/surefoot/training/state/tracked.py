"""The objects given to `run.track`, and the parameters and buffers within them."""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from surefoot.torch_private import BufferSlot, buffer_slots, uncompiled
from surefoot.training.errors import TrainingError
from surefoot.training.nested import raw_bytes
from surefoot.training.variables.namespaces import is_own


def optimizers_within(path: str, thing: Any) -> Iterator[tuple[str, Optimizer]]:
    """The optimisers among its attributes, in lists and dicts of those, and within those."""
    for key, value in getattr(thing, "__dict__", {}).items():
        items = {"": value}
        if type(value) in (list, tuple, dict) and len(value) <= 64:
            pairs = value.items() if isinstance(value, dict) else enumerate(value)
            items = {f".{place}": it for place, it in pairs if isinstance(place, int | str)}
        for suffix, item in items.items():
            if isinstance(item, Optimizer) and path.count(".") < 8:
                yield f"{path}.{key}{suffix}", item
                yield from optimizers_within(f"{path}.{key}{suffix}", item)


class Tracked:
    """Fixed for the length of a loop. Names are qualified, as in "model.head.weight"."""

    def __init__(self, objects: dict[str, Any]) -> None:
        self.objects = objects

    def plus(self, objects: dict[str, Any]) -> "Tracked":
        for name, thing in objects.items():
            if not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
                raise TrainingError(
                    f"run.track({name}=...) got a {type(thing).__name__}, which has no state_dict "
                    "and load_state_dict. Keep plain values in run.state."
                )
        # A compiled module is saved as the plain one, so either can load the other's checkpoint.
        plain = {name: uncompiled(thing) for name, thing in objects.items()}
        return Tracked(self.objects | plain)

    def refreshed(self) -> "Tracked":
        """The same objects, looked at again: between loops a script may change what they hold."""
        return Tracked(self.objects)

    @cached_property
    def modules(self) -> dict[str, nn.Module]:
        """Every module and submodule, once."""
        seen: set[nn.Module] = set()
        return {
            name: module
            for root, thing in self.objects.items()
            if isinstance(thing, nn.Module)
            for name, module in thing.named_modules(seen, root)
        }

    @cached_property
    def optimizers(self) -> dict[str, Optimizer]:
        """Those tracked by name, and those that a tracked object holds."""
        found = {name: it for name, it in self.objects.items() if isinstance(it, Optimizer)}
        seen = set(map(id, found.values()))
        for root, thing in self.objects.items():
            # A scheduler points to its optimiser, but does not own it.
            for name, optimizer in (
                () if hasattr(thing, "get_last_lr") else optimizers_within(root, thing)
            ):
                if id(optimizer) not in seen:
                    seen.add(id(optimizer))
                    found[name] = optimizer
        return found

    @cached_property
    def wrappers(self) -> list[Any]:
        """Tracked objects that step an optimiser within them, and the script's own optimisers."""
        holders = {name.partition(".")[0] for name in self.optimizers if name not in self.objects}
        own = [it for it in self.optimizers.values() if is_own(type(it).__module__)]
        return own + [it for n in holders if not isinstance(it := self.objects[n], nn.Module)]

    @cached_property
    def _of_modules(self) -> dict[str, Tensor]:
        names: dict[Tensor, str] = {}
        for prefix, module in self.modules.items():
            for key, parameter in module.named_parameters(recurse=False):
                if nn.parameter.is_lazy(parameter):
                    raise TrainingError(
                        f"{prefix}.{key} has no shape yet. Call the model once before the loop."
                    )
                names.setdefault(parameter, f"{prefix}.{key}")
        return {name: parameter for parameter, name in names.items()}

    @cached_property
    def loose(self) -> dict[str, Tensor]:
        """Parameters that only an optimiser knows, such as a learned temperature."""
        known, loose = set(self._of_modules.values()), {}
        for name, optimizer in self.optimizers.items():
            flat = (p for group in optimizer.param_groups for p in group["params"])
            for number, parameter in enumerate(flat):
                if parameter not in known:
                    known.add(parameter)
                    loose[f"{name}.params.{number}"] = parameter
        return loose

    @cached_property
    def parameters(self) -> dict[str, Tensor]:
        return self._of_modules | self.loose

    @property
    def optimized(self) -> set[str]:
        """Parameters that an optimiser steps."""
        groups = (group for it in self.optimizers.values() for group in it.param_groups)
        stepped = {parameter for group in groups for parameter in group["params"]}
        return {name for name, parameter in self.parameters.items() if parameter in stepped}

    @cached_property
    def sparse(self) -> set[str]:
        """Parameters whose gradients are known to be sparse, and so need no room in a bucket."""
        tables = {
            module.weight
            for module in self.modules.values()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        }
        return {name for name, parameter in self.parameters.items() if parameter in tables}

    @cached_property
    def buffers(self) -> dict[str, BufferSlot]:
        return {
            f"{prefix}.{slot.key}": slot
            for prefix, module in self.modules.items()
            for slot in buffer_slots(module)
        }

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The parameters, then the buffers that a `state_dict` holds."""
        yield from self.parameters.items()
        for name, slot in self.buffers.items():
            if slot.persistent and (tensor := slot.get()) is not None:
                yield name, tensor

    def digest(self) -> str:
        digest = hashlib.sha256()
        for name, tensor in self.weights():
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
            digest.update(raw_bytes(tensor))
        return digest.hexdigest()
