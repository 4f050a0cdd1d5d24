"""torchmetrics' metrics. Each micro-batch updates an empty one, as a process does under DDP.

Their states are then merged in the micro-batches' order, by the reductions that they declare. This
is the one module that uses torchmetrics' private attributes.
"""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.training.forward import changes
from surefoot.training.forward.changes import Changes

_COUNT = "_update_count"
_RULES = {"dim_zero_sum": "sum", "dim_zero_min": "min", "dim_zero_max": "max"}


def is_metric(module: nn.Module) -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(module, library.Metric | library.MetricCollection)


def summary(metric: Any) -> Any:
    """It changes with each update and reset."""
    return getattr(metric, _COUNT, None), [id(it) for it in state_of(metric).values()]


def was_computed(metric: Any) -> bool:
    """Since its last update. In a micro-batch, that has seen none of the others."""
    return getattr(metric, "_computed", None) is not None


def last_value(metric: Any) -> Any:
    """Of the batch that it was last called on."""
    return metric._forward_cache


def set_last_value(metric: Any, value: Any) -> None:
    metric._forward_cache = value


def state_of(metric: Any) -> dict[str, Any]:
    keys = (*metric._defaults, _COUNT) if hasattr(metric, "_reductions") else ()
    return {key: getattr(metric, key) for key in keys}


def load(metric: Any, state: Mapping[str, Any]) -> None:
    for key, value in {**state, "_computed": None}.items():
        setattr(metric, key, value)


class Metrics:
    def __init__(self, modules: Mapping[str, Any]) -> None:
        self._metrics = {name: it for name, it in modules.items() if hasattr(it, "_reductions")}
        for collection in (it for name, it in modules.items() if name not in self._metrics):
            # Each worker would form compute groups from the first micro-batch that it sees.
            collection._enable_compute_groups = collection._groups_checked = False
            collection._groups = {}
        self._held = {
            name: state_of(it) | {"_computed": it._computed} for name, it in self._metrics.items()
        }

    def empty(self) -> None:
        for name, metric in self._metrics.items():
            for key, default in metric._defaults.items():
                held = self._held[name][key]
                device = held.device if isinstance(held, Tensor) else metric.device
                fresh: Any = default.to(device, copy=True) if isinstance(default, Tensor) else []
                setattr(metric, key, fresh)
            metric._update_count, metric._computed = 0, None

    def take(self) -> Changes:
        found: Changes = {}
        for name, metric in self._metrics.items():
            if not metric._update_count:
                continue
            found["list", "metric", f"{name}.{_COUNT}"] = [metric._update_count]
            for key, default in metric._defaults.items():
                state = getattr(metric, key)
                rule = _RULES.get(getattr(metric._reductions[key], "__name__", ""), "list")
                if not isinstance(state, Tensor):
                    rule, state = "list", list(state)
                elif rule == "sum":
                    state = changes.widened(state.detach() - default.to(state.device))
                else:
                    state = [state.detach()] if rule == "list" else state.detach()
                found[rule, "metric", f"{name}.{key}"] = state
        self.undo()
        return found

    def undo(self) -> None:
        for name, held in self._held.items():
            for key, value in held.items():
                setattr(self._metrics[name], key, value)

    def commit(self, merged: Changes) -> None:
        for rule, path, value in changes.of(merged, "metric"):
            name, _, key = path.rpartition(".")
            metric, held = self._metrics[name], self._held[name]
            if key == _COUNT:
                metric._update_count, metric._computed = held[_COUNT] + sum(value), None
            elif not isinstance(held[key], Tensor):
                setattr(metric, key, [*held[key], *value])
            elif rule == "list":
                counts = merged["list", "metric", f"{name}.{_COUNT}"]
                setattr(metric, key, _reduce(metric, key, held, value, counts))
            elif rule == "sum":
                kind = held[key].dtype
                if value.is_floating_point() and not held[key].is_floating_point():
                    kind = torch.get_default_dtype()
                setattr(metric, key, (held[key] + value).to(kind))
            else:
                setattr(metric, key, getattr(torch, rule)(held[key], value))


def _reduce(
    metric: Any, key: str, held: Mapping[str, Any], states: list[Tensor], counts: list[int]
) -> Tensor:
    reduction, before = metric._reductions[key], [held[key]] if held[_COUNT] else []
    if reduction is None:  # `compute` takes one state for each process
        rows = [it if it.dim() > states[0].dim() else it[None] for it in (*before, *states)]
        return torch.cat(rows)
    if (name := getattr(reduction, "__name__", "")) == "dim_zero_cat":
        return reduction([*before, *states])
    if name == "dim_zero_mean":
        pairs = zip([held[key], *states], [held[_COUNT], *counts], strict=True)
        return torch.stack([it * n for it, n in pairs]).sum(0) / (held[_COUNT] + sum(counts))
    return reduction(torch.stack([*before, *states]))
