"""One run of a framework's training loop: its steps, and the sharing out of their micro-batches."""

import sys
from collections.abc import Callable, Generator, Mapping
from copy import copy
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn

from surefoot.adapters import side_effects
from surefoot.adapters.deferred import Path, freeze
from surefoot.adapters.job import Job
from surefoot.adapters.loaders import Reading, WholeLoader
from surefoot.adapters.snapshot import Copies, Snapshot, name_of
from surefoot.adapters.steps import FrameworkStep, FrameworkSteps, OnlyBatchNorm
from surefoot.training.data.seeding import derive, reseed
from surefoot.training.forward import metrics
from surefoot.training.forward.buffers import CALLS
from surefoot.training.forward.modules import Modules
from surefoot.training.gradients.backward import NeedsProbe
from surefoot.training.gradients.request import BackwardRequest, InOrder
from surefoot.training.variables.namespaces import is_own

# Given a micro-batch as it was loaded, and its number in the step: the loss whose gradient is to be
# added, if there is one, and whatever else the adapter needs on every worker.
Forward = Callable[[Any, int], tuple[Tensor | None, Any]]
_LONGEST_WAIT = 256  # steps, before micro-batches that depend on each other are tried at once again


class Replayed(BaseException):
    """The job has finished this loop before, and the state is now that of its end."""


class _Again(Exception):
    """More is known of the script's variables, so the micro-batches must run again."""


class _Dependent(Exception):
    """The micro-batches must run one after another. The argument says why."""


class Framework(Protocol):
    def state_dict(self) -> dict[str, Any]:
        """What the framework's loop keeps, beyond the variables that the library finds."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass
class _Known:
    """Of the variables that micro-batches change. The same on every worker, and for any pool."""

    changing: list[Path] = field(default_factory=list)
    read: list[Path] = field(default_factory=list)  # by a micro-batch, so they get no stand-in
    one_by_one_until: int = 0  # a step
    wait: int = 0


class TrainingLoop:
    step: FrameworkStep

    def __init__(
        self,
        job: Job,
        framework: Framework,
        reading: Reading,
        length: int | None,
        owners: Mapping[str, Any],
        **tracked: Any,
    ) -> None:
        """`owners` are the objects whose methods compute a micro-batch."""
        self.loads_all = False  # every worker needs every micro-batch
        self._job, self._session, self._framework = job, job.session, framework
        self._owners, self._scaler = owners, tracked.get("scaler")
        self._known, self._copies = _Known(), Copies()
        self._pending: dict[int, dict[str, Any]] = {}  # reports, until the framework comes to them
        self._losses: list[Tensor] = []
        self._modules: dict[bool, Modules] = {}
        self._own_roots: dict[str, Any] = {}
        self._steps: Generator[FrameworkStep, None, None] | None = None
        state = self._session.state
        state.variables.of_framework = {**state.variables.of_framework, **reading.roots()}
        state.tracked = type(state.tracked)({})  # an earlier trainer's may have other parts
        job.run.track(**{name: it for name, it in tracked.items() if it is not None}, trainer=self)
        datasets = reading.datasets(job)
        self._data = datasets.first.dataset
        self._loop = FrameworkSteps(self._session, datasets, length, self._needs_all)

    def state_dict(self) -> dict[str, Any]:
        own = {"random": self._job.random.state, "known": vars(self._known)}
        return own | {"framework": self._framework.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._job.random.state, self._known = state["random"], _Known(**state["known"])
        self._framework.load_state_dict(state["framework"])

    def _needs_all(self) -> bool:
        return self.loads_all or self._session.state.position.step < self._known.one_by_one_until

    def next_step(self, new_epoch: bool) -> FrameworkStep:
        """A worker that joins gets the job's state here. Raises `Replayed`."""
        job = self._job
        job.end_block()
        if self._steps is None:
            self._steps = cast(Generator[FrameworkStep, None, None], iter(self._loop))
        else:
            self._end_step()
            self.step.batch.ends_epoch |= new_epoch
            if self.step.batch.ends_epoch and isinstance(self._data, WholeLoader):
                self._data.begin_epoch()
        with job.random.put_aside():
            if (step := next(self._steps, None)) is None:
                raise Replayed
            if isinstance(self._data, WholeLoader):
                offset = self._session.state.position.offset
                self._data.hand_over_random_state(offset, len(step.batch.sizes))
            self.step = step
            if self._needs_all():
                step.load(range(len(step.batch.sizes)))
        return step

    def _end_step(self) -> None:
        if self._losses:
            self.step.log(loss=torch.stack(self._losses).sum())
        self._pending, self._losses = {}, []

    @property
    def is_last_step(self) -> bool:
        """Under `surefoot verify`, which shortens loops."""
        assert self._session.loop is not None
        return self._session.cuts_short(self._session.loop, ahead=1)

    def close(self) -> None:
        if self._steps is not None and self._session.loop is not None:
            self._job.end_block()
            self._end_step()
            with self._job.random.put_aside():
                self._steps.close()
                self._session.after_loop()

    def is_computed(self, number: int) -> bool:
        return number in self._pending

    def result(self, numbers: range, forward: Forward) -> tuple[Tensor | None, Any]:
        """What `forward` gave for the first of these micro-batches, whose effects happen now.

        If that is not known yet, it computes as many of them as can run at once, and adds their
        gradients.
        """
        if numbers.start not in self._pending:
            self._job.end_block()
            with self._job.random.put_aside():
                self._compute(numbers, forward)
        report, roots = self._pending.pop(numbers.start), self.roots()
        more = side_effects.thawed(roots, report["more"], "A result of the training step")
        side_effects.apply(roots, report["changes"])
        if report["loss"] is not None:
            self._losses.append(report["loss"])
        return report["loss"], more

    def has_same_loss(self, number: int, forward: Forward) -> bool:
        """As when it was computed, though a hook has changed something since."""
        request = self._request(range(number, number + 1), forward, lambda _: None)
        with self._job.random.put_aside():
            self.step.try_out(request)
        assert request.in_order is not None
        old, new = self._pending[number]["loss"], request.in_order.reports[0]["loss"]
        same = old is new if old is None or new is None else bool(old.isclose(new, 1e-4, 0, True))
        return self._job.agree("a loss", same)

    def _compute(self, numbers: range, forward: Forward) -> None:
        known, step = self._known, self.step.index
        while len(numbers) > 1 and step >= known.one_by_one_until:
            try:
                self._run(numbers, forward)
            except _Again:
                continue
            except NeedsProbe as lack:
                self._go_one_by_one(f"the forward pass changes the buffer {lack.buffers[0]}")
            except _Dependent as why:
                self._go_one_by_one(str(why))
            else:
                known.wait = 0
                return
        self._run(numbers[:1], forward)

    def _go_one_by_one(self, why: str) -> None:
        known = self._known
        known.wait = min(2 * known.wait or 1, _LONGEST_WAIT)
        known.one_by_one_until = self.step.index + known.wait
        if known.wait == 4:  # and so it is more than a value that the first step sets up
            self._job.session.warn_once(
                f"A step's micro-batches run one after another, since {why}. The result is right, "
                "but more workers do not make it faster."
            )

    def _run(self, numbers: range, forward: Forward) -> None:
        reports: list[Any] = []

        def accept(all_reports: list[Any]) -> None:
            self._learn(all_reports)
            reports[:] = all_reports

        self.step.run(self._request(numbers, forward, accept))
        self._pending.update(zip(numbers, reports, strict=True))

    def _learn(self, reports: list[Any]) -> None:
        known, roots = self._known, self.roots()
        read, unexpected = (
            list(dict.fromkeys(path for report in reports for path in report[key]))
            for key in ("read", "unexpected")
        )
        if read:
            known.read += [path for path in read if path in known.changing]
            known.changing = [path for path in known.changing if path not in read]
            raise _Again
        for path in unexpected:
            if path in known.read or path in known.changing or not _can_stand_in(roots, path):
                raise _Dependent(f"each uses and changes {name_of(path)}")
        if unexpected:
            known.changing += unexpected
            raise _Again
        calls = [report["norm_calls"] for report in reports]
        if calls[0] is not None and not all(it.equal(calls[0]) for it in calls[1:]):
            raise _Dependent("they do not all call BatchNorm equally often")

    def _request(
        self, numbers: range, forward: Forward, accept: Callable[[list[Any]], None]
    ) -> BackwardRequest:
        session, in_order, at_once = self._session, InOrder(accept), len(numbers) > 1
        modules, roots = self._modules_for(at_once), self.roots(with_metrics=not at_once)
        snapshots: list[Snapshot] = []
        counters: list[Any] = [modules.buffers[it] for it in modules.rules if it.endswith(CALLS)]

        def function(batch: Any, place: int) -> Any:
            snapshots[:] = snapshots or [Snapshot(roots, self._copies)]
            number, loss, more = numbers[place], None, freeze(None)
            reseed(derive(session.config.seed, "micro-batch", self.step.index, number))
            changing = self._known.changing if at_once else None
            with side_effects.recording(roots, snapshots[0], changing) as effects:
                computed, given = forward(batch, number)
                loss, more = computed, freeze(given)
            effects.unexpected += [
                (n,) for n, it in modules.metrics.items() if metrics.was_computed(it)
            ]
            kept = None if loss is None else loss.detach().reshape(()).clone()
            calls = torch.stack([it.get() for it in counters]) if counters else None
            in_order.reports[place] = vars(effects) | {
                "loss": kept,
                "more": more,
                "norm_calls": calls,
            }
            if loss is None or effects.read or effects.unexpected:
                return {"loss": torch.zeros((), device=session.config.device), "weight": 1}
            return {"loss": loss * len(numbers), "weight": 1}  # the library takes their mean

        return self.step.request(numbers, function, in_order, modules, self._scaler)

    def _modules_for(self, at_once: bool) -> Modules:
        if not self._modules:
            state = self._session.state
            merging = Modules(state.tracked, OnlyBatchNorm(), state.variables.quick_scan())
            alone = copy(merging)
            alone.metrics = {}  # their states are variables then, so that `compute` sees all
            self._modules = {True: merging, False: alone}
        return self._modules[at_once]

    def roots(self, with_metrics: bool = True) -> dict[str, Any]:
        """From which the variables are reached that a micro-batch may change."""
        modules = self._modules_for(True)
        if not self._own_roots:
            self._own_roots = _own_roots(self._owners, modules.named)
        return self._own_roots | modules.metrics if with_metrics else self._own_roots

    def snapshot(self) -> Snapshot:
        return Snapshot(self.roots(with_metrics=False), self._copies)


def _can_stand_in(roots: Mapping[str, Any], path: Path) -> bool:
    return len(path) > 1 and side_effects.can_stand_in(roots, path)


def _own_roots(owners: Mapping[str, Any], modules: Mapping[str, nn.Module]) -> dict[str, Any]:
    """With the script's own modules, the globals of their classes, and their methods' closures."""
    own = {
        n: it for n, it in modules.items() if is_own(it.__module__) and not metrics.is_metric(it)
    }
    found = dict(owners) | own
    classes = (cls for it in list(found.values()) for cls in type(it).__mro__)
    for cls in dict.fromkeys(cls for cls in classes if is_own(cls.__module__)):
        found[cls.__module__] = vars(sys.modules[cls.__module__])
        for method in vars(cls).values():
            if isinstance(method, FunctionType) and method.__closure__:
                found[f"{cls.__qualname__}.{method.__name__}"] = method
    found["__main__"] = vars(sys.modules["__main__"])
    return dict({id(it): (name, it) for name, it in reversed(found.items())}.values())
