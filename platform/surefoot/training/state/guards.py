"""Checks that turn quiet wrong results into errors."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from surefoot.training.errors import TrainingError
from surefoot.training.state.tracked import Tracked
from surefoot.training.state.training_state import TrainingState
from surefoot.training.variables.script_variables import Watch

REPLICA_CHECK_EVERY = 50  # steps


def replica_check_due(step: int) -> bool:
    return step == 1 or step % REPLICA_CHECK_EVERY == 0


def compare_replicas(names: Iterable[str], replicas: Iterable[list[int]], step: int) -> None:
    """`replicas` holds each worker's fingerprints."""
    columns = zip(*replicas, strict=False)
    for name, column in zip(names, columns, strict=False):
        if len(set(column)) > 1:
            raise TrainingError(
                f"{name} differs between workers after {step} steps. Outside loss_fn every worker "
                "must change the weights in the same way. Look for a change under `if "
                "run.is_leader:`, an untracked scheduler, something that depends on the process or "
                "the clock, or a forward pass that writes to its .data in some steps only."
            )


@contextmanager
def run_state_unchanged(state: TrainingState) -> Iterator[None]:
    """Around a `backward`, in the steps before those at which replicas are compared."""
    due = state.position.loop_steps == 0 or replica_check_due(state.position.step + 1)
    watched = {"run.state": state.values}
    watch = Watch(watched) if due else None

    def check() -> None:
        if watch and watch.changes(watched):
            raise TrainingError(
                f"{watch.names[0]} is changed by loss_fn or the dataset. Each worker runs those "
                "for other micro-batches, so run.state would differ between them. Return the value "
                "from loss_fn, and take it from step.metrics in the step's body."
            ) from None

    try:
        yield
    except TrainingError:  # the probe may have seen the same change, and know less of it
        check()
        raise
    check()


@contextmanager
def only_tracked_optimizers(tracked: Tracked, in_script: Callable[[], bool]) -> Iterator[None]:
    known = set(tracked.optimizers.values())

    def check(optimizer: Optimizer, *_: Any) -> None:
        # One inside `loss_fn` lives and dies with its micro-batch.
        if optimizer not in known and in_script():
            raise TrainingError(
                f"This {type(optimizer).__name__} optimiser is not tracked, so a worker that joins "
                "or resumes would lack its state. Call run.track(opt=...) before the loop."
            )

    hook = register_optimizer_step_pre_hook(check)
    try:
        yield
    finally:
        hook.remove()
