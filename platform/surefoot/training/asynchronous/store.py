"""Some or all of the centre's tensors, on the host."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from surefoot.jobs.methods import Sync
from surefoot.training.asynchronous.rules import RULES, Arrival

# By tensor: its "values", its rule's "state", the "version" that last changed it, and by worker
# the "replies" to their last pushes.
Contents = dict[str, dict[str, Any]]
Pushed = dict[str, tuple[str, Tensor, float]]  # by tensor: the rule, what is pushed, and a rate
Pulled = dict[str, tuple[Tensor, bool]]  # the centre's values; or if True, a reply


def entry(values: Tensor, state: Mapping[str, Tensor]) -> dict[str, Any]:
    """Half precision is widened, or small pushes would vanish."""
    wide = torch.promote_types(values.dtype, torch.float32) if values.is_floating_point() else None
    own = {key: it.to("cpu", copy=True) for key, it in state.items()}
    return {"values": values.to("cpu", wide, copy=True), "state": own, "version": 0, "replies": {}}


class Store:
    def __init__(self, sync: Sync) -> None:
        self.contents: Contents = {}
        self._sync = sync

    def apply(
        self, worker: str, pushed: Pushed, version: int, staleness: int, workers: int
    ) -> None:
        for name, (rule, values, rate) in pushed.items():
            if name not in self.contents:  # a frozen one, which a step has changed after all
                self.contents[name] = entry(values, {})
            held = self.contents[name]
            values, held["version"] = values.to(held["values"].dtype), version
            arrival = Arrival(held["values"], held["state"], values, staleness, workers, rate)
            if (reply := RULES[rule](self._sync, arrival)) is not None:
                held["replies"][worker] = version, reply

    def pull(self, worker: str, names: Iterable[str], since: int, pushed: int) -> Pulled:
        """What has changed after the version `since`. `pushed` is that of this worker's push."""
        found: Pulled = {}
        for name, held in ((it, self.contents[it]) for it in names if it in self.contents):
            version, reply = held["replies"].get(worker, (None, None))
            if version == pushed:
                found[name] = reply, True
            elif held["version"] > since and (since < 0 or not held["replies"]):
                found[name] = held["values"].clone(), False
        return found

    def copy(self, names: Iterable[str], with_replies: bool = False) -> Contents:
        own = {name: self.contents[name] for name in names if name in self.contents}
        return deepcopy(own if with_replies else {n: it | {"replies": {}} for n, it in own.items()})
