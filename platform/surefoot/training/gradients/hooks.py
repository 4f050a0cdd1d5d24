"""The script's gradient hooks on parameters. They run once, on the whole batch's gradient."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from surefoot.torch_private import gradient_hooks
from surefoot.training.errors import TrainingError


class OwnHook(partial[None]):
    """One of Surefoot's, which sees each micro-batch."""


def _scripts(parameter: Tensor) -> list[tuple[dict[int, Any], int, Callable[..., Any]]]:
    return [
        (hooks, key, hook)
        for hooks in gradient_hooks(parameter)
        for key, hook in hooks.items()
        if type(hook) is not OwnHook
    ]


def _silent(_: Tensor) -> None:
    """Holds a hook's place, which is its turn."""


@contextmanager
def suspended(parameters: Mapping[str, Tensor]) -> Iterator[set[str]]:
    """Yields the names of the parameters that have any."""
    held = {name: found for name, it in parameters.items() if (found := _scripts(it))}
    places = [place for found in held.values() for place in found]
    for hooks, key, _ in places:
        hooks[key] = _silent
    try:
        yield set(held)
    finally:
        for hooks, key, hook in places:
            if key in hooks:
                hooks[key] = hook


def refuse_new(parameters: Mapping[str, Tensor]) -> None:
    """Within `suspended`."""
    for name, parameter in parameters.items():
        if any(hook is not _silent for _, _, hook in _scripts(parameter)):
            raise TrainingError(
                f"The forward pass registers a gradient hook on {name}, so it would act on each "
                "micro-batch's share. Register it before the loop, or in the step's body."
            )


def accumulate(gradients: list[tuple[Tensor, Tensor]]) -> None:
    """Add each to its parameter's `.grad` as autograd does, with the hooks before and after."""
    if gradients:
        torch.autograd.backward([it for it, _ in gradients], [it for _, it in gradients])
