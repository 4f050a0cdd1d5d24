"""One `run.once`: the leader calls a function, and every worker gets the result."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from surefoot.checkpoints.codec import pack
from surefoot.training.comm.group import WorkerGroup
from surefoot.training.comm.rounds import RoundMessage
from surefoot.training.data.seeding import reseed
from surefoot.training.errors import TrainingError
from surefoot.training.forward import one_worker
from surefoot.training.forward.one_worker import ModuleWatch
from surefoot.training.state.training_state import TrainingState
from surefoot.training.variables.saving import Saver
from surefoot.training.variables.scanner import Scanner
from surefoot.training.variables.script_variables import refuse_moved_iterators


@dataclass
class Once:
    """What the function changes in variables and modules is passed on with its result."""

    fn: Callable[[], Any]
    state: TrainingState
    group: WorkerGroup
    seed: int
    line: str
    result: bytes = b""
    _own: tuple[bytes, Any] | None = field(default=None)  # kept if the round is run again

    def compute(self) -> RoundMessage[None]:
        self.group.confirm_call(more_to_serve=True)
        own = self.call() if self.group.rank == 0 else None
        self.group.confirm_call()
        self.result = self.group.broadcast(own)
        return RoundMessage(None)

    def call(self) -> bytes:
        if self._own is None:
            variables, scanner = self.state.variables, Scanner(quick=True)
            roots = variables.roots(held := variables.elsewhere())
            modules = ModuleWatch(self.state, scanner.begin(roots, held.ids))
            reseed(self.seed)
            returned = self.fn()
            scan = scanner.scan(roots, held.ids)
            refuse_moved_iterators(scan, scanner.period)
            saver = Saver(scan=scan, recent=0, weights=held.weights, folder=variables.folder)
            saver.save(scan.changes(scanner.period))
            saver.lost.clear()
            value = saver.value(returned)
            if saver.lost:
                raise TrainingError(
                    f"The result of run.once at {self.line} holds a {saver.lost[0]}, which "
                    "Surefoot cannot save. Return tensors, arrays, numbers, strings, and plain "
                    "containers or dataclasses of them."
                )
            self._own = (
                pack([saver.entries, value, modules.changed()], "the result of run.once"),
                returned,
            )
        self.result = self._own[0]
        return self.result

    def computed_here(self) -> tuple[Any] | None:
        return self._own[1:] if self._own and self._own[0] is self.result else None


def receive(saved: list[Any], state: TrainingState, own: bool = True) -> Any:
    """The result, on a worker that did not call the function."""
    entries, value, changed = saved
    if changed:
        one_worker.apply(changed, one_worker.modules_in(state, state.variables.quick_scan()))
    restorer = state.variables.restorer(entries)
    restorer.apply(moving_iterators=own)
    return restorer.value(value, "The result of run.once")
