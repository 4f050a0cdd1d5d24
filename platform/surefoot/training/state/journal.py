"""The recorded result of each loop, and of each evaluation between loops, for a replay."""

from typing import Any

from surefoot.checkpoints.codec import pack, unpack
from surefoot.training.errors import TrainingError
from surefoot.training.state.training_state import TrainingState


class Journal:
    def __init__(self, state: TrainingState) -> None:
        self._state = state
        # `run.state` at the last loop's end. An entry holds only the keys that changed since.
        self._values: dict[Any, bytes] = {}

    def of_loop(self) -> bytes:
        position, before = self._state.position, self._values
        self._values = {
            key: pack(value, f"run.state[{key!r}]") for key, value in self._state.values.items()
        }
        entry = {
            "call": "steps",
            "step": position.step,
            "epoch": position.epoch + bool(position.offset),
            "values": {k: None if v == before.get(k) else v for k, v in self._values.items()},
        }
        return pack(entry, "run.state")

    def of_evaluation(self, result: dict[str, float]) -> bytes:
        return pack({"call": "evaluate", "result": result}, "the result")

    def replay(self, data: bytes, call: str, line: str) -> Any:
        entry = unpack(data)
        if entry["call"] != call:
            raise TrainingError(
                f"Replaying the script reached {call} at {line}, where the job had called "
                f"{entry['call']}. Code between loops must take the same path each time: keep what "
                "it depends on in run.state."
            )
        if call == "evaluate":
            return entry["result"]
        state = self._state
        self._values = {key: new or self._values[key] for key, new in entry["values"].items()}
        state.set_values({key: unpack(value, state.device) for key, value in self._values.items()})
        state.position.step, state.position.epoch = entry["step"], entry["epoch"]
        return None
