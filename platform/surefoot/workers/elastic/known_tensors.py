"""The tensors of a state that need not be sent to a joiner: zeros, and weights that it has."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from surefoot.checkpoints.codec import Spares
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.training import devices
from surefoot.training.errors import TrainingError
from surefoot.training.state.training_state import TrainingState
from surefoot.workers.elastic.flatten import bytes_of
from surefoot.workers.elastic.state_transfer import PACKED_BELOW, ZERO, Label

_CPU_CHUNK, _GPU_CHUNK = 1 << 17, 1 << 20  # words: to stay in the cache; to launch few kernels


class KnownTensors:
    """A label is a weight's name, and a digest of its layout and its bytes."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._digests: dict[str, str] = {}  # a joiner's own

    def label(self, snapshot: Snapshot) -> dict[int, Label]:
        """By place in a snapshot that holds this worker's live tensors."""
        state, tensors = self._state, snapshot.tensors
        places = {_memory(tensor): place for place, tensor in enumerate(tensors)}
        labels = {}
        for name, weight in self._weights(all_of_them=not state.position.step).items():
            if (place := places.get(_memory(weight))) is not None:
                labels[place] = Label(name, self._digest(weight))
        gradients = _large(it.grad for it in state.tracked.parameters.values())
        sent = [places[key] for it in gradients if (key := _memory(it)) in places]
        # Most are settled by their first bytes.
        for end in (PACKED_BELOW, None):
            found = devices.read(bytes_of(tensors[place])[:end].max() for place in sent)
            sent = [place for place, most in zip(sent, found, strict=True) if not most]
        return labels | dict.fromkeys(sent, ZERO)

    def prepare(self) -> None:
        """A joiner does this at the call where it waits, while the others still train."""
        weights = self._weights(all_of_them=False)
        self._digests = {name: self._digest(weight) for name, weight in weights.items()}

    def reserve(self) -> Spares:
        """Host memory for what will surely be sent. Supplying its pages takes longer than that."""
        tracked, spares = self._state.current(), []
        with suppress(TrainingError):
            groups = [it for each in tracked.optimizers.values() for it in each.param_groups]
            with_moments = {it for group in groups if "betas" in group for it in group["params"]}
            for it in _large(tracked.parameters.values()):
                if it.is_cpu and it.requires_grad and it.is_contiguous():
                    spares += [torch.zeros_like(it) for _ in range(1 + 2 * (it in with_moments))]
        return Spares(spares)

    def find(self, labels: Iterable[Label]) -> dict[Label, Tensor]:
        """The bytes of those weights that this worker has too. They are not copied."""
        weights = self._weights(all_of_them=True)
        return {
            label: bytes_of(weights[name].detach())
            for label in labels
            if (name := label.name) in weights
            and label.digest == (self._digests.get(name) or self._digest(weights[name]))
        }

    def _weights(self, all_of_them: bool) -> dict[str, Tensor]:
        """Once training has begun, only those without a gradient can be a joiner's own."""
        with suppress(TrainingError):  # a lazy module, which has until the loop to be called
            named = dict(self._state.current().weights())
            large = set(_large(named.values()))
            return {
                name: it
                for name, it in named.items()
                if it in large and (all_of_them or not it.requires_grad)
            }
        return {}

    def _digest(self, weight: Tensor) -> str:
        """At another call, the joiner's script would run on, and could change what it has lent."""
        layout = self._state.position.call, weight.dtype, weight.shape, weight.stride()
        return hashlib.sha256(repr((layout, weight.is_cpu, _sums(weight))).encode()).hexdigest()


def _large(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    """Those that travel by themselves, and lie in one piece of memory, in whole words."""
    return [
        it
        for it in tensors
        if it is not None
        and type(it) in (Tensor, torch.nn.Parameter)
        and it.layout == torch.strided
        and not (it.is_complex() or it.is_quantized or it.is_meta)
        and it.nbytes >= PACKED_BELOW
        and it.nbytes % 4 == it.storage_offset() * it.itemsize % 4 == 0
        and it.permute(it.dim_order()).is_contiguous()
    ]


def _memory(tensor: Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.data_ptr(), tensor.nbytes


def _sums(tensor: Tensor) -> list[int]:
    """A multilinear hash of each chunk, on the tensor's device.

    Two chunks that differ, if only in their order, have the same one with a chance of 2**-33.
    """
    words, keys = bytes_of(tensor.detach()).view(torch.int32), _keys(tensor.device)
    sums = [chunk.long().mul_(keys[: len(chunk)]).sum() for chunk in words.split(len(keys))]
    return torch.stack(sums).tolist()


@cache
def _keys(device: torch.device) -> Tensor:
    count = _CPU_CHUNK if device == devices.CPU else _GPU_CHUNK
    data = bytearray(hashlib.shake_128(b"surefoot").digest(8 * count))
    return torch.frombuffer(data, dtype=torch.int64).to(device)
