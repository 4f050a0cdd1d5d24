"""A loss over the whole batch, at one micro-batch's activation memory (GradCache).

Every micro-batch is encoded, and its graph dropped. Every worker computes the loss on all outputs,
and its gradient with respect to them. Each micro-batch is then encoded again, with the same random
numbers, and its part of that gradient is passed back through it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from surefoot.training import outputs
from surefoot.training.comm.group import WorkerGroup
from surefoot.training.comm.rounds import RoundMessage
from surefoot.training.data.seeding import derive, reseed
from surefoot.training.errors import TrainingError
from surefoot.training.gradients import hooks
from surefoot.training.gradients.request import BackwardRequest, leaving_no_trace, without_gradients
from surefoot.training.gradients.results import loss_in
from surefoot.training.outputs import Tree
from surefoot.training.state.training_state import TrainingState


class _PassBack(torch.autograd.Function):
    """Has the whole batch's loss as its value, and gives each tensor the gradient that is known."""

    @staticmethod
    def forward(context: Any, loss: Tensor, gradients: list[Tensor], *tensors: Tensor) -> Tensor:
        context.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(context: Any, *_: Tensor) -> Any:
        return None, None, *context.gradients


@dataclass
class Encoding:
    request: BackwardRequest
    state: TrainingState
    group: WorkerGroup
    compare: bool  # the outputs of the two passes, for which the host waits
    # By micro-batch: its outputs, and which of their tensors have a gradient.
    _encoded: dict[int, tuple[Tree, list[bool]]] = field(default_factory=dict)
    _returned: dict[str, Any] | None = None
    _own: dict[Tensor, Tensor] = field(default_factory=dict)  # gradients of loss_fn's parameters

    def encode(self) -> RoundMessage[None]:
        """With gradients on, so that both passes take the same kernels.

        It goes backwards, and keeps the graph with which the second pass begins.
        """
        request, share = self.request, self.group.share(len(self.request.batch.sizes))
        with leaving_no_trace(request, self.state) as forward_state:
            for number in (number for number in share[::-1] if number not in self._encoded):
                self.group.raise_if_outdated()
                with forward_state.micro_batch():
                    returned, _ = request.forward(number, self.state, self.group)
                    trainable = [it.requires_grad for it in outputs.tensors_in(returned)]
                    self._encoded[number] = outputs.take_apart(returned), trainable
                    if number == share[0] and not forward_state.take(1.0):
                        request.graphs[number] = returned
                    del returned
        return RoundMessage(None, {number: self._encoded[number] for number in share} or None)

    def compute_loss(self, messages: list[RoundMessage[None]]) -> None:
        """Once on every worker, like the step's own body. So `loss_fn` may change what it likes."""
        request, parameters = self.request, self.state.tracked.parameters
        self._encoded = {n: it for message in messages for n, it in (message.tensors or {}).items()}
        trees = [tree for _, (tree, _) in sorted(self._encoded.items())]
        for tree, trainable in self._encoded.values():
            for leaf, flag in zip(outputs.leaves(tree), trainable, strict=True):
                leaf[1] = leaf[1].detach().requires_grad_(flag)
        with (
            self.group.doing("compute"),
            torch.enable_grad(),
            without_gradients(list(parameters.values())),
            hooks.suspended(parameters),
        ):
            joined = outputs.build(outputs.join(trees, request.batch.sizes, "What encode returns"))
            reseed(derive(request.seed, "whole loss", self.state.position.step, request.ordinal))
            returned = request.loss_fn(joined)
            named = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
            if (loss := loss_in(returned)) is None or not named.pop("weight", 1):
                return
            self._returned = {
                k: v.detach() if isinstance(v, Tensor) else v for k, v in named.items()
            }
            if loss.requires_grad:
                (loss if request.scaler is None else request.scaler.scale(loss)).backward()
            self._own = {it: it.grad for it in parameters.values() if it.grad is not None}

    def finish(self, number: int, returned: Any) -> dict[str, Any] | None:
        if self._returned is None:
            return None
        first = [tensor for _, tensor in outputs.leaves(self._encoded[number][0])]
        second = outputs.tensors_in(returned)
        if self.compare and not _close(first, second):
            raise TrainingError(
                f"At {self.request.line}, encode gave other outputs when it was called again on "
                "the same micro-batch, so the gradient would be wrong. It must not read what "
                "loss_fn changes, and must draw random numbers from torch, numpy or random."
            )
        pairs = [
            (it, own.grad) for it, own in zip(second, first, strict=True) if own.grad is not None
        ]
        pairs += self._own.items() if number == 0 else ()
        # Copies, as autograd may add to them, and a failure would need them again.
        gradients = [gradient.clone() for _, gradient in pairs]
        loss = _PassBack.apply(self._returned["loss"], gradients, *(it for it, _ in pairs))
        return self._returned | {"loss": loss}


def _close(first: list[Tensor], second: list[Tensor]) -> bool:
    """A GPU outside exact mode may round otherwise from one call to the next."""
    if [it.shape for it in first] != [it.shape for it in second]:
        return False
    pairs = ((a.detach(), b.detach()) for a, b in zip(first, second, strict=True))
    return not any(
        (a - b).norm() > max(1e-3, 8 * torch.finfo(a.dtype).eps) * a.norm()
        for a, b in pairs
        if a.is_floating_point()
    )
