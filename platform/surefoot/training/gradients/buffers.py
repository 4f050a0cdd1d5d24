"""Module buffers, such as BatchNorm's statistics, kept independent of the number of workers."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from surefoot.torch_private import BufferSlot, copy_each
from surefoot.training import devices
from surefoot.training.gradients import tree
from surefoot.training.gradients.assumptions import Assumptions
from surefoot.training.gradients.results import Scalar

_SEPARATOR = "\0"
_SMALL = 1 << 16  # elements: such buffers are compared many at a time


class Buffers:
    """Puts buffers back after each micro-batch, and sets them once the round is committed."""

    def __init__(self, slots: Mapping[str, BufferSlot]) -> None:
        self._slots = slots
        self._held = {name: slot.get() for name, slot in slots.items()}
        self._before = {
            name: tensor.detach().clone()
            for name, tensor in self._held.items()
            if tensor is not None and tensor.layout == torch.strided
        }
        # The buffers on a GPU when the host last looked, and whether each had changed.
        self._seen: tuple[list[str], Tensor, list[bool]] | None = None

    @torch.no_grad()
    def take(
        self, weight: Scalar, assumptions: Assumptions | None
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Undo a micro-batch's changes, and return them as terms of a mean and as plain values.

        A term is the flattened values times the weight, followed by the weight. One term holds all
        such buffers of a device, since a model may have hundreds, and its name lists theirs.
        """
        candidates, unknown = self._maybe_changed()
        same = self._unchanged_among(unknown, assumptions) if unknown else set()
        values = {}
        floats: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
        for name, now in candidates.items():
            if name in same:
                continue
            before = self._before.get(name)
            if before is not None and before.shape == now.shape and now.is_floating_point():
                floats[now.device][name] = now.flatten()
            else:
                values[name] = now.clone()
        terms = {}
        for device, flats in floats.items():
            one = torch.ones(1, dtype=torch.float64, device=device)
            factor = weight.to(device) if isinstance(weight, Tensor) else weight
            terms[_SEPARATOR.join(flats)] = torch.cat([*flats.values(), one]).mul_(factor)
        self._put_back(candidates)
        return terms, values

    def undo(self) -> None:
        self._put_back(self._maybe_changed()[0])

    def _maybe_changed(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The buffers that may have changed, and those of them about which only a GPU can tell."""
        # Values are compared because BatchNorm's kernel does not raise a tensor's version count.
        candidates, unknown = {}, {}
        for name, slot in self._slots.items():
            now, before = slot.get(), self._before.get(name)
            if now is None or now.layout != torch.strided:
                continue
            if before is None or (now.shape, now.device) != (before.shape, before.device):
                # One that is not saved and changes shape is a cache, which each worker keeps.
                if slot.persistent:
                    candidates[name] = now
            elif not now.is_cpu:
                candidates[name] = unknown[name] = now
            elif not torch.equal(now, before):
                candidates[name] = now
        return candidates, unknown

    def _unchanged_among(self, now: dict[str, Tensor], assumptions: Assumptions | None) -> set[str]:
        names, changed = self._compare(now)
        if assumptions is not None and self._seen is not None and self._seen[0] == names:
            assumptions.add((changed == self._seen[1]).all())
        else:
            self._seen = names, changed, changed.tolist()
        return {name for name, has in zip(names, self._seen[2], strict=True) if not has}

    def _compare(self, now: dict[str, Tensor]) -> tuple[list[str], Tensor]:
        alike: dict[object, list[str]] = defaultdict(list)
        for name, it in now.items():
            alike[(it.shape, it.dtype, it.device) if it.numel() <= _SMALL else name].append(name)
        flags, device = [], next(iter(now.values())).device
        for names in alike.values():
            differs = _rows(now, names) != _rows(self._before, names)
            flags.append(differs.reshape(len(names), now[names[0]].numel()).any(1).to(device))
        return [name for names in alike.values() for name in names], torch.cat(flags)

    def _put_back(self, names: Iterable[str]) -> None:
        targets, sources = [], []
        for name in names:
            held, before = self._held[name], self._before.get(name)
            self._slots[name].set(held)
            if held is not None and before is not None and not _is_expanded(held):
                # `data`, since one that never changed may be part of a graph that the script keeps.
                targets.append(
                    (held if held.shape == before.shape else held.resize_as_(before)).data
                )
                sources.append(before)
        if targets:
            with torch.inference_mode():  # or one that was made in that mode could not be written
                copy_each(targets, sources)

    @torch.no_grad()
    def commit(
        self, sums: Mapping[str, Tensor], values: Mapping[str, Tensor], weight: float
    ) -> None:
        means: dict[str, Tensor] = {}
        covered: dict[str, float] = defaultdict(float)
        terms = sorted(sums)  # several, if micro-batches changed different buffers
        totals = [sums[term] / weight for term in terms]
        shares = devices.read(total[-1] for total in totals)
        for term, total, share in zip(terms, totals, shares, strict=True):
            names = term.split(_SEPARATOR)
            parts = total[:-1].split([self._before[name].numel() for name in names])
            tree.add_named(means, dict(zip(names, parts, strict=True)))
            for name in names:
                covered[name] += share
        for name, flat in means.items():
            before = self._before[name]
            mean = flat.to(before.device).view(before.shape)
            if covered[name] < 1 - 1e-12:
                mean = mean + before.double() * (1 - covered[name])
            self._set(name, mean.to(before.dtype))
        for name, value in values.items():
            self._set(name, value)

    def _set(self, name: str, value: Tensor) -> None:
        held = self._slots[name].get()
        if held is not None and held.shape == value.shape:
            held.copy_(value)
        else:
            self._slots[name].set(value.clone())


def _rows(tensors: Mapping[str, Tensor], names: list[str]) -> Tensor:
    return torch.stack([tensors[n] for n in names]) if len(names) > 1 else tensors[names[0]][None]


def _is_expanded(tensor: Tensor) -> bool:
    """Such a tensor cannot be written in place, by the script either."""
    return any(s == 0 and n > 1 for s, n in zip(tensor.stride(), tensor.shape, strict=True))
