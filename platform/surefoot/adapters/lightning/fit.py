"""One call of `Trainer.fit`.

Lightning keeps its place in counters. So a worker that joins gets the job's at its first batch, and
goes on from there.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from surefoot.adapters.job import Job, unsupported
from surefoot.adapters.leaders_setup import LeadersSetup
from surefoot.adapters.lightning import logged, private
from surefoot.adapters.lightning.fetcher import Fetcher
from surefoot.adapters.lightning.hooks import BATCH, BatchHooks
from surefoot.adapters.lightning.refusals import refuse_settings
from surefoot.adapters.loop import Replayed, TrainingLoop
from surefoot.training.devices import CPU
from surefoot.training.errors import TrainingError
from surefoot.training.nested import copy_to


class Fit:
    _loop: TrainingLoop

    def __init__(self, pl: Any, job: Job, trainer: Any) -> None:
        self.hooks = BatchHooks(pl, trainer)
        self.fetcher = Fetcher(trainer, job.session.config.verifying, self._fetch)
        self._pl, self._job, self._trainer = pl, job, trainer
        self._setup = LeadersSetup(job, lambda: trainer.callbacks)
        self._zero_grad = private.take_over_zeroing(trainer)
        self._accumulate: int = trainer.accumulate_grad_batches
        self._opened = False
        self._epoch = -1  # of the present step
        self._batches: list[range] = []  # its micro-batches, by batch of Lightning's
        self._at = self._first_index = 0  # among those; and the first one's in its epoch
        self._batch_by_batch = False  # since a hook changes something in between

    def state_dict(self) -> dict[str, Any]:
        own = {"batch_by_batch": self._batch_by_batch, "made": self._setup.made}
        return own | private.loop_state(self._trainer)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batch_by_batch, self._setup.made = state["batch_by_batch"], state["made"]
        private.load_loop_state(self._trainer, state)

    def run_loop(self, run: Callable[[], None]) -> None:
        refuse_settings(self._trainer)
        try:
            run()
        except Replayed:
            return
        finally:
            self._job.on_first_lead = None
        if self._opened:
            self._loop.close()

    def _open(self) -> None:
        job, trainer = self._job, self._trainer
        self.hooks.inspect()
        self._setup.finish()
        job.on_first_lead = None if job.session.leading else self._set_up_as_leader
        steps, configs = trainer.estimated_stepping_batches, trainer.lr_scheduler_configs
        self._loop = TrainingLoop(
            job,
            self,
            self.fetcher.reading(),
            steps - trainer.global_step if 0 <= steps < math.inf else None,
            {"model": trainer.lightning_module, "trainer": trainer},
            model=trainer.lightning_module,
            optimizer=trainer.optimizers[0],
            scaler=getattr(trainer.precision_plugin, "scaler", None),
            **{f"scheduler{n or ''}": it.scheduler for n, it in enumerate(configs)},
        )
        self._loop.loads_all, self._opened = self.hooks.uses_batch, True

    def _set_up_as_leader(self) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        with self._setup.catching_up() as callbacks:
            for logger in trainer.loggers:
                getattr(logger, "experiment", None)
            for callback in callbacks:
                callback.setup(trainer, module, trainer.state.fn)
                callback.on_fit_start(trainer, module)
                callback.on_train_start(trainer, module)
        for logger in trainer.loggers:
            if isinstance(logger, self._pl.loggers.CSVLogger):
                private.continue_csv(logger)

    def _fetch(self) -> tuple[Any, bool]:
        trainer = self._trainer
        self._at += 1
        if self._at >= len(self._batches) or trainer.current_epoch != self._epoch:
            self._begin_step()
        step, numbers = self._loop.step, self._batches[self._at]
        index = self._first_index + self._at
        ends = self._at == len(self._batches) - 1 and step.batch.ends_epoch
        if self.hooks.uses_batch:
            batch = copy_to(step.load(numbers[:1])[0], CPU)
        else:  # of which Lightning may take the size
            batch = torch.empty(step.batch.sizes[numbers.start], 0, device=CPU)
        return batch, ends or index + 1 >= trainer.num_training_batches

    def _begin_step(self) -> None:
        trainer, devices = self._trainer, self._trainer.world_size
        if trainer.accumulate_grad_batches != self._accumulate:
            raise unsupported("a change of accumulate_grad_batches during the training")
        if not self._opened:
            self._open()
        step = self._loop.next_step(trainer.current_epoch != self._epoch)
        self._epoch, self._at = trainer.current_epoch, 0
        self._first_index = trainer.fit_loop.epoch_loop.batch_idx + 1
        count = min(
            len(step.batch.sizes), (trainer.num_training_batches - self._first_index) * devices
        )
        self._batches = [range(n, min(n + devices, count)) for n in range(0, count, devices)]
        if self._loop.is_last_step:
            trainer.fit_loop.epoch_loop.max_steps = trainer.global_step + 1

    def training_step(self, batch: Any, with_index: bool) -> Any:
        """Lightning's own backward pass, which follows, has nothing left to do."""
        loop, numbers, hooks = self._loop, self._batches[self._at], self.hooks

        def forward(loaded: Any, number: int) -> tuple[Tensor | None, Any]:
            given = number == numbers.start and hooks.uses_batch
            return self._forward(batch if given else loaded, number, with_index, on_device=given)

        if changed := BATCH if hooks.changed_batch(batch) else hooks.changed():
            self._note_change(changed, numbers, forward)
        if not self._at:
            self._zero_grad(self._first_index)
        first_step = not self._job.session.state.position.loop_steps
        apart = self._batch_by_batch or hooks.uses_gradients or (hooks.are_own and first_step)
        end, outputs = (
            (numbers if apart else self._batches[self._last_before_validation()]).stop,
            [],
        )
        for number in numbers:
            output, calls = loop.result(range(number, end), forward)[1]
            logged.repeat(self._trainer.lightning_module, calls)
            outputs += [] if output is None else [output]
        if self._at < len(self._batches) - 1:
            hooks.watch(loop)
        if not outputs:
            return None
        return outputs[0] | {"loss": torch.stack([it["loss"] for it in outputs]).mean()}

    def _last_before_validation(self) -> int:
        """Of this step's batches. A validation among them must see no later one's statistics."""
        trainer, last = self._trainer, len(self._batches) - 1
        loop, every = trainer.fit_loop.epoch_loop, trainer.val_check_batch
        if not (trainer.enable_validation and isinstance(every, int)):
            return last
        now = loop.total_batch_idx if trainer.check_val_every_n_epoch is None else loop.batch_idx
        return min(self._at + -(now + 1) % every, last)

    def _note_change(self, what: str, numbers: range, forward: Any) -> None:
        loop = self._loop
        if what == BATCH and len(numbers) > 1:
            remedy = "Move that to on_after_batch_transfer"
            raise unsupported("a hook that changes the batch, for several devices", remedy)
        if loop.is_computed(numbers.start) and not loop.has_same_loss(numbers.start, forward):
            raise TrainingError(
                f"A hook has changed {what} between two batches of step {loop.step.index}, which "
                "had been computed at once, and the loss depends on it. Change it only where "
                "batch_idx % accumulate_grad_batches == 0, in on_train_batch_start."
            )
        self._batch_by_batch = True
        if self._accumulate > 1:
            self._job.session.warn_once(
                f"A step's batches run one after another, since a hook changes {what} between "
                "them. The result is right, but only trainer.devices workers make it faster."
            )

    def _forward(
        self, batch: Any, number: int, with_index: bool, on_device: bool
    ) -> tuple[Tensor | None, Any]:
        trainer, strategy = self._trainer, self._trainer.strategy
        module, devices = trainer.lightning_module, trainer.world_size
        batch = copy_to(batch, CPU if self.hooks.transfers and not on_device else module.device)
        size_of = sys.modules[f"{self._pl.__name__}.utilities.data"].extract_batch_size
        with (
            private.keeping_hook_name(module),
            logged.keeping(module, lambda: size_of(batch)) as calls,
        ):
            if not on_device:
                batch = private.to_device(trainer, batch, strategy.inherited("batch_to_device"))
            index = [self._first_index + number // devices] * with_index
            output = strategy.inherited("training_step")(batch, *index)
        if output is None:
            return None, (None, calls)
        output = {"loss": output} if isinstance(output, Tensor) else dict(output)
        if not isinstance(output.get("loss"), Tensor):
            raise TrainingError('training_step must return a tensor, a dict with "loss", or None.')
        return output["loss"] / (self._accumulate * devices), (output, calls)
