"""Showing the scheduler's demand to Ray's autoscaler, as actors that run no user code.

One pending actor per worker is the one form of demand that the autoscaler meets in part when it
cannot meet it whole. These actors die with the controller, and so does the demand.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from surefoot.scheduling.model import Allocation, Shape
from surefoot_actors.controller.cluster_snapshot import RayNode

MAX_PLACEHOLDERS = 1000  # the rest of the demand shows as these are met
_NODE_ID_LABEL = "ray.io/node-id"


@ray.remote(num_cpus=0)
class Placeholder:
    def placed(self) -> None:
        """Returns once Ray has found it a node."""


class Demand:
    def __init__(self) -> None:
        self._pending: dict[Shape, dict[Any, Any]] = {}  # each actor, by its call to `placed`
        self._excluded: dict[Shape, set[str]] = {}
        self._node_holders: dict[str, Any] = {}

    def show(
        self,
        allocations: Mapping[str, Allocation],
        shapes: Mapping[str, Shape],
        nodes: Sequence[RayNode],
    ) -> None:
        wanted: Counter[Shape] = Counter()
        for job_id, allocation in allocations.items():
            wanted[shapes[job_id]] += min(allocation.demand, MAX_PLACEHOLDERS - wanted.total())
        for shape in (+wanted).keys() | self._pending.keys():
            self._ask(shape, wanted[shape], nodes)
        self._keep({node for allocation in allocations.values() for node in allocation.keep})

    def _ask(self, shape: Shape, workers: int, nodes: Sequence[RayNode]) -> None:
        # Excluded from every node there is, a placeholder cannot take room that was given to a
        # worker. It can land on a node as that arrives, and is then replaced.
        excluded = {node.id for node in nodes if _could_hold(node, shape)}
        pending = self._pending.pop(shape, {})
        calls = list(pending)
        if excluded <= self._excluded.get(shape, set()) and calls:
            landed, waiting = ray.wait(calls, num_returns=len(calls), timeout=0)
            calls = landed + waiting[workers:]
        for call in calls:
            ray.kill(pending.pop(call))
        if not pending:
            self._excluded[shape] = excluded
        selector = dict(shape.labels)
        if self._excluded[shape]:
            selector[_NODE_ID_LABEL] = f"!in({','.join(sorted(self._excluded[shape]))})"
        while len(pending) < workers:
            actor = Placeholder.options(  # type: ignore[attr-defined]
                num_cpus=shape.cpus, num_gpus=shape.gpus, label_selector=selector
            ).remote()
            pending[actor.placed.remote()] = actor
        if pending:
            self._pending[shape] = pending
        else:
            del self._excluded[shape]

    def _keep(self, nodes: set[str]) -> None:
        """A node with an actor on it is not idle, even if that actor holds nothing."""
        for node in self._node_holders.keys() - nodes:
            ray.kill(self._node_holders.pop(node))
        for node in nodes - self._node_holders.keys():
            self._node_holders[node] = Placeholder.options(  # type: ignore[attr-defined]
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)
            ).remote()


def _could_hold(node: RayNode, shape: Shape) -> bool:
    large_enough = node.total.cpus >= shape.cpus and node.total.gpus >= shape.gpus
    return large_enough and dict(shape.labels).items() <= node.labels.items()
