"""How much data a step takes and how far that moves a loop: the seam for `scaling`."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from surefoot.jobs.methods import Scaling
from surefoot.torch_private import inner_schedulers, scheduler_steps
from surefoot.training.comm.group import WorkerGroup
from surefoot.training.data.batching import Batch, Batching, Source
from surefoot.training.state.training_state import TrainingState

_SETTLE = 20  # readings of the noise between two changes of an automatic factor


class BatchScaling:
    """One batch a step, at the script's own learning rate."""

    noise_every = 20  # steps

    def __init__(
        self, state: TrainingState, group: WorkerGroup, batching: Batching, length: int | None
    ) -> None:
        self.batching = batching
        self.length = length  # of the loop, in unscaled steps
        self.gain = 1.0  # of the last step
        self._state = state
        self._group = group

    @property
    def factor(self) -> int:
        return 1

    def share(self, offset: int, micro_batches: int) -> range:
        """Those of this batch's micro-batches that this worker expects to compute."""
        return self._group.share(micro_batches)

    def batch(self, source: Source) -> Batch:
        position = self._state.position
        return source.batch(position.epoch, position.offset, position.loop_batches)

    @contextmanager
    def step(self, batch: Batch) -> Iterator[None]:
        """Around the step's body."""
        try:
            yield
        finally:
            self._state.position.progress += 1

    def steps_left(self) -> int | None:
        return None if self.length is None else self.length - int(self._state.position.progress)


class ScaledBatches(BatchScaling):
    """A step joins `factor` of the script's batches, and its learning rate follows a rule."""

    def __init__(self, scaling: Scaling, by_epochs: bool, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._scaling = scaling
        # An epoch stays one pass over the data, so only other loops are lengthened by a low gain.
        self._by_gain = scaling.rule == "adascale" and not by_epochs
        if scaling.rule == "adascale" or scaling.factor == "auto":
            self.noise_every = 1

    @property
    def factor(self) -> int:
        if self._scaling.factor != "auto":
            return self._scaling.factor
        least = 1 if self.batching.micro_batches > 1 else 2  # or there is no noise to see
        return min(max(self._state.position.factor, least), self._scaling.max_factor)

    def share(self, offset: int, micro_batches: int) -> range:
        each = self.batching.micro_batches
        mine, first = self._group.share(each * self.factor), offset % self.factor * each
        start = mine.start - first if mine.start >= first else (mine.start - first) % mine.step
        return range(start, min(mine.stop - first, micro_batches), mine.step)

    def batch(self, source: Source) -> Batch:
        position = self._state.position
        wanted = self.factor - position.offset % self.factor
        if self.length is not None and not self._by_gain:
            wanted = min(wanted, math.ceil(self.length - position.progress))
        batches = [super().batch(source)]
        while len(batches) < wanted and not batches[-1].ends_epoch:
            batches.append(source.batch(position.epoch, position.offset + len(batches)))
        return Batch.join(batches)

    @contextmanager
    def step(self, batch: Batch) -> Iterator[None]:
        position, schedulers = self._state.position, self._schedulers()
        before = {name: scheduler_steps(scheduler) for name, scheduler in schedulers.items()}
        try:
            with self._scaled_rates(batch):
                yield
        finally:
            self.gain, start = self._gain(batch), position.progress
            advance = self.gain if self._by_gain else batch.batches
            position.progress = min(start + advance, self.length or math.inf)
            for name, scheduler in schedulers.items():
                if scheduler_steps(scheduler) == before[name]:
                    position.unpaced.append(name)  # it goes by epochs, or by a rule of its own
                    continue
                for _ in range(int(position.progress) - int(start) - 1):
                    scheduler.step()
            self._follow_noise()

    def steps_left(self) -> int | None:
        position, factor, per_epoch = self._state.position, self.factor, self.batching.epoch_length
        if self.length is None:
            return None
        left = self.length - position.progress
        if self._by_gain or per_epoch is None:
            return math.ceil(left / (self.gain if self._by_gain else factor))
        epochs, rest = divmod(position.offset + math.ceil(left), per_epoch)
        whole = epochs * math.ceil(per_epoch / factor) + math.ceil(rest / factor)
        return whole - position.offset // factor if left else 0

    def _gain(self, batch: Batch) -> float:
        position, scaling = self._state.position, self._scaling
        if scaling.rule == "linear":
            warm = min(1.0, position.step / scaling.warmup) if scaling.warmup else 1.0
            return 1 + (self.factor - 1) * warm
        if scaling.rule == "adascale":
            return position.noise.gain(self.batching.batch_size, batch.batches)
        return math.sqrt(self.factor) if scaling.rule == "sqrt" else 1.0

    @contextmanager
    def _scaled_rates(self, batch: Batch) -> Iterator[None]:
        """Only within `opt.step()`, so that schedulers and checkpoints see the script's rates."""
        plain: dict[int, tuple[dict[str, Any], Any]] = {}

        def scale(optimizer: Optimizer, *_: Any) -> None:
            gain = self._gain(batch)
            for group in optimizer.param_groups:
                if group.get("lr") is not None and id(group) not in plain:
                    plain[id(group)] = group, group["lr"]
                    adaptive = self._scaling.rule == "adascale" and "eps" in group
                    group["lr"] = group["lr"] * (math.sqrt(gain) if adaptive else gain)

        def restore(*_: Any) -> None:
            while plain:
                group, rate = plain.popitem()[1]
                group["lr"] = rate

        with ExitStack() as hooks:
            hooks.callback(restore)
            for optimizer in self._state.tracked.optimizers.values():
                hooks.enter_context(optimizer.register_step_pre_hook(scale))
                hooks.enter_context(optimizer.register_step_post_hook(restore))
            yield

    def _schedulers(self) -> dict[str, LRScheduler]:
        """Those that the script has stepped in every step of this loop so far."""
        found = {
            name: thing
            for name, thing in self._state.tracked.objects.items()
            if isinstance(thing, LRScheduler) and not isinstance(thing, ReduceLROnPlateau)
        }
        inner = [part for thing in found.values() for part in inner_schedulers(thing)]
        unpaced = self._state.position.unpaced
        return {n: thing for n, thing in found.items() if n not in unpaced and thing not in inner}

    def _follow_noise(self) -> None:
        position, factor = self._state.position, self.factor
        readings = position.noise.readings
        if self._scaling.factor == "auto" and readings and readings % _SETTLE == 0:
            ratio = position.noise.scale / (factor * self.batching.batch_size)
            position.factor = factor * 2 if ratio >= 2 else factor // 2 if ratio < 0.5 else factor
