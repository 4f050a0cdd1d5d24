"""The library's loop and step, for a framework that decides by itself when each ends."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.nn.modules.batchnorm import _BatchNorm

from surefoot.torch_private import BufferSlot
from surefoot.training.data.batching import Batch, Share
from surefoot.training.data.datasets import Datasets
from surefoot.training.forward.modules import Modules
from surefoot.training.gradients.request import BackwardRequest, InOrder, leaving_no_trace
from surefoot.training.loop import Steps
from surefoot.training.session import Session
from surefoot.training.state.merge_rules import MergeRules
from surefoot.training.step import Step

LINE = "the trainer's step"


class OnlyBatchNorm(MergeRules):
    """Of all buffers, only its statistics can be merged as if micro-batches came one by one."""

    def of(self, slot: BufferSlot) -> str | None:
        moving = isinstance(slot.module, _BatchNorm) and slot.module.momentum is not None
        own = slot.key in ("running_mean", "running_var", "num_batches_tracked")
        return "mean" if moving and own else None


class FrameworkStep(Step):
    @property
    def batch(self) -> Batch:
        return self._batch

    def overlook_changes_to_data(self) -> None:
        self._data.overlook_changes()

    def request(
        self,
        numbers: range,
        function: Callable[[Any, int], Any],
        in_order: InOrder,
        modules: Modules,
        scaler: Any,
    ) -> BackwardRequest:
        return BackwardRequest(
            loss_fn=function,
            encode=None,
            per_micro_batch=True,
            carry=False,
            scaler=scaler,
            batch=self._batch.part(numbers),
            cut=False,
            on=None,
            dataset=type(self._data.datasets.first.dataset).__name__,
            line=LINE,
            seed=self._session.config.seed,
            ordinal=0,
            noise_steps=0,
            modules=modules,
            probed=True,
            in_order=in_order,
        )

    def run(self, request: BackwardRequest) -> None:
        """Add its micro-batches' gradients to `.grad`."""
        ordinal, noise_steps = self._count_call()
        whole = len(request.batch.sizes) == len(self._batch.sizes)
        request = replace(request, ordinal=ordinal, noise_steps=noise_steps * whole)
        with self._data.loading(None):
            self._session.before_backward(request)
            result = self._session.strategy.backward(request)
        self._finish(result, ordinal)

    def try_out(self, request: BackwardRequest) -> None:
        """The forward pass of its first micro-batch, on this worker."""
        session = self._session
        with (
            session.sharing_out(),
            leaving_no_trace(request, session.state) as forward_state,
            forward_state.micro_batch(),
        ):
            request.forward(0, session.state, session.group)

    def load(self, numbers: range) -> list[Any]:
        session = self._session
        with self._data.loading(None), session.group.doing("data"):
            return [self._batch.micro_batch(number) for number in numbers]


class FrameworkSteps(Steps):
    _step_class = FrameworkStep

    def __init__(
        self,
        session: Session,
        datasets: Datasets,
        length: int | None,
        loads_all: Callable[[], bool],
    ) -> None:
        """`length` serves only to show the progress."""
        super().__init__(session, datasets, None, None, LINE)
        self._expected, self._loads_all = length, loads_all

    def _length(self) -> int | None:
        return self._expected

    def _share(self) -> Share:
        own = super()._share()
        return lambda offset, count: range(count) if self._loads_all() else own(offset, count)
