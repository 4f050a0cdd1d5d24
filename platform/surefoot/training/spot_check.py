"""One micro-batch's samples and loss, by which a worker shows that it computes as the job does."""

import dataclasses
import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.torch_private import uncompiled_calls
from surefoot.training import devices
from surefoot.training.comm.group import WorkerGroup
from surefoot.training.forward.parameters import WriteWatch
from surefoot.training.gradients.request import BackwardRequest, leaving_no_trace
from surefoot.training.state.training_state import TrainingState

# Other hardware rounds otherwise, and a GPU outside exact mode may do so from one run to the next.
_ROUNDING, _GPU_ROUNDING = 1e-4, 1e-2


@dataclass(frozen=True)
class SpotCheck:
    step: int
    layout: int  # a CRC of the samples' text and shapes
    projection: float  # of their numbers, on one fixed direction
    norm: float
    loss: float | None
    hardware: str  # random numbers, and so the loss, differ between kinds of GPU

    def difference(self, job: "SpotCheck", exact: bool) -> str | None:
        if self.step != job.step:
            return None
        if (
            self.layout != job.layout
            or abs(self.projection - job.projection) > _ROUNDING * job.norm
        ):
            return "samples"
        if self.loss is None or job.loss is None or self.hardware != job.hardware:
            return None
        rounding = _ROUNDING if exact or self.hardware == "cpu" else _GPU_ROUNDING
        close = math.isclose(self.loss, job.loss, rel_tol=rounding, abs_tol=rounding / 100)
        return None if close or (math.isnan(self.loss) and math.isnan(job.loss)) else "loss"


def take(
    request: BackwardRequest, state: TrainingState, group: WorkerGroup, *, with_loss: bool
) -> SpotCheck:
    """Of the first micro-batch. It leaves the weights, buffers and gradients as they were."""
    with group.doing("data"):
        samples = request.batch.load(0)
        summary = _Summary(state.variables.folder)
        summary.add(samples)
    with group.doing("compute"):
        loss = _loss(request, state, group) if with_loss else None
        *numbers, value = devices.read([*summary.sums, 0.0 if loss is None else loss])
    return SpotCheck(
        step=state.position.step,
        layout=summary.crc,
        projection=sum(numbers[::2]),
        norm=math.sqrt(sum(numbers[1::2])),
        loss=None if loss is None else value,
        hardware=devices.name(state.device),
    )


def _loss(request: BackwardRequest, state: TrainingState, group: WorkerGroup) -> Tensor | None:
    with leaving_no_trace(request, state) as forward_state:
        parameters = forward_state.parameters
        if not request.probed:  # so it is not known which parameters the forward pass writes
            with (
                forward_state.micro_batch(),
                uncompiled_calls(),
                parameters.watching_memory(),
                WriteWatch(parameters),
            ):
                request.forward(0, state, group)
        with forward_state.micro_batch():
            returned = request.as_loss(request.forward(0, state, group)[0], request.batch.sizes[0])
    loss = returned.get("loss") if isinstance(returned, Mapping) else returned
    return loss.detach().reshape(()) if isinstance(loss, Tensor) and loss.numel() == 1 else None


@dataclass
class _Summary:
    folder: str  # the worker's own, which differs in paths that name the same file
    crc: int = 0
    sums: list[Tensor] = field(default_factory=list)  # each leaf's projection and squared norm
    _count: int = 0

    def add(self, samples: Any) -> None:
        for leaf in _leaves(samples):
            if isinstance(leaf, Tensor):
                self._add_numbers(leaf.detach())
                leaf = list(leaf.shape)
            text = ascii(leaf).replace(self.folder, "")
            self.crc = zlib.crc32(text.encode(), self.crc)

    def _add_numbers(self, tensor: Tensor) -> None:
        dense = (
            tensor if tensor.layout == torch.strided else tensor.to_sparse_coo().coalesce().values()
        )
        flat = (dense.abs() if dense.is_complex() else dense).flatten()
        for piece in flat.split(1 << 20):
            numbers = piece.double().nan_to_num(0.0, 0.0, 0.0)
            start, self._count = self._count, self._count + len(piece)
            places = torch.arange(start, self._count, dtype=torch.float64, device=piece.device)
            self.sums += [(numbers * places.square().cos()).sum(), numbers.square().sum()]


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: repr(item[0]))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, it.name) for it in dataclasses.fields(value)]
    elif isinstance(value, np.ndarray | np.generic | float):
        array = np.asarray(value)
        numeric = array.dtype.kind in "biuf"
        value = torch.from_numpy(array.astype(np.float64)) if numeric else array.tolist()
    if isinstance(value, tuple | list):
        for item in value:
            yield from _leaves(item)
    else:
        yield value if isinstance(value, Tensor | str | bytes | int) else type(value).__name__
