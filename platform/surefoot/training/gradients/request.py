"""What a script asks of `step.backward`, and how its function is called on one micro-batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from surefoot.training.comm.group import WorkerGroup
from surefoot.training.data.batching import Batch
from surefoot.training.data.seeding import derive, reseed
from surefoot.training.forward.modules import Modules
from surefoot.training.forward.state import ForwardState
from surefoot.training.gradients import divisors
from surefoot.training.gradients.divisors import Term, Totals
from surefoot.training.nested import copy_to
from surefoot.training.outputs import tensors_in
from surefoot.training.state.position import CarryKey
from surefoot.training.state.training_state import TrainingState


@dataclass
class InOrder:
    """Asks for the result of a loop that takes the micro-batches one after another.

    The function gets a micro-batch as it was loaded, and its number. It puts its report here.
    """

    accept: Callable[[list[Any]], None]  # gets all reports, on every worker; may stop the commit
    reports: dict[int, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class BackwardRequest:
    loss_fn: Callable[..., Any]
    encode: Callable[[Any], Any] | None
    per_micro_batch: bool
    carry: bool
    scaler: Any
    batch: Batch
    cut: bool  # the script's own batch has several micro-batches
    on: str | None  # which of several datasets
    dataset: str  # the name of its type
    line: str  # of the script
    seed: int
    ordinal: int  # which `backward` of the step this is, from 0
    noise_steps: int  # the unscaled steps that a sample of the noise stands for; 0 to take none
    modules: Modules
    probed: bool  # in an earlier step
    # If cross-entropy is weighed by its divisor: how much of that one sample usually gives.
    divisor_unit: float | None = None
    totals: Totals | None = None
    counted: int = 1  # with those: the samples of the micro-batches that are not skipped
    # Turns what `encode` gives for the micro-batch of this number into what `loss_fn` would.
    finish: Callable[[int, Any], Any] | None = None
    graphs: dict[int, Any] = field(default_factory=dict)  # what it gave just now, by micro-batch
    in_order: InOrder | None = None

    @property
    def function(self) -> Callable[..., Any]:
        """The one that gets a micro-batch."""
        return self.encode or self.loss_fn

    def carry_key(self, number: int) -> CarryKey:
        return self.ordinal, number, self.batch.sizes[number]

    def forward(
        self, number: int, state: TrainingState, group: WorkerGroup
    ) -> tuple[Any, list[Term]]:
        """What the function returns, the same at each call, and its cross-entropy terms."""
        device, position, sizes = state.device, state.position, self.batch.sizes
        if self.finish is not None and number in self.graphs:
            with group.doing("compute"), torch.enable_grad():
                return self.finish(number, self.graphs.pop(number)), []
        self.graphs.clear()
        with group.doing("data"):
            loaded = self.batch.micro_batch(number)
            arguments = [loaded, number] if self.in_order else [copy_to(loaded, device)]
            if self.carry:
                arguments.append(copy_to(position.carry.get(self.carry_key(number)), device))
        watching = divisors.recording(
            bool(self.divisor_unit), self.totals, sizes[number] / max(self.counted, 1)
        )
        with (
            group.doing("compute"),
            torch.enable_grad(),
            watching as terms,
        ):
            reseed(derive(self.seed, "loss", position.step, self.ordinal, number))
            returned = self.function(*arguments)
            return returned if self.finish is None else self.finish(number, returned), terms

    def as_loss(self, returned: Any, samples: int) -> Any:
        """For checks. In place of `encode`'s outputs, a mean over the samples that all affect."""
        if self.encode is None:
            return returned
        floats = [it for it in tensors_in(returned) if it.requires_grad and it.dim()]
        return sum(it.abs().double().add(1).sqrt().sum() for it in floats) / samples


@contextmanager
def leaving_no_trace(request: BackwardRequest, state: TrainingState) -> Iterator[ForwardState]:
    """Around calls of the function that must not train. Each goes in a `micro_batch` of its own."""
    with without_gradients(list(state.tracked.parameters.values())):
        yield ForwardState(request.modules, state.position.written)


@contextmanager
def without_gradients(parameters: list[Tensor]) -> Iterator[None]:
    held = swap_gradients(parameters, [None] * len(parameters))
    try:
        yield
    finally:
        swap_gradients(parameters, held)


def swap_gradients(parameters: list[Tensor], new: list[Tensor | None]) -> list[Tensor | None]:
    old = [parameter.grad for parameter in parameters]
    for parameter, gradient in zip(parameters, new, strict=True):
        parameter.grad = gradient
    return old
