"""What the job adds to Lightning's strategy for a single device."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from surefoot.adapters.job import Job, Rank, unsupported

if TYPE_CHECKING:
    from surefoot.adapters.lightning.fit import Fit


def adapt_strategy(strategy: Any, job: Job, devices: int) -> None:
    methods = {name: it for name, it in vars(ElasticStrategy).items() if not name.startswith("_")}
    strategy.__class__ = type(ElasticStrategy.__name__, (type(strategy),), methods)
    strategy.job, strategy.fit = job, None
    strategy.global_rank, strategy.world_size = Rank(job), devices


class ElasticStrategy:
    job: Job
    fit: "Fit | None"
    world_size: int

    def inherited(self, name: str) -> Callable[..., Any]:
        return getattr(super(type(self), self), name)

    @property
    def is_global_zero(self) -> bool:
        return self.job.is_leader()

    def barrier(self, *_: Any, **__: Any) -> None:
        self.job.end_block()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """Each worker has a working folder of its own, so a path stays as it is."""
        return self.job.agree("a broadcast", obj) if type(obj) in (bool, int, float) else obj

    def reduce_boolean_decision(self, decision: Any, all: bool = True) -> bool:
        return self.job.agree("a callback's decision", bool(decision))

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Outside a training step, each worker has seen all the data."""
        if self.world_size > 1 and self.job.session.in_round:
            raise unsupported("all_gather in a training_step, which needs the other micro-batches")
        return tensor[None] if self.world_size > 1 else tensor

    def batch_to_device(self, batch: Any, *arguments: Any, **keywords: Any) -> Any:
        self.job.end_block()
        moved = self.inherited("batch_to_device")(batch, *arguments, **keywords)
        if self.fit is not None:
            self.fit.hooks.note_batch(moved)
        return moved

    def training_step(self, batch: Any, *index: Any) -> Any:
        assert self.fit is not None
        return self.fit.training_step(batch, bool(index))
