"""Whether training has diverged. The state decides, since a script may skip its bad steps."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from surefoot.training import devices
from surefoot.training.errors import TrainingError
from surefoot.training.sharded_tensor import held, per_tensor
from surefoot.training.state.position import Position
from surefoot.training.state.training_state import TrainingState

CHECK_EVERY = 50  # steps, and after each whose loss is not finite
PATIENCE = 10  # steps in which a script may put finite weights back

Found = set[tuple[str, str]]  # a tensor's name, and "NaN" or "infinite"


def _look(tensors: Mapping[str, Tensor]) -> Found:
    floats = {
        name: it
        for name, it in tensors.items()
        if (it.is_floating_point() or it.is_complex()) and it.itemsize > 1
    }
    found = per_tensor(_kinds, floats.values(), "the search for values that are not finite")
    return {(name, kind) for name, kinds in zip(floats, found, strict=True) for kind in kinds}


def _kinds(tensors: list[Tensor]) -> list[list[str]]:
    # A finite sum proves it in one pass; an infinite one may only have overflowed.
    values = [
        it.detach()
        if it.layout == torch.strided
        else it.detach().to_sparse_coo().coalesce().values()
        for it in tensors
    ]
    proved = devices.read(it.sum().isfinite() for it in values)
    tests = {"NaN": torch.isnan, "infinite": torch.isinf}
    return [
        [] if finite else [kind for kind, test in tests.items() if test(it).any()]
        for it, finite in zip(values, proved, strict=True)
    ]


def note_by_design(state: TrainingState) -> None:
    """As a loop opens. What is not finite before training, such as a mask, is no trouble."""
    if state.position.bad_since is None:
        trained = {(n, "NaN") for n, it in state.tracked.parameters.items() if it.requires_grad}
        state.position.by_design = sorted(_look(dict(state.tracked.weights())) - trained)


def bad_tensors(
    state: TrainingState, *, only_nan_weights: bool = False, only_held: bool = False
) -> list[str]:
    """Infinity counts only in parameters and means: it is a running minimum's starting value."""
    tracked, by_design = state.tracked, state.position.by_design
    if by_design is None:
        return []
    tensors = dict(tracked.weights())
    names = {parameter: name for name, parameter in tracked.parameters.items()}
    for owner, optimizer in () if only_nan_weights else tracked.optimizers.items():
        for parameter, its in getattr(optimizer, "state", {}).items():
            moments = its.items() if isinstance(its, dict) else ()
            tensors |= {
                f"{owner}'s {key} of {names.get(parameter)}": it
                for key, it in moments
                if isinstance(it, Tensor) and it.dim()
            }
    if only_held:
        tensors = {name: own for name, it in tensors.items() if (own := held(it)) is not None}

    def counts(name: str, kind: str) -> bool:
        slot = tracked.buffers.get(name)
        is_mean = slot is not None and state.merge_rules.of(slot) == "mean"
        return kind == "NaN" or (not only_nan_weights and (name in tracked.parameters or is_mean))

    bad = {name for name, kind in _look(tensors) - set(by_design) if counts(name, kind)}
    return [name for name in tensors if name in bad]


def count_bad_steps(position: Position, losses: list[float]) -> None:
    if losses:
        bad = not all(map(math.isfinite, losses))
        position.bad_steps = position.bad_steps + 1 if bad else 0


def look(state: TrainingState) -> list[str]:
    position, bad = state.position, bad_tensors(state)
    if not bad:
        position.bad_since = None
    elif position.bad_since is None:
        position.bad_since = position.step
    return bad


def after_step(state: TrainingState) -> None:
    position = state.position
    due = position.bad_steps or position.bad_since is not None or not position.step % CHECK_EVERY
    if due and (bad := look(state)) and position.step - (position.bad_since or 0) >= PATIENCE:
        raise diverged(position, bad)


def require_finite_weights(state: TrainingState) -> None:
    """At the script's end."""
    state.tracked = state.tracked.refreshed()
    if bad := bad_tensors(state, only_nan_weights=True):
        raise diverged(state.position, bad)


def diverged(position: Position, bad: list[str]) -> TrainingError:
    more = f" and {len(bad) - 1} more tensors are" if bad[1:] else " is"
    first = position.step - position.bad_steps
    loss = f" The loss has been NaN or infinite since step {first}." if position.bad_steps else ""
    return TrainingError(
        f"{bad[0]}{more} NaN or infinite after {position.bad_since or position.step} steps.{loss} "
        "The last finite checkpoint is kept, and a new job can take it with start_from."
    )
