"""Where in its script a job is. The fields' names are part of the checkpoint format."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from surefoot.training.data.samplers import Order
from surefoot.training.data.stream_state import Bookmark
from surefoot.training.state.noise_scale import NoiseScale

CarryKey = tuple[int, int, int]  # which `backward` of the step, which micro-batch, and its size


@dataclass
class Position:
    call: int = -1  # which of the script's loops, and calls between loops, is in progress
    step: int = 0  # steps finished, in all loops
    epoch: int = 0
    offset: int = 0  # the script's batches read in this epoch
    loop_steps: int = 0
    loop_epochs: int = 0
    loop_batches: int = 0
    progress: float = 0  # unscaled steps done in this loop
    data: str | None = None  # how the open loop cuts its dataset; None between loops
    carry: dict[CarryKey, Any] = field(default_factory=dict)
    weight_scales: dict[int, float] = field(default_factory=dict)  # by `backward` call
    bad_steps: int = 0  # in a row, with a loss that is not finite
    bad_since: int | None = None  # the count of steps at which the state was found not finite
    by_design: list[tuple[str, str]] | None = None  # what was not finite as the loop began
    noise: NoiseScale = field(default_factory=NoiseScale)
    factor: int = 1  # what `factor: auto` has chosen
    unpaced: list[str] = field(default_factory=list)  # schedulers not stepped in every step
    momenta: dict[str, Tensor] = field(default_factory=dict)  # of the outer optimiser
    pushes: int = 0  # that the centre has taken in this loop, with an asynchronous sync
    done: list[list[int]] = field(default_factory=list)  # and its steps, as starts and stops
    frozen: dict[str, int] = field(default_factory=dict)  # fingerprints, as the loop began
    order: Order | None = None  # what the script's sampler has drawn for this epoch
    bookmarks: dict[str, Bookmark] = field(default_factory=dict)  # by stream
    # What the probe has found: by `step.backward` in the script, how its loss is weighed; the
    # parameters that the forward pass writes; and buffers that it changes alike for any samples.
    plans: dict[str, dict[str, Any]] = field(default_factory=dict)
    written: list[str] = field(default_factory=list)
    alike: list[str] = field(default_factory=list)

    def finish_step(self, batches: int, ends_epoch: bool) -> None:
        self.step += 1
        self.loop_steps += 1
        self.offset += batches
        self.loop_batches += batches
        if ends_epoch:
            self.epoch, self.loop_epochs = self.epoch + 1, self.loop_epochs + 1
            self.offset, self.carry, self.order = 0, {}, None

    def leave_loop(self) -> None:
        self.offset = self.loop_steps = self.loop_epochs = self.loop_batches = self.progress = 0
        self.data, self.carry, self.unpaced, self.frozen = None, {}, [], {}
        self.order, self.bookmarks, self.pushes, self.done = None, {}, 0, []
