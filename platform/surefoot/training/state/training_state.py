"""The one state that a checkpoint, a joining worker and a rollback all restore."""

import io
import json
from collections import OrderedDict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surefoot import torch_private
from surefoot.checkpoints.codec import Encoder, Spares
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.training.errors import TrainingError
from surefoot.training.state.noise_scale import NoiseScale
from surefoot.training.state.position import Position
from surefoot.training.state.records import Record, Records
from surefoot.training.state.tracked import Tracked
from surefoot.training.variables.script_variables import Elsewhere, ScriptVariables

_OBJECT = "object/"
_BLOCK = 256  # entries of the journal


@dataclass
class TrainingState:
    device: torch.device
    tracked: Tracked = field(default_factory=lambda: Tracked({}))
    values: dict[Any, Any] = field(default_factory=dict)  # `run.state`
    position: Position = field(default_factory=Position)
    journal: list[bytes] = field(default_factory=list)  # the result of each finished call
    records: Records = field(default_factory=Records)

    def __post_init__(self) -> None:
        self.variables = ScriptVariables(self._elsewhere)

    def _elsewhere(self) -> Elsewhere:
        tracked = self.tracked if self.position.data else self.tracked.refreshed()
        buffers = {name: slot.get() for name, slot in tracked.buffers.items()}
        weights = {name: tensor for name, tensor in buffers.items() if tensor is not None}
        with suppress(TrainingError):  # a lazy module, which has until the loop to be called
            weights |= tracked.parameters
        objects = tracked.objects | {
            f"{name}.param_groups.{number}": group
            for name, optimizer in tracked.optimizers.items()
            for number, group in enumerate(optimizer.param_groups)
        }
        held = objects, tracked.optimizers, tracked.modules, weights
        ids = {id(thing) for named in held for thing in named.values()}
        return Elsewhere(objects, weights, ids, self.values)

    def capture(self, *, copy: bool, spares: Spares | None = None) -> Snapshot:
        """With `copy`, on the host, for a checkpoint. Without, the live tensors, for a joiner."""
        encoder, records = Encoder(copy, spares=spares or Spares()), self.records
        parts, held = self.encode_tracked(encoder), {} if copy else records.held
        rest = {
            "position": vars(self.position) | {"noise": asdict(self.position.noise)},
            "journal_blocks": _blocks(self.journal),
            "records": [list(map(list, records.kept)), records.loops, records.dropped],
            "held": {name: [json.dumps(it.parts), it.tensors] for name, it in held.items()},
            "variables": self.variables.save(only_this_loop=False, records_dropped=records.dropped),
            "counters": [counter.value for counter in self.variables.counters()],
        }
        parts |= {name: encoder.encode(value, name) for name, value in rest.items()}
        return Snapshot(parts, encoder.tensors)

    def encode_tracked(self, encoder: Encoder) -> dict[str, Any]:
        """The tracked objects and `run.state`. Raises for what cannot be saved."""
        tracked = self.tracked
        parts = {
            _OBJECT + name: encoder.encode(thing.state_dict(), f"{name}.state_dict()")
            for name, thing in tracked.objects.items()
        }
        parts["values"] = encoder.encode(self.values, "run.state")
        names = {parameter: name for name, parameter in tracked.parameters.items()}
        rest = {
            "versions": {
                name: torch_private.module_versions(thing)
                for name, thing in tracked.objects.items()
                if isinstance(thing, nn.Module)
            },
            "groups": {
                name: [[names.get(p) for p in group["params"]] for group in thing.param_groups]
                for name, thing in tracked.optimizers.items()
            },
            "default_tensors": {
                name: [_default_tensors(thing, group) for group in thing.param_groups]
                for name, thing in tracked.optimizers.items()
            },
            "training": {name: module.training for name, module in tracked.modules.items()},
            "trainable": {name: p.requires_grad for name, p in tracked.parameters.items()},
            # A script may let gradients add up over several steps.
            "gradients": {name: p.grad for name, p in tracked.parameters.items()},
            "loose": tracked.loose,
            "unsaved_buffers": {
                name: slot.get() for name, slot in tracked.buffers.items() if not slot.persistent
            },
        }
        return parts | {name: encoder.encode(value, name) for name, value in rest.items()}

    def restore_variables(self, snapshot: Snapshot, *, gap: bool, new_code: bool) -> None:
        if "variables" in snapshot.parts and self.variables.begun:
            restorer = self.variables.restorer(snapshot.part("variables", self.device))
            self.variables.load(restorer, gap=gap, new_code=new_code)
            for counter, value in zip(
                self.variables.counters(), snapshot.part("counters"), strict=False
            ):
                counter.value = value

    def restore(self, snapshot: Snapshot) -> None:
        """All but the script's variables."""
        saved, tracked = objects_in(snapshot), self.tracked
        _require_same("The tracked objects", saved, tracked.objects)
        self.restore_only(snapshot, saved)
        with torch.no_grad():
            for name, value in snapshot.part("loose").items():
                _require_shape(name, value, tracked.loose[name])
                tracked.loose[name].copy_(value)
            for name, value in snapshot.part("unsaved_buffers").items():
                held = tracked.buffers[name].get() if name in tracked.buffers else None
                if held is not None and value is not None and held.shape == value.shape:
                    held.copy_(value)
        modes, trainable = snapshot.part("training"), snapshot.part("trainable")
        for name, module in tracked.modules.items():
            module.training = modes.get(name, module.training)
        gradients = snapshot.part("gradients")
        for name, parameter in tracked.parameters.items():
            parameter.requires_grad_(trainable.get(name, parameter.requires_grad))
            _restore_gradient(parameter, gradients.get(name))
        self.set_values(snapshot.part("values", self.device))
        position = snapshot.part("position", self.device)
        self.position = Position(**position | {"noise": NoiseScale(**position["noise"])})
        self.journal, self.records = journal_in(snapshot), records_in(snapshot)

    def restore_only(self, snapshot: Snapshot, names: Collection[str]) -> None:
        """Load these objects' `state_dict`, and nothing else."""
        # Optimisers come first, since a scheduler may look at the groups that they gain.
        for name in sorted(names, key=lambda name: name not in self.tracked.optimizers):
            thing = self.tracked.objects[name]
            if isinstance(thing, nn.Module):
                self._restore_module(name, thing, snapshot)
            elif isinstance(thing, Optimizer):
                self._restore_optimizer(name, thing, snapshot)
            else:
                thing.load_state_dict(snapshot.part(_OBJECT + name, self.device))

    def misfit(self, snapshot: Snapshot, names: Collection[str]) -> str | None:
        """The first of these objects that it lacks, or has with other tensors."""
        for name in names:
            if _OBJECT + name not in snapshot.parts:
                return name
            if isinstance(thing := self.tracked.objects.get(name), nn.Module):
                both = snapshot.part(_OBJECT + name), thing.state_dict()
                theirs, ours = ({k: getattr(v, "shape", 0) for k, v in it.items()} for it in both)
                if theirs != ours:
                    return name
        return None

    @torch.no_grad()
    def restore_weights(self, snapshot: Snapshot) -> None:
        objects, loose = self.tracked.objects, self.tracked.loose
        self.restore_only(snapshot, [n for n, it in objects.items() if isinstance(it, nn.Module)])
        for name, value in snapshot.part("loose").items():
            if name in loose and loose[name].shape == value.shape:
                loose[name].copy_(value)

    def set_values(self, values: Mapping[Any, Any]) -> None:
        _refill(self.values, values)

    def _restore_module(self, name: str, module: nn.Module, snapshot: Snapshot) -> None:
        # Weights are copied in from where they lie, as a GPU may have no room for a second model.
        saved = OrderedDict(snapshot.part(_OBJECT + name))
        if extra := {key for key in saved if key.endswith("_extra_state")}:
            saved |= snapshot.entries(_OBJECT + name, extra, self.device)
        torch_private.set_module_versions(saved, snapshot.part("versions").get(name))
        try:
            module.load_state_dict(saved)
        except RuntimeError as error:
            raise TrainingError(f"The saved state does not fit {name!r}. {error}") from None

    def _restore_optimizer(self, name: str, optimizer: Optimizer, snapshot: Snapshot) -> None:
        parameters, groups = self.tracked.parameters, optimizer.param_groups
        wanted = snapshot.part("groups").get(name, [])
        for added in wanted[len(groups) :]:  # in a step that this worker never ran
            if all(member in parameters for member in added):
                optimizer.add_param_group({"params": [parameters[member] for member in added]})
        names = {parameter: name for name, parameter in parameters.items()}
        for number in range(max(len(wanted), len(groups))):
            theirs = wanted[number] if number < len(wanted) else []
            ours = [names.get(p) for p in groups[number]["params"]] if number < len(groups) else []
            _require_same(f"The parameters in group {number} of {name!r}", theirs, ours)

        saved = snapshot.part(_OBJECT + name, self.device)
        optimizer.load_state_dict(saved)
        listed = snapshot.part("default_tensors") if "default_tensors" in snapshot.parts else {}
        defaults = dict(enumerate(listed.get(name, [])))
        # torch puts new dicts in place of the groups, which the script may hold ...
        for number, (old, new) in enumerate(zip(groups, optimizer.param_groups, strict=True)):
            if old is not new:
                _keep_tensors(optimizer, old, new, defaults.get(number, []))
                old.clear()
                old.update(new)
        optimizer.param_groups = groups
        # ... and casts all state to its parameter's type, which would round a master copy.
        flat = [parameter for group in groups for parameter in group["params"]]
        for number, state in saved.get("state", {}).items():
            loaded = optimizer.state[flat[number]] if isinstance(number, int) else {}
            for key, value in loaded.items():
                if isinstance(value, Tensor) and value.dtype != state[key].dtype:
                    loaded[key] = state[key].to(value.device)


def objects_in(snapshot: Snapshot) -> list[str]:
    return [part.removeprefix(_OBJECT) for part in snapshot.parts if part.startswith(_OBJECT)]


def _blocks(journal: list[bytes]) -> list[bytes]:
    """A full block never changes, and so is stored once."""
    starts = range(0, len(journal), _BLOCK)
    framed = [len(entry).to_bytes(8, "little") + entry for entry in journal]
    return [b"".join(framed[start : start + _BLOCK]) for start in starts]


def journal_in(snapshot: Snapshot) -> list[bytes]:
    if "journal" in snapshot.parts:  # format 1
        return snapshot.part("journal")
    data, entries = io.BytesIO(b"".join(snapshot.part("journal_blocks"))), []
    while length := data.read(8):
        entries.append(data.read(int.from_bytes(length, "little")))
    return entries


def records_in(snapshot: Snapshot) -> Records:
    if "records" not in snapshot.parts:  # format 1
        return Records()
    kept, loops, dropped = snapshot.part("records")
    held = {
        name: Snapshot(json.loads(parts), tensors)
        for name, (parts, tensors) in snapshot.part("held").items()
    }
    return Records([Record(*record) for record in kept], held, loops, dropped)


def _default_tensors(optimizer: Optimizer, group: Mapping[str, Any]) -> list[str]:
    """The settings for which a group still has the very tensor that the optimiser was given."""
    given = getattr(optimizer, "defaults", {})
    return [key for key, it in group.items() if isinstance(it, Tensor) and it is given.get(key)]


@torch.no_grad()
def _keep_tensors(
    optimizer: Optimizer, old: Mapping[str, Any], new: dict[str, Any], defaults: list[str]
) -> None:
    """A rate that is a tensor stays on its device, and stays the one that the script fills."""
    for key, value in new.items():
        if isinstance(value, Tensor) and isinstance(old.get(key), Tensor):
            in_place = key in defaults and isinstance(optimizer.defaults.get(key), Tensor)
            new[key] = (
                optimizer.defaults[key].copy_(value) if in_place else value.to(old[key].device)
            )


def _refill(held: dict[Any, Any], values: Mapping[Any, Any]) -> None:
    """In place and in depth, since a script may keep a name for a list within `run.state`."""
    before = held.copy()
    held.clear()
    for key, value in values.items():
        old: Any = before.get(key)
        held[key] = value
        if type(old) is type(value) and isinstance(old, list):
            old[:] = value
            held[key] = old
        elif type(old) is type(value) and isinstance(old, dict):
            _refill(old, value)
            held[key] = old


def _restore_gradient(parameter: Tensor, gradient: Tensor | None) -> None:
    held = parameter.grad
    if gradient is None:
        parameter.grad = None
    elif held is None or held.is_sparse or gradient.is_sparse:
        parameter.grad = gradient.to(parameter.device, parameter.dtype)
    else:  # it may be a view that the script made
        held.copy_(gradient)


def _require_same(what: str, saved: Collection[Any], here: Collection[Any]) -> None:
    if set(saved) != set(here):
        raise TrainingError(
            f"{what} do not match the saved state. "
            f"Only in the saved state: {[name for name in saved if name not in here]}. "
            f"Only in the script: {[name for name in here if name not in saved]}."
        )


def _require_shape(name: str, saved: Tensor, here: Tensor) -> None:
    if saved.shape != here.shape:
        raise TrainingError(
            f"{name} has shape {list(here.shape)}, but {list(saved.shape)} in the saved state."
        )
