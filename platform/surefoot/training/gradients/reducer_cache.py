"""A reducer for each set of trainable parameters that a loop uses."""

from surefoot.training.comm.group import WorkerGroup
from surefoot.training.gradients.exact_reducer import ExactReducer
from surefoot.training.gradients.reducers import OverlappedReducer, Reducer
from surefoot.training.state.tracked import Tracked

_KEPT = 3  # a GAN alternates between sets, and each reducer holds buckets


class ReducerCache:
    def __init__(self, group: WorkerGroup, exact: bool) -> None:
        self._group = group
        self._kind = ExactReducer if exact else OverlappedReducer
        self._reducers: dict[tuple[int, ...], Reducer] = {}

    def get(self, tracked: Tracked) -> Reducer:
        """For the parameters that are trainable now."""
        trainable = {name: p for name, p in tracked.parameters.items() if p.requires_grad}
        key = tuple(map(id, trainable.values()))
        if key not in self._reducers:
            if len(self._reducers) == _KEPT:
                self._reducers.pop(next(iter(self._reducers))).close()
            self._reducers[key] = self._kind(trainable, tracked.sparse, self._group)
        return self._reducers[key]

    def clear(self) -> None:
        while self._reducers:
            self._reducers.popitem()[1].close()
