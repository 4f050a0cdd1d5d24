"""The recorded result of each loop, and of each evaluation and `run.once` between loops.

A replay takes those in place of the work, so that the code between loops sees what it saw before.
"""

import hashlib
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

from surefoot.checkpoints.codec import Encoder, Spares, pack, unpack
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.training.errors import TrainingError
from surefoot.training.outputs import take_apart
from surefoot.training.state import delta, loop_end
from surefoot.training.state.records import HELD_BYTES
from surefoot.training.state.training_state import TrainingState
from surefoot.training.variables.namespaces import call_site

_INLINE_BYTES = 1024  # less is part of the entry, which is never dropped
_WHOLE_BYTES = 256  # a longer value of `run.state` is recorded as a difference


class Recorded(NamedTuple):
    entry: dict[str, Any]
    records: Mapping[str, Snapshot]  # those of the entry's that are still to be had, by kind
    just_loaded: bool = False  # the state is that of this call's end


class Journal:
    def __init__(self, state: TrainingState) -> None:
        self.gap = False  # the replay has lacked a record, so variables may be wrong
        self.lacks_weights = False  # of the loop that was replayed last
        self._state = state
        # `run.state` at the last loop's end. An entry holds only what has changed since.
        self._values: dict[Any, bytes] = {}
        # By site and kind, the last that was replayed. It stands in for those that are dropped.
        self._latest: dict[tuple[str, str], Any] = {}
        self.sites: set[str] = set()  # of the loops replayed

    def of_loop(self, site: str, fingerprints: list[int], spares: Spares | None) -> bytes:
        """Only with `spares` is a large record copied, for the checkpoint that follows."""
        state, before = self._state, self._values
        position = state.position
        self._values = {
            key: pack(value, f"run.state[{key!r}]") for key, value in state.values.items()
        }
        entry: dict[str, Any] = {
            "call": "steps",
            "step": position.step,
            "epoch": position.epoch + bool(position.offset),
            "values": {key: _change(before.get(key), it) for key, it in self._values.items()},
            "records": {},
        }
        contents = {
            "weights": loop_end.capture(state.tracked, position.frozen),
            "variables": state.variables.save(only_this_loop=True),
        }
        for kind, content in contents.items():
            measure = Encoder(sharded=True)
            size = len(str(measure.encode(content, "the state")))
            size += sum(tensor.nbytes for tensor in measure.tensors)
            if kind == "variables" and size <= _INLINE_BYTES:
                entry[kind] = pack(content, "the variables")
                continue
            entry["records"][kind] = name = self._name(kind, repr(fingerprints).encode())
            state.records.add(name, f"{site} {kind}", size)
            if size <= HELD_BYTES or spares is not None:
                memory = None if size <= HELD_BYTES else spares
                state.records.held[name] = Snapshot.of(content, "the state", memory)
        state.records.loops += 1
        return pack(entry, "run.state")

    def of_evaluation(self, call: str, outcome: Any) -> bytes:
        """Large ones are kept for a line's first and newest loop. A replay computes the others."""
        packed = pack(outcome, f"The result of run.{call}")
        if len(packed) <= _INLINE_BYTES:
            return pack({"call": call, "outcome": packed}, "the result")
        records, name = self._state.records, self._name("outcome", packed)
        records.add(name, call_site(), len(packed), irreplaceable=True, only_newest=True)
        records.held[name] = Snapshot.unpack(packed)
        records.held = {
            it.name: records.held[it.name] for it in records.kept if it.name in records.held
        }
        return pack({"call": call, "records": {"outcome": name}}, "the result")

    def of_once(self, result: bytes) -> bytes:
        if len(result) <= _INLINE_BYTES:
            return pack({"call": "once", "result": result}, "the result")
        records, name = self._state.records, self._name("result", result)
        records.add(name, call_site(), len(result), irreplaceable=True)
        records.held[name] = Snapshot.unpack(result)
        return pack({"call": "once", "records": {"result": name}}, "the result")

    def _name(self, kind: str, content: bytes) -> str:
        return f"{self._state.position.call:07}-{kind}-{hashlib.sha256(content).hexdigest()[:12]}"

    def replay_evaluation(
        self, recorded: Recorded, call: str, line: str, data: str, compute: Callable[[], Any]
    ) -> Any:
        entry, device, place = recorded.entry, self._state.device, (call_site(), data)
        _require_same_call(entry, call, line)
        if "result" in entry:  # format 1
            return take_apart(entry["result"]), {}
        if "outcome" in entry:
            return unpack(entry["outcome"], device)
        if (own := recorded.records.get("outcome")) is not None:
            self._latest[place] = own.part("value", device)
        elif self.lacks_weights and place in self._latest:
            self.gap = True
        else:
            self._latest[place] = compute()
            name = self._name("outcome", pack(self._latest[place], "the result"))
            self.gap |= name != entry["records"]["outcome"]
        return deepcopy(self._latest[place])

    def replay(self, recorded: Recorded, call: str, line: str) -> Any:
        entry, state = recorded.entry, self._state
        _require_same_call(entry, call, line)
        if call == "once":
            result, own = self._content(entry, recorded, "result")
            if result is None:
                raise TrainingError(
                    f"The result of run.once at {line} is missing from the job's checkpoints. Put "
                    "their files back, or take the weights into a new job with start_from.only."
                )
            return result, own
        self._values = {
            k: _changed(self._values.get(k, b""), it) for k, it in entry["values"].items()
        }
        state.position.step, state.position.epoch = entry["step"], entry["epoch"]
        if not recorded.just_loaded:
            self._put_back(entry, recorded)
        return None

    def _put_back(self, entry: dict[str, Any], recorded: Recorded) -> None:
        state = self._state
        self.sites.add(call_site())
        variables, own = self._content(entry, recorded, "variables")
        restorer = state.variables.restorer(variables or [])
        state.set_values({key: unpack(value, state.device) for key, value in self._values.items()})
        self.lacks_weights = "weights" not in recorded.records
        if (weights := recorded.records.get("weights")) is None:
            self.gap = True
        else:
            state.tracked = state.tracked.refreshed()
            loop_end.restore(state.tracked, weights, state.device)
        restorer.apply(moving_iterators=own)

    def _content(self, entry: dict[str, Any], recorded: Recorded, kind: str) -> tuple[Any, bool]:
        """And whether it is the call's own, and not an earlier one's in its place."""
        device = self._state.device
        if kind in entry:
            return unpack(entry[kind], device), True
        place, own = (call_site(), kind), recorded.records.get(kind)
        if own is None:
            self.gap = True
        else:
            self._latest[place] = own.part("value", device)
        return self._latest.get(place), own is not None

    def end_replay(self) -> None:
        self._latest.clear()
        self.lacks_weights = False


def _change(old: bytes | None, new: bytes) -> bytes | delta.Delta | None:
    if old == new:
        return None
    return new if old is None or len(new) <= _WHOLE_BYTES else delta.delta(old, new)


def _changed(old: bytes, change: bytes | delta.Delta | None) -> bytes:
    return delta.apply(old, change) if isinstance(change, tuple) else change or old


def _require_same_call(entry: dict[str, Any], call: str, line: str) -> None:
    if entry["call"] != call:
        raise TrainingError(
            f"Replaying the script reached {call} at {line}, where the job had called "
            f"{entry['call']}. Code between loops must take the same path each time: keep what "
            "it depends on in run.state."
        )
