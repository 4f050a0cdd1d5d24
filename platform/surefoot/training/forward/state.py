"""All that a forward pass may change: taken back after each micro-batch, and then set once."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from torch import Tensor

from surefoot.training.errors import TrainingError
from surefoot.training.forward import changes
from surefoot.training.forward.assumptions import Assumptions
from surefoot.training.forward.buffers import Buffers
from surefoot.training.forward.changes import Changes
from surefoot.training.forward.metrics import Metrics
from surefoot.training.forward.modules import Modules
from surefoot.training.forward.parameters import Parameters
from surefoot.training.state.merge_rules import update_quantizer


class ForwardState:
    def __init__(self, modules: Modules, written: Collection[str]) -> None:
        """`written` names the parameters that the forward pass is known to change."""
        self.parameters = Parameters(modules.tracked.parameters, {*written, *modules.renormalised})
        self._modules = modules
        self._buffers = Buffers(modules.buffers, modules.rules)
        self._metrics = Metrics(modules.metrics)
        self._taken = False

    @contextmanager
    def micro_batch(self) -> Iterator[None]:
        """Afterwards all is as it was, whether or not the changes were taken."""
        self._metrics.empty()
        self._taken = False
        try:
            yield
        finally:
            if not self._taken:
                for part in (self._buffers, self.parameters, self._metrics):
                    part.undo()

    def take(
        self,
        weight: float | Tensor,
        assumptions: Assumptions | None = None,
        place: tuple[int, int] | None = None,
    ) -> Changes:
        found = self._buffers.take(weight, assumptions, place=place)
        found |= self.parameters.take() | self._metrics.take()
        self._taken = True
        return found

    def take_for_evaluation(self) -> Changes:
        """Without the changes that would depend on the order of many batches."""
        found = self._buffers.take(0.0, None, skipping=("mean", "first"))
        found |= self.parameters.take() | self._metrics.take()
        self._taken = True
        return found

    def commit(self, merged: Changes, weight: float) -> None:
        if not merged:
            return
        self._buffers.commit(merged, weight)
        self.parameters.commit(merged)
        self._metrics.commit(merged)
        for name, quantizer in self._modules.quantizers.items():
            if ("min", "buffer", f"{name}.activation_post_process.min_val") in merged:
                update_quantizer(quantizer)


def without_rule(merged: Changes) -> dict[str, Tensor]:
    """The changed buffers that have no rule, and how many micro-batches gave each its one value."""
    return {name: it[1] for rule, name, it in changes.of(merged, "buffer") if rule == "same"}


def needs_rule(name: str) -> TrainingError:
    return TrainingError(
        f"The forward pass changes the buffer {name}, and Surefoot cannot tell how the "
        "micro-batches' changes add up to the whole batch's. Say so before the loop, as in "
        f'run.merge(module, {name.rpartition(".")[2]}="sum"). The rules are "sum" for a count, '
        '"mean" for an average, "min", "max" and "first". For a queue, update it in the step\'s '
        "body, or in the loss_fn of step.backward(loss_fn, encode=encode)."
    )
