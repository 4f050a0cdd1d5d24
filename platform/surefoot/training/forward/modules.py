"""The modules that a function may call: the tracked ones, and any others that it can reach."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from warnings import catch_warnings, filterwarnings

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from surefoot.torch_private import BufferSlot, buffer_slots, uncompiled
from surefoot.training.forward.metrics import is_metric
from surefoot.training.state.merge_rules import MergeRules, is_quantizer
from surefoot.training.state.tracked import Tracked
from surefoot.training.variables.scanner import Scan, describe

_LARGE = 1 << 20  # elements: an untracked buffer of more is copied only if it has a rule


class Modules:
    def __init__(self, tracked: Tracked, rules: MergeRules, reached: Scan) -> None:
        self.tracked = tracked
        self.named = dict(tracked.modules)
        self.buffers: dict[str, BufferSlot] = dict(tracked.buffers)
        known = set(map(id, self.named.values()))
        for path, root in reached.instances(nn.Module):
            for name, module in uncompiled(root).named_modules(prefix=describe(path)):
                if id(module) not in known:
                    known.add(id(module))
                    self.named[name] = module
                    self.buffers |= {
                        f"{name}.{slot.key}": slot
                        for slot in buffer_slots(module)
                        if (held := slot.get()) is None or held.numel() <= _LARGE or rules.of(slot)
                    }
        self.rules = {name: rule for name, slot in self.buffers.items() if (rule := rules.of(slot))}

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return {name: module for name, module in self.named.items() if is_metric(module)}

    @cached_property
    def quantizers(self) -> dict[str, Any]:
        return {name: module for name, module in self.named.items() if is_quantizer(module)}

    @cached_property
    def sync_batch_norms(self) -> dict[str, nn.Module]:
        return {name: it for name, it in self.named.items() if isinstance(it, nn.SyncBatchNorm)}

    @cached_property
    def renormalised(self) -> set[str]:
        """The parameters that `max_norm` changes."""
        tables = (
            it for it in self.named.values() if isinstance(it, nn.Embedding | nn.EmbeddingBag)
        )
        weights = {id(it.weight) for it in tables if it.max_norm is not None}
        parameters = self.tracked.parameters if weights else {}
        return {name for name, it in parameters.items() if id(it) in weights}


@contextmanager
def eval_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """For these, and for any other from its first call on. Parents must come first."""
    modes: dict[int, tuple[nn.Module, bool]] = {}

    def switch(module: nn.Module, *_: Any) -> None:
        if not torch.compiler.is_compiling() and id(module) not in modes:
            for part in module.modules():
                modes.setdefault(id(part), (part, part.training))
            module.eval()

    for module in modules:
        switch(module)
    try:
        with register_module_forward_pre_hook(switch), catch_warnings():
            filterwarnings("ignore", ".*when there are global hooks on modules")
            yield
    finally:
        for module, training in modes.values():  # `train` is called as modules may override it
            if module.training != training:
                module.train(training)
