"""A Trainer's `training_step`, run for each micro-batch on one worker."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from surefoot.adapters.job import Job, unsupported
from surefoot.adapters.loop import TrainingLoop
from surefoot.adapters.transformers import private
from surefoot.training import devices
from surefoot.training.nested import copy_to


class _Placeholder(dict[str, Any]):
    """What the Trainer's loop gets, since most workers never load that micro-batch."""

    def __init__(self, number: int) -> None:
        self.number, self.flos, self.tokens = number, 0, 0


class _NoGradients(TorchFunctionMode):
    """Between `accelerator.backward` and the end of `training_step`, where there are none yet."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__self__", None) is Tensor.grad:
            raise unsupported(
                "a training_step that uses gradients after its backward pass",
                "Move that to a callback's on_pre_optimizer_step",
            )
        return func(*args, **kwargs or {})


class MicroBatches:
    def __init__(self, job: Job, trainer: Any, base: Any) -> None:
        self._job, self._trainer, self._base = job, trainer, base
        self._given: list[Any] | None = None  # by a subclass's `get_batch_samples`
        self._count = 0

    def hooks(self) -> dict[str, Callable[..., Any]]:
        """To be set on the trainer, where they hide its class's methods."""
        return {
            "training_step": self._training_step,
            "floating_point_ops": self._floating_point_ops,
            private.TRACK_TOKENS: self._track_tokens,
        }

    def _own(self, method: str, *arguments: Any) -> Any:
        return getattr(type(self._trainer), method)(self._trainer, *arguments)

    def begin_step(self, loop: TrainingLoop, device: Any) -> tuple[list[Any], Any]:
        """What `get_batch_samples` returns."""
        self._loop, self._count, self._given = loop, len(loop.step.batch.sizes), None
        trainer, items = self._trainer, None
        if loop.loads_all:
            batches = (copy_to(it, device) for it in loop.step.load(range(self._count)))
            self._given, items = self._own("get_batch_samples", batches, self._count, device)
            if len(self._given) != self._count:
                raise unsupported("a get_batch_samples that changes the number of batches")
        elif trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None:
            with self._job.random.put_aside():
                items = self._count_items(device)
        return [_Placeholder(number) for number in range(self._count)], items

    def _count_items(self, device: Any) -> Tensor | None:
        """The labels of the whole step, by which each micro-batch's loss is divided."""
        session, step = self._job.session, self._loop.step

        def count() -> list[Any]:
            numbers = range(self._count) if session.alone else session.group.share(self._count)
            batches = step.load(numbers)
            found = self._own("get_batch_samples", iter(batches), len(batches), devices.CPU)[1]
            return [None if found is None else torch.as_tensor(found)] * bool(batches)

        if session.alone:
            with session.sharing_out():
                parts = [count()]
        else:
            parts = self._job.gather("the count of a step's labels", count)
        counts = [it for part in parts for it in part]
        if any(it is None for it in counts):
            return None
        return devices.copy(torch.stack(counts).sum(0), device)

    def _training_step(self, model: Any, placeholder: Any, items: Any = None) -> Tensor:
        if not isinstance(placeholder, _Placeholder):
            return self._own("training_step", model, placeholder, items)
        trainer, numbers = self._trainer, range(placeholder.number, self._count)
        if not self._loop.is_computed(placeholder.number):  # on idle workers too
            model.train()
            trainer.optimizer.train()
        _, more = self._loop.result(numbers, lambda *given: self._forward(model, items, *given))
        returned, placeholder.flos, placeholder.tokens, logs = more
        for arguments, keywords in logs:
            trainer.log(*arguments, **keywords)
        return returned

    def _forward(self, model: Any, items: Any, batch: Any, number: int) -> tuple[Tensor, Any]:
        trainer, losses, logs = self._trainer, list[Tensor](), list[Any]()
        inputs = copy_to(batch if self._given is None else self._given[number], trainer.args.device)
        with ExitStack() as stack:

            def backward(loss: Tensor, **_: Any) -> None:
                losses.append(loss / trainer.accelerator.gradient_accumulation_steps)
                if type(trainer).training_step is not self._base.training_step:
                    stack.enter_context(_NoGradients())

            stack.callback(vars(trainer.accelerator).pop, "backward")
            stack.callback(vars(trainer).pop, "log")
            trainer.accelerator.backward = backward
            trainer.log = lambda *arguments, **keywords: logs.append((arguments, keywords))
            returned = self._own("training_step", model, inputs, items)
        if not losses:
            raise unsupported("a training_step that does not call self.accelerator.backward(loss)")
        flos = float(self._own("floating_point_ops", inputs))
        more = returned, flos, private.tokens_in(trainer, inputs), logs
        return sum(losses[1:], losses[0]), more

    def _floating_point_ops(self, inputs: Any) -> Any:
        if isinstance(inputs, _Placeholder):
            return inputs.flos
        return self._own("floating_point_ops", inputs)

    def _track_tokens(self, inputs: _Placeholder) -> None:
        self._trainer.state.num_input_tokens_seen += inputs.tokens
