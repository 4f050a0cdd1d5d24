"""Synchronous data parallelism: every gradient is summed over all workers, as in DDP."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from torch import Tensor

from surefoot.training.forward.assumptions import Assumptions
from surefoot.training.gradients.backward import Backward, BackwardResult
from surefoot.training.gradients.reducer_cache import ReducerCache
from surefoot.training.gradients.request import BackwardRequest
from surefoot.training.strategies.base import Strategy


@dataclass(eq=False)
class AllReduce(Strategy):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._reducers = ReducerCache(self.group, self.config.exact)
        self._assumptions = Assumptions()

    def backward(self, request: BackwardRequest) -> BackwardResult:
        reducer = self._reducers.get(self.state.tracked)
        backward = Backward(request, self.state, self.group, reducer, self._assumptions)
        messages = self.run_round(backward.call, backward.compute)
        if any(message.body.incomplete for message in messages):
            return self.backward(request)
        backward.check(messages)
        return backward.commit(messages)

    def replicated_weights(self) -> Iterable[tuple[str, Tensor]]:
        return self.state.tracked.weights()

    def global_model(self) -> AbstractContextManager[object]:
        return nullcontext()  # every replica is that model at all times

    def begin_loop(self) -> None:
        self._reducers.clear()

    def before_step(self) -> None:
        pass

    def end_loop(self) -> None:
        self._reducers.clear()
