"""One step of a training loop, as the script sees it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from surefoot.training.batch_scaling import BatchScaling
from surefoot.training.comm.rounds import caller
from surefoot.training.data.batching import Batch
from surefoot.training.errors import TrainingError
from surefoot.training.gradients.backward import BackwardRequest
from surefoot.training.gradients.results import read_scalars
from surefoot.training.loop_data import LoopData
from surefoot.training.session import Session
from surefoot.training.state import guards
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
        """
        session, state = self._session, self._session.state
        if session.in_round or session.loop is None or self.index != state.position.step:
            raise TrainingError("Call step.backward in that step's own body, and not in loss_fn.")
        if not state.tracked.parameters:
            raise TrainingError("No parameters are tracked. Call run.track(model=..., opt=...).")
        if scaler is not None and scaler not in state.tracked.objects.values():
            raise TrainingError("The GradScaler is not tracked. Call run.track(scaler=...).")
        batch, batching = self._data.datasets.select(self._batch, on)
        ordinal, scaling = self._calls, self._scaling
        self._calls += 1
        session.loop.trained = True
        sample_noise = not ordinal and (self.index + 1) % scaling.noise_every == 0
        request = BackwardRequest(
            loss_fn=loss_fn,
            carry=carry,
            scaler=scaler,
            batch=batch,
            on=on,
            dataset=type(batching.dataset).__name__,
            line=caller(),
            seed=session.config.seed,
            ordinal=ordinal,
            noise_steps=sample_noise * scaling.noise_every * self._batch.batches,
        )
        with self._data.loading(on), guards.run_state_unchanged(state):
            session.before_backward(request)
            result = session.strategy.backward(request)
        if result.weight:
            self._losses.append(result.scalars.pop("loss"))
        self.metrics |= result.scalars
        session.reseed("after backward", ordinal)
        return result.loss

    def log(self, **values: Any) -> None:
        """Record numbers as metrics of this step."""
        self._session.log(read_scalars(values))
