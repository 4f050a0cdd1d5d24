"""How the workers' copies of the model are kept together: the seam for `sync`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from surefoot.jobs.methods import Sync
from surefoot.training import devices
from surefoot.training.comm.group import AllReduces, Call, RoundMessage, Withdrawn, WorkerGroup
from surefoot.training.gradients.backward import Backward, LocalBackward
from surefoot.training.gradients.buckets import BucketSet, Layout
from surefoot.training.state.guards import fingerprints
from surefoot.training.state.training_state import TrainingState
from surefoot.training.strategies.averaging import METHODS, SyncPoint, local_sgd

Agree = Callable[[Call, Callable[[], RoundMessage]], list[RoundMessage]]


class Replicas:
    """All-reduce: every gradient is shared, so every replica is the centre at all times."""

    backward = Backward

    def __init__(self, state: TrainingState, group: WorkerGroup) -> None:
        self.gradient_group = group  # those whose gradients are summed
        self._state = state

    def open(self) -> None:
        """A loop begins, or this worker joins one."""

    def before_step(self) -> None: ...

    @contextmanager
    def at_centre(self) -> Iterator[None]:
        """Within this, the tracked objects hold the job's model. Every worker must enter it."""
        yield

    def centre(self) -> Iterable[tuple[str, Tensor]]:
        return self._state.tracked.weights()

    def close(self) -> None:
        """The loop has ended, or an exception is leaving it."""


class PeriodicReplicas(Replicas):
    """Each replica steps on its own share of the data, and they meet every few steps."""

    backward = LocalBackward

    def __init__(self, state: TrainingState, group: WorkerGroup, sync: Sync, agree: Agree) -> None:
        super().__init__(state, WorkerGroup(group.progress))
        self._group = group
        self._sync = sync
        self._agree = agree
        self._centre: dict[str, Tensor] = {}  # empty between loops
        self._met_as: dict[str, int] = {}  # this replica's fingerprints after the last meeting
        self._moving: set[str] = set()  # all others, such as a frozen backbone, are not sent

    def open(self) -> None:
        self._centre = {name: tensor.detach().clone() for name, tensor in self._own().items()}
        self._met_as = self._fingerprints()
        self._moving = self._state.position.momenta.keys() & self._centre.keys()

    def before_step(self) -> None:
        if self._state.position.loop_steps and self._state.position.step % self._sync.every == 0:
            self._meet(Call("a synchronisation"))

    @contextmanager
    def at_centre(self) -> Iterator[None]:
        if self._centre:
            self._meet(Call("a synchronisation"))
        own = {name: tensor for name, tensor in self._own().items() if name in self._moving}
        differs = devices.read((tensor != self._centre[name]).any() for name, tensor in own.items())
        apart = {name: own[name].clone() for name, does in zip(own, differs, strict=True) if does}
        self._load({name: self._centre[name] for name in apart})
        try:
            yield
        finally:
            self._load(apart)

    def centre(self) -> Iterable[tuple[str, Tensor]]:
        return self._centre.items() or super().centre()

    def close(self) -> None:
        with suppress(Withdrawn):
            self._meet(Call("the loop's last synchronisation", tentative=True))
            self._load({name: self._centre[name] for name in self._moving})
        self._centre, self._moving = {}, set()

    def _own(self) -> dict[str, Tensor]:
        weights = self._state.tracked.weights()
        return {name: t.detach() for name, t in weights if t.layout == torch.strided}

    def _fingerprints(self) -> dict[str, int]:
        own = self._own()
        return dict(zip(own, fingerprints(own.items()), strict=True))

    def _load(self, values: dict[str, Tensor]) -> None:
        own = self._own()
        for name, value in values.items():
            own[name].copy_(value)

    def _meet(self, call: Call) -> None:
        """Does nothing if no replica has changed, or DiLoCo would take a step on momentum alone."""
        now, names = self._fingerprints(), list(self._centre)
        moved = {name for name in names if now[name] != self._met_as[name]}
        moving = [i for i, name in enumerate(names) if name in moved or name in self._moving]
        notes = self._agree(call, lambda: RoundMessage({"moved": bool(moved), "moving": moving}))
        if any(note.facts["moved"] for note in notes):
            self._moving = {names[i] for note in notes for i in note.facts["moving"]}
            self._average({n: t for n, t in self._own().items() if n in self._moving})
            self._met_as = self._fingerprints()

    def _average(self, replica: dict[str, Tensor]) -> None:
        real = {n: t for n, t in replica.items() if t.is_floating_point() or t.is_complex()}
        counters = {name: tensor for name, tensor in replica.items() if name not in real}
        layout = Layout(real)
        drifts: BucketSet

        def work() -> RoundMessage:
            nonlocal drifts
            drifts = BucketSet(layout)  # new for each try, as an abandoned sum may still write
            for name, tensor in real.items():
                drifts.slot(name).copy_(tensor).sub_(self._centre[name])
            if self._group.size > 1:
                self._group.confirm()
                sums = AllReduces(self._group)
                for number in range(len(layout.buckets)):
                    sums.start(drifts.real(number))
                sums.finish()
            return RoundMessage(payload=counters if counters and not self._group.rank else None)

        notes = self._agree(Call(f"the averaging of {layout.description}"), work)
        optimized, momenta = self._state.tracked.optimized, self._state.position.momenta
        for name in real:
            # Running statistics, and averages of the weights, take no outer step.
            method = METHODS[self._sync.method] if name in optimized else local_sgd
            drift = drifts.slot(name).div_(len(notes))
            method(
                self._sync,
                SyncPoint(name, real[name], self._centre[name], drift, len(notes), momenta),
            )
        for name, value in (notes[0].payload or {}).items():
            counters[name].copy_(self._centre[name].copy_(value))
