"""One call of `Trainer.train`.

Its loop keeps its place in local variables. So a worker that has joined is given no batches, and
its callbacks no events, until that loop has counted up to the job's place.
"""

import logging
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any

from surefoot.adapters import random_state
from surefoot.adapters.job import Job
from surefoot.adapters.leaders_setup import LeadersSetup
from surefoot.adapters.loaders import Reading
from surefoot.adapters.loop import Replayed, TrainingLoop
from surefoot.adapters.transformers import private
from surefoot.adapters.transformers.micro_batches import MicroBatches

_NO_SAMPLES = "There seems not to be a single sample"


class Training:
    def __init__(self, job: Job, trainer: Any, base: type) -> None:
        self._job, self._trainer, self._base = job, trainer, base
        self._loop: TrainingLoop | None = None
        self._setup = LeadersSetup(job, lambda: trainer.callback_handler.callbacks)
        # Places are an epoch and a call of `get_batch_samples` in it, both counted in this run.
        self._here, self._job_at = (-1, 0), (0, 0)
        self._first_epoch = self._batches = self._seen = 0  # the last two, of an epoch
        self._skipped = 0  # this epoch's batches that the job had before this worker joined
        self._epoch_is_over = False
        self._control: Any = None  # the job's, while this worker counts up
        self._output: Any = None

    def state_dict(self) -> dict[str, Any]:
        names = ("_job_at", "_seen", "_output")
        return {name: getattr(self, name) for name in names} | {"made": self._setup.made}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._job_at, self._seen, self._output = state["_job_at"], state["_seen"], state["_output"]
        self._setup.made = state["made"]

    def run(self, train: Callable[[], Any]) -> Any:
        trainer, utilities = self._trainer, sys.modules["transformers.trainer_utils"]
        with self._hooked():
            try:
                output = train()
            except Replayed:
                if trainer.neftune_noise_alpha is not None:
                    trainer.neftune_hook_handle.remove()
                return utilities.TrainOutput(*self._output)
        self._output = list(output)
        if self._loop is not None:
            self._loop.close()
        return output

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        trainer, events = self._trainer, self._trainer.callback_handler.call_event
        log, given = (
            logging.getLogger("transformers.trainer"),
            trainer.args.gradient_accumulation_steps,
        )
        self._micro_batches = MicroBatches(self._job, trainer, self._base)
        with ExitStack() as stack:
            stack.callback(setattr, trainer.args, "gradient_accumulation_steps", given)
            trainer.args.gradient_accumulation_steps *= self._job.devices or 1
            stack.callback(setattr, events, "before", events.before)
            events.before = self._before_event
            stack.callback(log.removeFilter, self._is_worth_logging)
            log.addFilter(self._is_worth_logging)
            hooks = self._micro_batches.hooks() | {"get_batch_samples": self._get_batch_samples}
            hooks[private.RUN_EPOCH] = partial(private.run_epoch, trainer, lambda: self._skipped)
            for name, hook in hooks.items():
                stack.callback(vars(trainer).pop, name)
                setattr(trainer, name, hook)
            stack.callback(setattr, self._job, "on_first_lead", None)
            yield

    def _is_worth_logging(self, record: logging.LogRecord) -> bool:
        return self._control is None or _NO_SAMPLES not in str(record.msg)

    def _before_event(self, event: str) -> bool:
        state = self._trainer.state
        if event == "on_epoch_begin":
            self._here, self._epoch_is_over, self._skipped = (self._here[0] + 1, 0), False, 0
        elif event == "on_step_end":
            assert self._loop is not None
            self._seen += len(self._loop.step.batch.sizes)
            state.epoch = self._first_epoch + self._here[0] + self._seen / self._batches
            self._trainer.control.should_training_stop |= self._loop.is_last_step
        return self._control is None

    def _get_batch_samples(self, _iterator: Any, _count: int, device: Any) -> tuple[list[Any], Any]:
        here, trainer = self._here, self._trainer
        self._here = here[0], here[1] + 1
        if self._epoch_is_over:
            return [], None
        if self._control is None:
            new_epoch = here[0] != self._job_at[0]
            self._job_at, self._seen = here, 0 if new_epoch else self._seen
            self._loop = self._loop or self._open()
            self._loop.next_step(new_epoch)
            if self._job_at != here:
                self._control, trainer.control = trainer.control, type(trainer.control)()
        if self._job_at != here:
            self._skipped += trainer.args.gradient_accumulation_steps
            return [], None
        assert self._loop is not None
        if self._control is not None:
            self._control, trainer.control = None, self._control
            self._loop.step.overlook_changes_to_data()  # each epoch on the way had its `set_epoch`
            random_state.set_state(self._job.random.state)  # it may have loaded a checkpoint's
        self._epoch_is_over = self._loop.step.batch.ends_epoch
        return self._micro_batches.begin_step(self._loop, device)

    def _open(self) -> TrainingLoop:
        job, trainer = self._job, self._trainer
        state, per_step = trainer.state, trainer.args.gradient_accumulation_steps
        loader = private.plain_loader(trainer.callback_handler.train_dataloader)
        self._batches = state.max_steps * per_step
        with suppress(TypeError):
            self._batches = len(loader)
        self._first_epoch, steps = divmod(state.global_step, math.ceil(self._batches / per_step))
        self._seen = 0 if trainer.args.ignore_data_skip else steps * per_step
        self._setup.finish()
        job.on_first_lead = None if job.session.leading else self._set_up_as_leader
        loop = TrainingLoop(
            job,
            self,
            Reading(loader, per_step, skip=self._seen),
            state.max_steps - state.global_step,
            {"trainer": trainer},
            model=trainer.model,
            optimizer=getattr(trainer.optimizer, "optimizer", trainer.optimizer),
            scheduler=trainer.lr_scheduler,
            scaler=trainer.accelerator.scaler,
        )
        loop.loads_all = private.counts_items_itself(trainer, self._base)
        return loop

    def _set_up_as_leader(self) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        names = ("model", "processing_class", "optimizer", "lr_scheduler", "train_dataloader")
        more = {name: getattr(handler, name) for name in (*names, "eval_dataloader")}
        trackers = [it for it in handler.callbacks if ".integrations." in it.__module__]
        with self._setup.catching_up() as copies:
            for tracker in trackers:
                private.forget_setup(tracker)
            for callback in chain(trackers, copies):
                callback.on_train_begin(
                    trainer.args, trainer.state, type(trainer.control)(), **more
                )
