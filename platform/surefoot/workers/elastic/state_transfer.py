"""Passes a job's state to the workers that join it.

It goes along a chain: from its source to the first joiner, who passes each chunk on to the next.
The other members take no part. What lies on the source's GPU goes straight from there, over NCCL.
A joiner is not sent what its label lets it make or find for itself.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.checkpoints.codec import Spares, as_bytes, as_tensor
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.training import devices
from surefoot.training.comm.transport import Pending, Transport
from surefoot.training.devices import CPU
from surefoot.workers.elastic.flatten import TensorSpec, bytes_of, flat_size, flatten, unflatten

PACKED_BELOW = 64 << 10  # bytes: smaller tensors are not worth a transfer each
_CHUNK = 16 << 20  # bytes: each one that arrives shows the supervisor progress
_ROOM = 1.5  # times the state's size, since loading it casts an optimiser's tensors


class Label(NamedTuple):
    """Says what a tensor holds. Only those that are not packed have one."""

    name: str
    digest: str


ZERO = Label("", "")


@dataclass
class StateTransfer:
    """One member's part. `source` and `target` are its neighbours in the chain, by rank."""

    transport: Transport
    source: int | None
    target: int | None
    device: torch.device
    tick: Callable[[], None]
    _sending: Pending | None = None

    def send(self, snapshot: Snapshot, labels: Mapping[int, Label]) -> None:
        specs = [TensorSpec.of(tensor) for tensor in snapshot.tensors]
        header = as_tensor(json.dumps([snapshot.parts, specs, list(labels.items())]).encode())
        self._pass(torch.tensor([len(header)], device=CPU), CPU)
        self._pass(header, CPU)
        unwanted = self._known_to_target(list(labels))
        for places, packed, via in self._pieces(specs):
            tensors = [snapshot.tensors[place] for place in places]
            if places[0] not in unwanted:
                self._pass(flatten(tensors, via) if packed else tensors[0], via)
        self._finish_sending()

    def receive(
        self, find: Callable[[Iterable[Label]], Mapping[Label, Tensor]], spares: Spares
    ) -> Snapshot:
        """`find` gives the bytes for those labels that this worker has."""
        length = self._pass(torch.zeros(1, dtype=torch.int64, device=CPU), CPU)
        header = self._pass(torch.empty(int(length), dtype=torch.uint8, device=CPU), CPU)
        parts, listed, labelled = json.loads(as_bytes(header))
        specs = [TensorSpec(*spec) for spec in listed]
        labels = {place: Label(*label) for place, label in labelled}
        found = find(labels.values())
        tensors = {
            place: unflatten(found[label], [specs[place]])[0]
            for place, label in labels.items()
            if label in found
        }
        zeros = {place for place, label in labels.items() if label == ZERO}
        self._tell_source([place in tensors or place in zeros for place in labels])
        unwanted = self._known_to_target(list(labels))
        # This worker's own model is on its GPU already, and there may be no room for a second.
        needed = sum(it.nbytes for p, it in enumerate(specs) if it.on_gpu and p not in tensors)
        fits = self.device == CPU or _ROOM * needed <= devices.free_bytes(self.device)
        for places, packed, via in self._pieces(specs):
            own, home, place = [specs[it] for it in places], via if fits else CPU, places[0]
            if packed:
                flat = self._pass(torch.empty(flat_size(own), dtype=torch.uint8, device=home), via)
                views = unflatten(flat, own)
                tensors |= {place: view.clone() for place, view in zip(places, views, strict=True)}
            elif place in zeros:
                tensors[place] = own[0].empty(home, spares).zero_()
            else:
                known = place in tensors
                tensor = tensors[place] if known else own[0].empty(home, spares)
                tensors[place] = self._pass(tensor, via, not known, place not in unwanted)
        self._finish_sending()
        return Snapshot(parts, [tensors[place] for place in range(len(specs))])

    def _tell_source(self, known: list[bool]) -> None:
        if known and self.source is not None:
            flags = torch.tensor(known, dtype=torch.uint8, device=CPU)
            self.transport.wait(self.transport.send_to(flags, self.source))

    def _known_to_target(self, places: list[int]) -> set[int]:
        if not places or self.target is None:
            return set()
        flags = torch.zeros(len(places), dtype=torch.uint8, device=CPU)
        self.transport.wait(self.transport.receive_from(flags, self.target))
        return {place for place, known in zip(places, flags.tolist(), strict=True) if known}

    def _pieces(self, specs: list[TensorSpec]) -> Iterator[tuple[list[int], bool, torch.device]]:
        """Which tensors travel together, whether they are flattened, and by which device."""
        for on_gpu, via in ((False, CPU), (True, self.device)):
            places = [place for place, spec in enumerate(specs) if spec.on_gpu == on_gpu]
            if small := [place for place in places if specs[place].nbytes < PACKED_BELOW]:
                yield small, True, via
            yield from (([p], False, via) for p in places if specs[p].nbytes >= PACKED_BELOW)

    def _pass(
        self, tensor: Tensor, via: torch.device, fill: bool = True, send_on: bool = True
    ) -> Tensor:
        """Fill it from the source, and send it on to the target."""
        for chunk in bytes_of(tensor).split(_CHUNK) if tensor.numel() else ():
            if self.source is None or not fill:
                moving = chunk.to(via)
            else:
                moving = chunk if chunk.device == via else torch.empty_like(chunk, device=via)
                self.transport.wait(self.transport.receive_from(moving, self.source))
                if moving is not chunk:
                    chunk.copy_(moving)
            if self.target is not None and send_on:
                self._finish_sending()
                self._sending = self.transport.send_to(moving, self.target)
            self.tick()
        return tensor

    def _finish_sending(self) -> None:
        sending, self._sending = self._sending, None
        if sending is not None:
            self.transport.wait(sending)
