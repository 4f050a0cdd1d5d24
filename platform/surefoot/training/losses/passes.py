"""A forward and a backward pass of the probe, over samples of its own choice."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.torch_private import divisor_of, uncompiled_calls
from surefoot.training.comm.group import WorkerGroup
from surefoot.training.data.batching import Rows
from surefoot.training.data.seeding import derive, reseed
from surefoot.training.forward.changes import Changes, widened
from surefoot.training.forward.modules import Modules
from surefoot.training.forward.state import ForwardState
from surefoot.training.gradients import divisors, hooks
from surefoot.training.gradients.divisors import Totals
from surefoot.training.gradients.request import BackwardRequest
from surefoot.training.gradients.results import loss_in
from surefoot.training.losses.operators import Operators
from surefoot.training.nested import copy_to
from surefoot.training.state.merge_rules import is_norm
from surefoot.training.state.training_state import TrainingState

_KEPT = 4096  # elements of each gradient, so that the probe holds no second copy of it


class Inconclusive(Exception):
    """The function has failed on these samples, or skipped them. A real step will tell which."""


@dataclass
class Pass:
    samples: int
    weight: float | None  # if the function gave one
    gradient: dict[str, Tensor]  # of its mean loss
    terms: dict[str, tuple[float, float]]  # by site, each cross-entropy's mean and divisor
    one_term: str | None
    constants: set[float]  # by which the loss was divided last
    changes: Changes
    eps: float
    batch_statistics: bool


@dataclass
class Passes:
    request: BackwardRequest
    state: TrainingState
    group: WorkerGroup
    forward_state: ForwardState
    calls: int = 0  # of the function

    def run(
        self, rows: Rows, variant: int = 0, totals: Totals | None = None, share: float = 1.0
    ) -> Pass:
        """Each `variant` above 0 has other rounding errors, and other numbers from numpy."""
        request, parameters = self.request, self.forward_state.parameters
        samples, operators = sum(len(it) for _, it in rows), Operators(parameters, variant << 20)
        seed = derive(request.seed, "probe", self.state.position.step, variant)
        with self.group.doing("compute"), self.forward_state.micro_batch(), torch.enable_grad():
            with _as_in_probe(request.modules), parameters.watching_memory():
                with _failure_is_inconclusive(), operators:
                    batch = copy_to(request.batch.recut(rows, seed), self.state.device)
                    reseed(seed)
                    self.calls += 1
                    with divisors.recording(request.encode is None, totals, share) as terms:
                        returned = request.function(batch, *[None] * request.carry)
                    returned = request.as_loss(returned, samples)
                    loss, weight = loss_in(returned), _weight_in(returned)
                if loss is None and weight is None:
                    raise Inconclusive
                terms = [it for it in terms if it.mean.requires_grad and weight is None]
                one = None if loss is None else divisors.only_term(loss, terms)
                constants = _last_divisors(loss)
                gradient = self._gradient(None if weight == 0 else loss, samples, operators)
            hooks.refuse_new(parameters.all)
            return Pass(
                samples=samples,
                weight=weight,
                gradient=gradient,
                terms={it.site: it.read() for it in terms},
                one_term=one.site if one else None,
                constants=constants,
                changes=self.forward_state.take(1.0),
                eps=operators.eps,
                batch_statistics=operators.batch_statistics,
            )

    def _gradient(
        self, loss: Tensor | None, samples: int, operators: Operators
    ) -> dict[str, Tensor]:
        scale = samples / sum(
            self.request.batch.sizes
        )  # so that half precision rounds as in a step
        with _sampling_gradients(self.state.tracked.parameters, 1 / scale) as gradient:
            if loss is not None and loss.requires_grad:
                with _failure_is_inconclusive(), operators:
                    (loss * scale).backward()
        return gradient


@contextmanager
def _failure_is_inconclusive() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Inconclusive(f"{type(error).__name__}: {error}"[:200]) from error


def _weight_in(returned: Any) -> float | None:
    given = returned.get("weight") if isinstance(returned, Mapping) else None
    return None if given is None else float(given)


@contextmanager
def _as_in_probe(modules: Modules) -> Iterator[None]:
    """BatchNorm and quantisers see one micro-batch by design, so they are switched off.

    All else stays in its mode: many models compute their loss only in training, and cuDNN's
    recurrent layers have no backward pass in eval mode.
    """
    training = [module for module in modules.named.values() if module.training and is_norm(module)]
    for quantizer in modules.quantizers.values():  # these are buffers, and are put back
        quantizer.disable_observer()
        quantizer.disable_fake_quant()
    _set_modes(training, False)
    try:
        with uncompiled_calls():
            yield
    finally:
        _set_modes(training, True)


def _set_modes(modules: list[nn.Module], training: bool) -> None:
    for module in modules:
        module.training = training


@contextmanager
def _sampling_gradients(
    parameters: Mapping[str, Tensor], factor: float
) -> Iterator[dict[str, Tensor]]:
    found: dict[str, Tensor] = {}

    def take(name: str, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            return
        if gradient.is_sparse:
            gradient, name = gradient.coalesce(), f"{name} (sparse)"
            rows = gradient.values().unsqueeze(-1).flatten(1)
            gradient = (rows * gradient.indices().sum(0).cos()[:, None]).sum(0)
        part = widened(gradient.detach().flatten()[:: gradient.numel() // _KEPT | 1]) * factor
        found[name] = found[name] + part if name in found else part

    with ExitStack() as stack:
        for name, parameter in parameters.items():
            if parameter.requires_grad:
                hook = hooks.OwnHook(take, name)
                stack.enter_context(parameter.register_post_accumulate_grad_hook(hook))
        yield found


def _last_divisors(loss: Tensor | None, depth: int = 6) -> set[float]:
    found, nodes = set(), [None if loss is None else loss.grad_fn]
    for _ in range(depth):
        for node in filter(None, nodes):
            if (divisor := divisor_of(node)) is not None:
                found.add(divisor)
        nodes = [it for node in filter(None, nodes) for it, _ in node.next_functions][:64]
    return found
