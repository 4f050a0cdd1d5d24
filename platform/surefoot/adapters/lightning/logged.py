"""Calls of `self.log` in a `training_step`: kept there, and then made on every worker."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from inspect import signature
from typing import Any

from torch import nn

from surefoot.adapters.lightning import private
from surefoot.training.forward import metrics

_kept: list[list[Any]] = []  # a stack


def intercept(pl: Any) -> None:
    log = pl.LightningModule.log
    bind = signature(log).bind

    @wraps(log)
    def log_or_keep(*arguments: Any, **keywords: Any) -> None:
        if _kept:
            _kept[-1].append(bind(*arguments, **keywords).arguments)
        else:
            log(*arguments, **keywords)

    pl.LightningModule.log = log_or_keep


@contextmanager
def keeping(module: Any, batch_size: Callable[[], int]) -> Iterator[list[Any]]:
    """The list is filled with what `repeat` takes."""
    _kept.append(calls := list[Any]())
    try:
        yield calls
    finally:
        _kept.pop()
    for call in calls:
        del call["self"]
        if callable(reduce := call.get("reduce_fx")):
            call["reduce_fx"] = reduce.__name__
        if isinstance(call["value"], nn.Module):
            call["value"], call["metric"] = private.last_value_and_name(module, call["value"])
        elif call.get("on_epoch") and call.get("batch_size") is None:
            with suppress(Exception):  # only a mean needs it
                call["batch_size"] = batch_size()


def repeat(module: Any, calls: list[Any]) -> None:
    for call in calls:
        if (name := call.pop("metric", None)) is not None:
            metrics.set_last_value(metric := module.get_submodule(name), call["value"])
            call["value"] = metric
        module.log(**call)
