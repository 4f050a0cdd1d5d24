"""Says, once, if a job's micro-batches are finer than its workers need, and what that costs.

A micro-batch's time is taken to be a fixed part and a part for each sample. Timing half of one
tells them apart, and unlike a larger one it cannot run out of memory.
"""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

import torch
from torch import Tensor

from surefoot.torch_private import uncompiled_calls
from surefoot.training import devices
from surefoot.training.forward.state import ForwardState
from surefoot.training.gradients import hooks
from surefoot.training.gradients.request import BackwardRequest, leaving_no_trace
from surefoot.training.gradients.results import loss_in
from surefoot.training.nested import copy_to
from surefoot.training.progress import Progress
from surefoot.training.session import Session

_WARM_UP, _WATCHED = 10.0, 20.0  # seconds of training
_WORTH_SAYING = 0.05  # of a step
_UNLIKE = 1.5  # times a real micro-batch's time: the model is compiled, and was not here
_REPEATS = 3


class MicroBatchAdvice:
    def __init__(self, session: Session, most_workers: int, say: Callable[[str], None]) -> None:
        self._session, self._most_workers, self._say = session, most_workers, say
        self._start: tuple[float, float, int] | None = None
        # With scaling the batch grows with the workers, and with shards memory is short. An
        # asynchronous worker takes whole steps.
        config = session.config
        self._done = bool(config.scaling or config.shard or config.sync.asynchronous)

    def before_backward(self, request: BackwardRequest) -> None:
        """On the leader."""
        progress = self._session.progress
        if self._done or progress.elapsed() < _WARM_UP or not request.probed:
            return
        self._start = self._start or _totals(progress)
        seconds, computing, computed = (
            now - then for now, then in zip(_totals(progress), self._start, strict=True)
        )
        if seconds < _WATCHED or not computed:
            return
        self._done, sizes = True, request.batch.sizes
        plain = not (request.encode or request.carry or request.in_order or request.per_micro_batch)
        if not plain or request.on or sizes[0] < 2 or len(sizes) <= self._most_workers:
            return
        with suppress(Exception):  # the function may take only its usual size
            whole, half = self._time(request, [sizes[0], sizes[0] // 2])
            each = max(0.0, whole - half) / (sizes[0] - sizes[0] // 2)
            fixed = max(0.0, 1 - each * sizes[0] / whole)
            saved = fixed * (1 - self._most_workers / len(sizes)) * computing / seconds
            if saved >= _WORTH_SAYING and whole <= _UNLIKE * computing / computed:
                size = math.ceil(sum(sizes) / self._most_workers)
                self._say(
                    f"A step has {len(sizes)} micro-batches, and workers.max is "
                    f"{self._most_workers}. With micro_batch_size={size}, if that fits in memory, "
                    f"it would take about {saved:.0%} less time."
                )

    def _time(self, request: BackwardRequest, sizes: list[int]) -> list[float]:
        """The least seconds for a forward and a backward pass over each of these many samples."""
        session, parameters = self._session, self._session.state.tracked.parameters
        with ExitStack() as stack:
            for context in (session.sharing_out(), uncompiled_calls(), hooks.suspended(parameters)):
                stack.enter_context(context)
            forward = stack.enter_context(leaving_no_trace(request, session.state))
            for it in (it for it in parameters.values() if it.requires_grad):
                stack.enter_context(it.register_post_accumulate_grad_hook(hooks.OwnHook(_drop)))
            turns = [[self._pass(request, forward, it) for it in sizes] for _ in range(_REPEATS)]
        return list(map(min, zip(*turns, strict=True)))

    def _pass(self, request: BackwardRequest, forward: ForwardState, size: int) -> float:
        session = self._session
        with session.group.doing("compute"), forward.micro_batch(), torch.enable_grad():
            batch = copy_to(request.batch.recut([(0, range(size))], 0), session.state.device)
            started, loss = time.perf_counter(), loss_in(request.loss_fn(batch))
            assert loss is not None
            loss.backward()
            devices.read([loss.detach().reshape(())])  # which waits for a GPU
            return time.perf_counter() - started


def _totals(progress: Progress) -> tuple[float, float, int]:
    return progress.elapsed(), progress.computing, progress.computed


def _drop(parameter: Tensor) -> None:
    """At the cost of adding it to a sum."""
    if (gradient := parameter.grad) is not None and not gradient.is_sparse:
        gradient.add_(gradient)
    parameter.grad = None
