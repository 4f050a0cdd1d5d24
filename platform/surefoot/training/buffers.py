"""Module buffers, such as BatchNorm's statistics, kept independent of the number of workers."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from surefoot.training import tree

Slot = tuple[nn.Module, str]
_BETWEEN = "\0"


class Buffers:
    """Puts buffers back after each micro-batch, and sets them once the step is agreed."""

    def __init__(self, slots: Mapping[str, Slot]) -> None:
        self._slots = slots
        self._held = {name: module._buffers[key] for name, (module, key) in slots.items()}
        self._before = {
            name: tensor.detach().clone()
            for name, tensor in self._held.items()
            if tensor is not None and tensor.layout == torch.strided
        }

    @torch.no_grad()
    def take(self, weight: float) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Undo a micro-batch's changes, and return them as terms of a mean and as plain values.

        A term is the flattened values times the weight, followed by the weight. One term holds all
        such buffers of a device, since a model may have hundreds, and its name lists theirs.
        """
        values, undone = {}, []
        floats: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
        for name, now in self._changed().items():
            module, key = self._slots[name]
            before, held = self._before.get(name), self._held[name]
            if before is not None and before.shape == now.shape and now.is_floating_point():
                floats[now.device][name] = now.flatten()
            else:
                values[name] = now.clone()
            module._buffers[key] = held
            if held is not None and before is not None:
                undone.append((held, before))
        terms = {}
        for device, flats in floats.items():
            one = torch.ones(1, dtype=torch.float64, device=device)
            terms[_BETWEEN.join(flats)] = torch.cat([*flats.values(), one]).mul_(weight)
        for held, before in undone:
            (held if held.shape == before.shape else held.resize_as_(before)).copy_(before)
        return terms, values

    def _changed(self) -> dict[str, Tensor]:
        # Values are compared because BatchNorm's kernel does not raise a tensor's version count.
        changed, same_shape = {}, {}
        for name, (module, key) in self._slots.items():
            now, before = module._buffers[key], self._before.get(name)
            if now is None or now.layout != torch.strided:
                continue
            if before is None or (now.shape, now.device) != (before.shape, before.device):
                # One that is not saved and changes shape is a cache, which each worker keeps.
                if key not in module._non_persistent_buffers_set:
                    changed[name] = now
            elif now.is_cuda:
                same_shape[name] = now, (now != before).any()
            elif not torch.equal(now, before):
                changed[name] = now
        if same_shape:  # one wait for the device, and not one for each buffer
            flags = torch.stack([flag for _, flag in same_shape.values()]).tolist()
            changed |= {
                n: now for (n, (now, _)), f in zip(same_shape.items(), flags, strict=True) if f
            }
        return changed

    @torch.no_grad()
    def commit(
        self, sums: Mapping[str, Tensor], firsts: Mapping[str, Tensor], weight: float
    ) -> None:
        means: dict[str, Tensor] = {}
        covered: dict[str, float] = defaultdict(float)
        for term in sorted(sums):  # several, if micro-batches changed different buffers
            names, total = term.split(_BETWEEN), sums[term] / weight
            *parts, last = total.split([*(self._before[name].numel() for name in names), 1])
            tree.add_named(means, dict(zip(names, parts, strict=True)))
            share = float(last)
            for name in names:
                covered[name] += share
        for name, flat in means.items():
            before = self._before[name]
            mean = flat.to(before.device).view(before.shape)
            if covered[name] < 1 - 1e-12:
                mean = mean + before.double() * (1 - covered[name])
            self._set(name, mean.to(before.dtype))
        for name, value in firsts.items():
            self._set(name, value)

    def _set(self, name: str, value: Tensor) -> None:
        module, key = self._slots[name]
        held = module._buffers[key]
        if held is not None and held.shape == value.shape:
            held.copy_(value)
        else:
            module._buffers[key] = value.clone()
