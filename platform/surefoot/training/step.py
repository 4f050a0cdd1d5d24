"""One step of a training loop, as the script sees it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from surefoot.training.batch_scaling import BatchScaling
from surefoot.training.comm.rounds import caller
from surefoot.training.data.batching import Batch
from surefoot.training.errors import TrainingError
from surefoot.training.gradients import hooks
from surefoot.training.gradients.backward import BackwardResult
from surefoot.training.gradients.request import BackwardRequest
from surefoot.training.loop_data import LoopData
from surefoot.training.losses.whole_batch import WholeBatch, modules_of, site_of
from surefoot.training.session import Session
from surefoot.training.variables.kinds import Public


class Step(Public):
    """Yielded by `run.steps`.

    Attributes:
        index: Counted from 0, and on across loops.
        epoch: Counted likewise.
        ends_epoch: Whether this is its epoch's last step.
        progress: The part of this loop that is done, from 0 up to 1; None if its length is unknown.
        metrics: The means of the other scalars that `loss_fn` has returned in this step.
    """

    def __init__(
        self,
        session: Session,
        data: LoopData,
        batch: Batch,
        scaling: BatchScaling,
        losses: list[float],
    ) -> None:
        """The loss of each `backward` is added to `losses`."""
        position = session.state.position
        self.index = position.step
        self.epoch = position.epoch
        self.ends_epoch = batch.ends_epoch
        self.progress = position.progress / scaling.length if scaling.length else None
        self.metrics: dict[str, float] = {}
        self._session = session
        self._data = data
        self._batch = batch
        self._scaling = scaling
        self._calls = 0
        self._losses = losses

    def backward(
        self,
        loss_fn: Callable[..., Any],
        *,
        encode: Callable[[Any], Any] | None = None,
        per_micro_batch: bool = False,
        on: str | None = None,
        carry: bool = False,
        scaler: Any = None,
    ) -> Tensor:
        """Add the whole batch's gradient to `.grad`, and return its mean loss.

        `loss_fn(batch)` gets one micro-batch, on any worker, and again after a failure. It returns
        that micro-batch's mean loss; or a dict with "loss", an optional "weight" and other scalars;
        or None to skip it. With `carry`, it is `loss_fn(batch, carry)`, and returns its next state
        under "carry". `scaler` is a tracked `GradScaler`. In a loop over several datasets, `on`
        names one; without it, `batch` is a dict with a micro-batch of each.

        With `encode`, that gets the micro-batches, and `loss_fn` its outputs for the whole batch.
        `per_micro_batch` accepts a loss that depends on how the batch is cut.
        """
        session, state = self._session, self._session.state
        if session.in_round or session.loop is None or self.index != state.position.step:
            raise TrainingError("Call step.backward in that step's own body, and not in loss_fn.")
        if not state.tracked.parameters:
            raise TrainingError("No parameters are tracked. Call run.track(model=..., opt=...).")
        if scaler is not None and scaler not in state.tracked.objects.values():
            raise TrainingError("The GradScaler is not tracked. Call run.track(scaler=...).")
        if encode is not None and carry:
            raise TrainingError("step.backward takes encode or carry=True, but not both.")
        sync = session.config.sync
        if carry and sync.asynchronous:
            raise TrainingError(
                "carry=True passes state from one step to the next, but with an asynchronous sync "
                "those are on different workers. Use sync: diloco, or remove sync."
            )
        if encode is not None and sync.periodic and not sync.asynchronous:
            raise TrainingError(
                "encode needs one model for the whole batch, but with the spec's periodic sync "
                "each worker has its own. Remove sync, or use per_micro_batch=True and no encode."
            )
        batch, batching = self._data.datasets.select(self._batch, on)
        ordinal, noise_steps = self._count_call()
        line, name, function = caller(), "encode" if encode else "loss_fn", encode or loss_fn
        site = site_of(line, ordinal, function)
        request = BackwardRequest(
            loss_fn=loss_fn,
            encode=encode,
            per_micro_batch=per_micro_batch,
            carry=carry,
            scaler=scaler,
            batch=batch,
            on=on,
            dataset=type(batching.dataset).__name__,
            line=line,
            cut=len(batch.sizes) > batch.batches,
            modules=modules_of(session, site, name, function),
            probed=state.position.plans.get(site, {}).get("probed", False),
            seed=session.config.seed,
            ordinal=ordinal,
            noise_steps=noise_steps,
        )
        with self._data.loading(on):
            session.before_backward(request)
            result = WholeBatch(session, site, request).backward()
        return self._finish(result, ordinal)

    def _count_call(self) -> tuple[int, int]:
        """Which `backward` of the step this is, and for how many steps it samples the noise."""
        assert self._session.loop is not None
        ordinal, every = self._calls, self._scaling.noise_every
        self._calls += 1
        self._session.loop.trained = True
        return ordinal, (
            not ordinal and (self.index + 1) % every == 0
        ) * every * self._batch.batches

    def _finish(self, result: BackwardResult, ordinal: int) -> Tensor:
        session = self._session
        if result.hooked:
            session.reseed("gradient hooks", ordinal)
            hooks.accumulate(result.hooked)
        loss = result.scalars.pop("loss")
        if result.weight:
            self._losses.append(loss)
        self.metrics |= result.scalars
        session.reseed("after backward", ordinal)
        return result.loss

    def log(self, **values: Any) -> None:
        """Record numbers as metrics of this step; and text, images and histograms."""
        self._session.log_any(values)
