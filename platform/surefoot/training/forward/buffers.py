"""Module buffers, such as BatchNorm's statistics, kept independent of the number of workers."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from surefoot.torch_private import BufferSlot, copy_each, version
from surefoot.training import devices
from surefoot.training.errors import TrainingError
from surefoot.training.forward import changes
from surefoot.training.forward.assumptions import Assumptions
from surefoot.training.forward.changes import Changes

_SEPARATOR = "\0"
CALLS = "num_batches_tracked"  # of a BatchNorm
_SMALL = 1 << 16  # elements: such buffers are compared many at a time


class Buffers:
    """Puts buffers back after each micro-batch, and sets them once the round is committed."""

    def __init__(self, slots: Mapping[str, BufferSlot], rules: Mapping[str, str]) -> None:
        self._slots = slots
        self._rules = rules
        self._held = {name: slot.get() for name, slot in slots.items()}
        self._before = {
            name: tensor.detach().clone()
            for name, tensor in self._held.items()
            if tensor is not None and tensor.layout == torch.strided
        }
        # The buffers on a GPU when the host last looked, and whether each had changed.
        self._seen: tuple[list[str], Tensor, list[bool]] | None = None
        # For these rules, a micro-batch that writes the value that was there still counts.
        self._versions = {
            name: version(held)
            for name, rule in rules.items()
            if rule in ("min", "max") and (held := self._held[name]) is not None
        }

    @torch.no_grad()
    def take(
        self,
        weight: float | Tensor,
        assumptions: Assumptions | None,
        skipping: Collection[str] = (),
        place: tuple[int, int] | None = None,
    ) -> Changes:
        """Undo a micro-batch's changes, and return them.

        A term of a mean is the flattened values times the weight, followed by the weight. One term
        holds all such buffers of a device, since a model may have hundreds, and its name lists all.
        With a `place`, which is a number among so many micro-batches, that mean is what BatchNorm
        would reach by taking them in order.
        """
        candidates, unknown = self._maybe_changed()
        unknown = {n: it for n, it in unknown.items() if self._rules.get(n) not in skipping}
        same = self._unchanged_among(unknown, assumptions) if unknown else set()
        changed = {name: now for name, now in candidates.items() if name not in same}
        changed |= self._written()
        found: Changes = {}
        means: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
        for name, now in changed.items():
            rule = self._rules.get(name, "same")
            if rule in skipping:
                continue
            if rule == "mean":
                means[now.device][name] = self._fitting(name, now).flatten()
            elif rule == "sum":
                change = changes.widened(self._fitting(name, now))
                found[rule, "buffer", name] = change.sub_(changes.widened(self._before[name]))
            elif rule == "same":
                found[rule, "buffer", name] = [now.clone(), now.new_ones((), dtype=torch.int64)]
            else:
                found[rule, "buffer", name] = now.clone()
        for device, flats in means.items() if isinstance(weight, Tensor) or weight else ():
            one = torch.ones(1, dtype=torch.float64, device=device)
            factor = weight.to(device) if isinstance(weight, Tensor) else weight
            term = torch.cat([*flats.values(), one])
            if place is not None and place[1] > 1:
                self._weigh_by_place(term[:-1], list(flats), *place)
            found["mean", "buffer", _SEPARATOR.join(flats)] = term.mul_(factor)
        self._put_back(candidates | changed)
        return found

    def _weigh_by_place(self, flat: Tensor, names: list[str], number: int, count: int) -> None:
        """Each later call of a BatchNorm would shrink this micro-batch's change by its momentum."""
        counters = [f"{name.rpartition('.')[0]}.{CALLS}" for name in names]
        now: list[Any] = [self._slots[name].get() for name in counters]
        calls = torch.stack(now) - torch.stack([self._before[name] for name in counters])
        norms: list[Any] = [self._slots[name].module for name in names]
        kept = [
            1.0 if it.endswith(CALLS) else 1 - n.momentum
            for it, n in zip(names, norms, strict=True)
        ]
        sizes = torch.tensor([self._before[name].numel() for name in names], device=devices.CPU)
        decay = devices.copy(torch.tensor(kept, dtype=flat.dtype, device=devices.CPU), flat.device)
        factors = (count * decay ** (calls * (count - 1 - number))).repeat_interleave(
            devices.copy(sizes, flat.device), output_size=len(flat)
        )
        before = torch.cat([self._before[name].flatten().to(flat) for name in names])
        flat.sub_(before).mul_(factors).add_(before)

    def _written(self) -> dict[str, Tensor]:
        found = {}
        for name, before in self._versions.items():
            now, held = self._slots[name].get(), self._held[name]
            if now is not None and held is not None and (now is not held or version(now) != before):
                found[name], self._versions[name] = now, version(held)
        return found

    def _fitting(self, name: str, now: Tensor) -> Tensor:
        if name not in self._before or self._before[name].shape != now.shape:
            raise TrainingError(
                f"The forward pass gives the buffer {name} another shape, so the rule "
                f"{self._rules[name]!r} cannot merge it. Register it with its final shape."
            )
        return now

    def undo(self) -> None:
        self._put_back(self._maybe_changed()[0] | self._written())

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
    def commit(self, merged: Changes, weight: float) -> None:
        """`weight` is that of all micro-batches together."""
        terms = {}  # several, if micro-batches changed different buffers
        for rule, name, value in changes.of(merged, "buffer"):
            if rule == "mean":
                terms[name] = value / weight
            elif rule == "sum":
                before = self._before[name]
                set_buffer(self._slots[name], (before + value.to(before.device)).to(before.dtype))
            else:
                set_buffer(self._slots[name], value[0] if rule == "same" else value)
        self._set_means(terms)

    def _set_means(self, terms: Mapping[str, Tensor]) -> None:
        means: dict[str, Tensor] = {}
        covered: dict[str, float] = defaultdict(float)
        shares = devices.read(total[-1] for total in terms.values())
        for (term, total), share in zip(terms.items(), shares, strict=True):
            names = term.split(_SEPARATOR)
            parts = total[:-1].split([self._before[name].numel() for name in names])
            for name, part in zip(names, parts, strict=True):
                means[name] = means[name].add_(part) if name in means else part
                covered[name] += share
        for name, flat in means.items():
            before = self._before[name]
            mean = flat.to(before.device).view(before.shape)
            if covered[name] < 1 - 1e-12:
                mean = mean + before.double() * (1 - covered[name])
            whole = not (before.is_floating_point() or before.is_complex())
            set_buffer(self._slots[name], (mean.round() if whole else mean).to(before.dtype))


@torch.no_grad()
def set_buffer(slot: BufferSlot, value: Tensor) -> None:
    held = slot.get()
    if held is not None and held.shape == value.shape:
        held.copy_(value)
    else:
        slot.set(value.clone())


def _rows(tensors: Mapping[str, Tensor], names: list[str]) -> Tensor:
    return torch.stack([tensors[n] for n in names]) if len(names) > 1 else tensors[names[0]][None]


def _is_expanded(tensor: Tensor) -> bool:
    """Such a tensor cannot be written in place, by the script either."""
    return any(s == 0 and n > 1 for s, n in zip(tensor.stride(), tensor.shape, strict=True))
