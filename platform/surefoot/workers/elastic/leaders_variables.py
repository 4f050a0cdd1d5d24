"""What the script changes under `if run.is_leader:`, passed on so that any member can lead next.

Nothing shows where that block ends, so all that changes until the leader's next round or the step's
end is sent. The others run the rest of that code too, and keep what they have set themselves. Of
buffers, modes and metrics, they take the leader's.
"""

import json
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from surefoot.checkpoints.codec import pack, unpack
from surefoot.training.comm.rounds import Call, RoundMessage
from surefoot.training.errors import TrainingError
from surefoot.training.forward import one_worker
from surefoot.training.forward.modules import Modules
from surefoot.training.forward.one_worker import Changed, ModuleWatch
from surefoot.training.state.training_state import TrainingState
from surefoot.training.variables.restoring import Restorer, value_at
from surefoot.training.variables.saving import Saver, TooLarge
from surefoot.training.variables.scanner import WHOLE, Node, Scan, Scanner, describe
from surefoot.training.variables.script_variables import unless_changed
from surefoot.workers.elastic.group import ElasticGroup
from surefoot.workers.elastic.network import broadcast_bytes, gather_bytes

_SENT_BYTES = 64 << 10  # what is larger is sent afterwards, and only if a member lacks it

Change = tuple[Any, Node, Any]


@dataclass
class LeadersVariables:
    """Of one block. Every member makes one at `run.is_leader`."""

    state: TrainingState
    group: ElasticGroup
    line: str
    message: Any = None  # the leader's, once it has closed the block
    _large: list[Any] = field(default_factory=list)  # each a path and, if it has one, a key
    _changes: list[Change] = field(default_factory=list)  # those, on the leader
    _holders: list[Any] = field(default_factory=list)  # those, on the others
    _restorer: Restorer | None = None
    _scan: Scan | None = None
    _modules: ModuleWatch | None = None  # on the leader
    _arrived: tuple[Changed, Modules] | None = None  # its changes to those, on the others
    _hooks: ExitStack = field(default_factory=ExitStack)

    def __post_init__(self) -> None:
        self.variables = self.state.variables
        self._held = self.variables.elsewhere()
        self._roots = self.variables.roots(self._held)
        self._scanner = Scanner(quick=True)
        self._at_start: Scan | None = self._scanner.begin(self._roots, self._held.ids)

    def lead(self) -> None:
        assert self._at_start is not None
        self._modules, self._at_start = ModuleWatch(self.state, self._at_start), None

    def receive(self, message: Any, in_step: bool) -> None:
        """While this worker is still at `run.is_leader`."""
        scan, self._at_start = self._at_start, None
        if message is not None:
            entries, self._large, changed = message
            if changed and scan is not None:
                self._arrived = changed, one_worker.modules_in(self.state, scan)
                if not in_step:
                    self._apply_when_read(*self._arrived)
            self._restorer = self._restoring(entries)
            seen: dict[Any, Any] = {}
            self._holders = [value_at(self._roots, path, seen) for path, *_ in self._large]

    def _apply_when_read(self, changed: Changed, modules: Modules) -> None:
        """The code after the block may run the model, and needs the leader's statistics."""

        def hook(own: Changed, module: nn.Module, *_: Any) -> None:
            if not module.training:
                one_worker.apply(own, modules)

        for key, value in changed.items():
            if key[0] == "buffer" and key[1] in modules.rules:
                module = modules.buffers[key[1]].module
                self._hooks.enter_context(
                    module.register_forward_pre_hook(partial(hook, {key: value}))
                )

    @property
    def opens_files(self) -> bool:
        return self._restorer is not None and self._restorer.opens_files

    def close(self, leading: bool) -> None:
        """Where the leader's block has ended at the latest. It waits for nobody."""
        if self._scan is not None or not (leading or self._restorer):
            return
        self._scan = self._scanner.scan(self._roots, self._held.ids)
        if self._restorer:
            self._restorer.apply(unless_changed(self._scanner, but_numbers=True))
            self._hooks.close()
            if self._arrived:
                one_worker.apply(*self._arrived)
            return
        changes = list(self._scan.changes(self._scanner.period))
        changed = self._modules.changed() if self._modules else {}
        if changes or changed:
            small = self._sort_by_size(changes)
            self._large = [
                [node.path, *([] if key is WHOLE else [key])] for _, node, key in self._changes
            ]
            self.message = unpack(
                pack([self._saver().save(small), self._large, changed], "the variables"),
                self.group.device,
            )

    def _restoring(self, entries: list[Any]) -> Restorer:
        weights = self._held.weights
        return Restorer(entries, self._roots, lambda: weights, self.variables.folder)

    def _saver(self, most_bytes: float = float("inf")) -> Saver:
        assert self._scan is not None
        weights, folder = self._held.weights, self.variables.folder
        return Saver(
            scan=self._scan, recent=0, weights=weights, folder=folder, most_bytes=most_bytes
        )

    def _sort_by_size(self, changes: list[Change]) -> list[Change]:
        """Returns the small ones. Those of names come first, as most of them are numbers."""
        small, left = [], _SENT_BYTES
        for change in sorted(changes, key=lambda change: change[2] is WHOLE):
            saver = self._saver(max(left, 256))
            try:
                saver.save([change])
            except TooLarge:
                self._changes.append(change)
            else:
                small.append(change)
                left -= saver.size
        return small

    def send_large(self) -> None:
        """After `close`, on all members."""
        if not self._large:
            return
        group, data = self.group, b""
        lacking = [
            number
            for number, (holder, (_, *key)) in enumerate(
                zip(self._holders, self._large, strict=False)
            )
            if not self._scanner.has_changed(holder, key[0] if key else WHOLE)
        ]

        def work() -> RoundMessage[None]:
            nonlocal data
            group.confirm_call()
            own = json.dumps([bool(self._changes), lacking]).encode()
            with group.doing("waiting"):
                rows = gather_bytes(group.transport, group.size, own) if group.size > 1 else [own]
            answers = list(map(json.loads, rows))
            if wanted := sorted({number for _, numbers in answers for number in numbers}):
                if not answers[0][0]:
                    raise TrainingError(self._lost(wanted[0]))
                entries = self._changes and self._saver().save(self._changes[n] for n in wanted)
                with group.doing("communication"):
                    packed = pack(entries, "the variables") if self._changes else None
                    data = broadcast_bytes(group.transport, 0, packed)
            return RoundMessage(None)

        group.run_round(Call("the end of the leader's block"), work)
        if data and lacking:
            entries = unpack(data, group.device)
            restorer = self._restoring(entries)
            restorer.apply(unless_changed(self._scanner, but_numbers=False))

    def _lost(self, number: int) -> str:
        return (
            f"The leader was lost before it had passed on {describe(*self._large[number])}, which "
            f"only it sets, after run.is_leader at {self.line}. Resume the job. To prevent this, "
            "set that variable on every worker, outside `if run.is_leader:`."
        )
