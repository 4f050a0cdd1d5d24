"""The script's hooks that run between two batches of one step, and what they need or change."""

import dis
from collections.abc import Iterator
from inspect import unwrap
from typing import Any

from surefoot.adapters.loop import TrainingLoop
from surefoot.adapters.snapshot import Collection, Snapshot, name_of
from surefoot.torch_private import version
from surefoot.training.outputs import tensors_in
from surefoot.training.variables.namespaces import package_of

_TRANSFER = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_BATCH_FROM_END = 2  # among the parameters of on_train_batch_start and on_train_batch_end
BATCH = "the batch"


def _marks(tensors: Any) -> list[tuple[int, int]]:
    return [(id(it), version(it)) for it in tensors if not it.is_inference()]


class BatchHooks:
    def __init__(self, pl: Any, trainer: Any) -> None:
        self._pl, self._trainer = pl, trainer
        self._batch: Any = None
        self._before: tuple[Snapshot, Any] | None = None
        self.transfers = self.uses_batch = self.uses_gradients = self.are_own = False

    def inspect(self) -> None:
        """As the training starts."""
        around = list(self._overriding("on_train_batch_start", "on_train_batch_end"))
        self.transfers = any(self._overriding(*_TRANSFER))
        self.uses_batch = self.transfers or any(map(_reads_batch, around))
        self.uses_gradients = any(map(self._is_own, self._overriding("on_after_backward")))
        self.are_own = any(map(self._is_own, [*around, *self._overriding("on_before_backward")]))

    def _is_own(self, method: Any) -> bool:
        return package_of(method.__module__) != package_of(self._pl.__name__)

    def _overriding(self, *names: str) -> Iterator[Any]:
        trainer, pl = self._trainer, self._pl
        bases = pl.LightningModule, pl.LightningDataModule, pl.Callback
        for owner in (trainer.lightning_module, trainer.datamodule, *trainer.callbacks):
            for name in names:
                method = getattr(type(owner), name, None)
                if method and all(method is not getattr(base, name, None) for base in bases):
                    yield method

    def note_batch(self, batch: Any) -> None:
        if self.uses_batch and self._trainer.training:
            self._batch = _marks(tensors_in(batch))

    def changed_batch(self, batch: Any) -> bool:
        return self.uses_batch and self._batch != _marks(tensors_in(batch))

    def watch(self, loop: TrainingLoop) -> None:
        """From the end of one `training_step` to the start of the next in that step."""
        if self.are_own:
            self._before = loop.snapshot(), self._weights()

    def _weights(self) -> Any:
        module = self._trainer.lightning_module
        modes = [it.training for it in module.modules()]
        trainable = [it.requires_grad for it in module.parameters()]
        return _marks([*module.parameters(), *module.buffers()]), modes, trainable

    def changed(self) -> str | None:
        """A list that has only grown is taken for a record."""
        if self._before is None:
            return None
        (snapshot, weights), self._before = self._before, None
        paths = [(*named.path, key) for named in snapshot.named for key in named.changed()]
        for it in (it for it in snapshot.in_place if it.changed()):
            if not (isinstance(it, Collection) and it.appended()):
                paths.append(it.path)
        paths = [path for path in paths if path[0] != "trainer"]  # Lightning's own doing
        return name_of(paths[0]) if paths else "the model" if weights != self._weights() else None


def _reads_batch(method: Any) -> bool:
    code = getattr(unwrap(method), "__code__", None)
    if code is None or code.co_argcount <= _BATCH_FROM_END:
        return True
    names = code.co_varnames[: code.co_argcount]
    starred = code.co_varnames[code.co_argcount : code.co_argcount + 2 * bool(code.co_flags & 12)]
    wanted = {"batch"} if "batch" in names else {names[-_BATCH_FROM_END], *starred}
    loaded = (it.argval for it in dis.get_instructions(code) if "LOAD_" in it.opname)
    used = {
        name for it in loaded for name in (it if type(it) is tuple else [it]) if type(name) is str
    }
    return bool(wanted & used)
