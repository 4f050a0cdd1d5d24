"""The one state that a checkpoint, a joining worker and a rollback all restore."""

import io
import json
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surefoot import torch_private
from surefoot.checkpoints.codec import Encoder, Spares
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.training.errors import TrainingError
from surefoot.training.state import optimizers
from surefoot.training.state.given import Given
from surefoot.training.state.merge_rules import MergeRules
from surefoot.training.state.noise_scale import NoiseScale
from surefoot.training.state.position import Position
from surefoot.training.state.records import Record, Records
from surefoot.training.state.tracked import Tracked
from surefoot.training.variables.script_variables import Elsewhere, ScriptVariables

_OBJECT = "object/"
_INNER = "inner/"  # an optimiser within a tracked object, whose `state_dict` may leave it out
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
        self.merge_rules = MergeRules()
        self.given = Given(self.current, self.values, self.variables.instances)

    def current(self) -> Tracked:
        """Between loops, a script may change what the tracked objects hold."""
        return self.tracked if self.position.data else self.tracked.refreshed()

    def _elsewhere(self) -> Elsewhere:
        tracked = self.current()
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
        # Their other attributes are variables, as a Lookahead's slow weights and its count are.
        ids -= set(map(id, tracked.wrappers))
        for optimizer in tracked.optimizers.values() if tracked.wrappers else ():
            ids |= {
                id(getattr(optimizer, it, None)) for it in ("state", "param_groups", "defaults")
            }
        return Elsewhere(objects, weights, ids, self.values)

    def capture(self, *, copy: bool, spares: Spares | None = None) -> Snapshot:
        """With `copy`, on the host, for a checkpoint. Without, the live tensors, for a joiner."""
        encoder, records = Encoder(copy, spares=spares or Spares()), self.records
        parts, held = self.encode_tracked(encoder), {} if copy else records.held
        rest = {
            "position": vars(self.position) | {"noise": asdict(self.position.noise)},
            "journal_blocks": _blocks(self.journal),
            "records": [list(map(list, records.kept)), records.loops, records.dropped],
            "held": {name: [json.dumps(it.parts), list(it.tensors)] for name, it in held.items()},
            "variables": self.variables.save(only_this_loop=False, records_dropped=records.dropped),
            "given": [self.given.first, self.given.last],
            "counters": [counter.value for counter in self.variables.counters()],
        }
        parts |= {name: encoder.encode(value, name) for name, value in rest.items()}
        return Snapshot(parts, encoder.tensors)

    def encode_tracked(self, encoder: Encoder) -> dict[str, Any]:
        """The tracked objects and `run.state`. Raises for what cannot be saved."""
        tracked, plain, encoder = self.tracked, encoder, replace(encoder, sharded=True)
        parts = {
            _OBJECT + name: encoder.encode(thing.state_dict(), f"{name}.state_dict()")
            for name, thing in tracked.objects.items()
        }
        parts |= {
            _INNER + name: encoder.encode(optimizer.state_dict(), f"{name}.state_dict()")
            for name, optimizer in tracked.optimizers.items()
            if name not in tracked.objects
        }
        parts["values"] = plain.encode(self.values, "run.state")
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
                name: [optimizers.default_tensors(thing, group) for group in thing.param_groups]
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
        optimizers.require_same("The tracked objects", saved, tracked.objects)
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
        gradients = snapshot.part("gradients", lazy=True)
        for name, parameter in tracked.parameters.items():
            parameter.requires_grad_(trainable.get(name, parameter.requires_grad))
            _restore_gradient(parameter, gradients.get(name))
        self.set_values(snapshot.part("values", self.device))
        position = snapshot.part("position", self.device)
        self.position = Position(**position | {"noise": NoiseScale(**position["noise"])})
        self.journal, self.records = journal_in(snapshot), records_in(snapshot)
        if "given" in snapshot.parts and self.given.observer is None:
            self.given.first, self.given.last = snapshot.part("given")

    def restore_only(self, snapshot: Snapshot, names: Collection[str]) -> None:
        """Load these objects' `state_dict`, and nothing else."""
        # Optimisers come first, since a scheduler may look at the groups that they gain.
        holders = {name.partition(".")[0] for name in self.tracked.optimizers}
        for name in sorted(names, key=lambda name: name not in holders):
            self._restore_with_optimizers(name, snapshot)

    def misfit(self, snapshot: Snapshot, names: Collection[str]) -> str | None:
        """The first of these objects that it lacks, or has with other tensors."""
        for name in names:
            if _OBJECT + name not in snapshot.parts:
                return name
            if isinstance(thing := self.tracked.objects.get(name), nn.Module):
                both = snapshot.part(_OBJECT + name, lazy=True), thing.state_dict()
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
        saved = OrderedDict(snapshot.part(_OBJECT + name, lazy=True))
        if extra := {key for key in saved if key.endswith("_extra_state")}:
            saved |= snapshot.entries(_OBJECT + name, extra, self.device)
        torch_private.set_module_versions(saved, snapshot.part("versions").get(name))
        try:
            module.load_state_dict(saved)
        except RuntimeError as error:
            raise TrainingError(f"The saved state does not fit {name!r}. {error}") from None

    def _restore_with_optimizers(self, name: str, snapshot: Snapshot) -> None:
        tracked, parts = self.tracked, snapshot.parts
        family = {
            key: it for key, it in tracked.optimizers.items() if f"{key}.".startswith(f"{name}.")
        }
        groups = snapshot.part("groups") if family else {}
        defaults = snapshot.part("default_tensors") if family and "default_tensors" in parts else {}
        for key in (key for key in family if key in groups or key == name):
            optimizers.match_groups(key, family[key], groups.get(key, []), tracked.parameters)
        things = {_OBJECT + name: tracked.objects[name]}
        things |= {_INNER + key: it for key, it in family.items() if _INNER + key in parts}
        for part, thing in things.items():
            if isinstance(thing, nn.Module):
                self._restore_module(name, thing, snapshot)
                continue
            saved = snapshot.part(part, self.device, lazy=isinstance(thing, Optimizer))
            with optimizers.keeping_containers(family, defaults):
                thing.load_state_dict(saved)
            if isinstance(thing, Optimizer):
                optimizers.keep_types(thing, saved)


def objects_in(snapshot: Snapshot) -> list[str]:
    return [part.removeprefix(_OBJECT) for part in snapshot.parts if part.startswith(_OBJECT)]


def _blocks(journal: list[bytes]) -> list[bytes]:
    """A full block never changes, and so is stored once."""
    full = len(journal) - len(journal) % _BLOCK
    blocks = [_full_block(tuple(journal[at : at + _BLOCK])) for at in range(0, full, _BLOCK)]
    return [*blocks, _block(journal[full:])] if journal[full:] else blocks


def _block(entries: Sequence[bytes]) -> bytes:
    return b"".join(len(entry).to_bytes(8, "little") + entry for entry in entries)


_full_block = cache(_block)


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


def _require_shape(name: str, saved: Tensor, here: Tensor) -> None:
    if saved.shape != here.shape:
        raise TrainingError(
            f"{name} has shape {list(here.shape)}, but {list(saved.shape)} in the saved state."
        )
