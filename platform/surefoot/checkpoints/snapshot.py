"""A job's whole state at one moment, as a checkpoint stores it and a joining worker receives it."""

import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from surefoot.checkpoints import catalog
from surefoot.checkpoints.codec import Decoder, load_tensors, save_tensors
from surefoot.storage import Storage

STATE = "state.json"
# Bounds the extra memory that reading takes, and how long one call holds the interpreter.
SHARD_BYTES = 64 << 20


@dataclass(frozen=True)
class Snapshot:
    parts: dict[str, Any]  # encoded, and decoded one by one so that each can choose its device
    tensors: list[Tensor]

    def part(self, name: str, device: torch.device | None = None) -> Any:
        """What was on a GPU goes to `device`. Without one, a checkpoint's stays on the host."""
        return Decoder(self.tensors, device).decode(self.parts[name])

    def entries(self, name: str, keys: Collection[Any], device: torch.device) -> dict[Any, Any]:
        """Some of a part that is a dict."""
        decoder, (items,) = Decoder(self.tensors, device), self.parts[name].values()
        return dict(decoder.decode([item for item in items if decoder.decode(item[0]) in keys]))

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def files(self) -> Iterator[tuple[str, list[memoryview]]]:
        """`STATE`, then the tensors in order. Each file comes in pieces."""
        yield STATE, [memoryview(json.dumps(self.parts, allow_nan=False).encode())]
        first = size = shard = 0
        for end, tensor in enumerate(self.tensors, 1):
            size += tensor.nbytes
            if size >= SHARD_BYTES or end == len(self.tensors):
                yield (
                    f"tensors-{shard:05}.safetensors",
                    save_tensors(self.tensors[first:end], first),
                )
                first, size, shard = end, 0, shard + 1

    @classmethod
    def from_files(cls, files: Iterable[bytes]) -> "Snapshot":
        contents = iter(files)
        parts = json.loads(next(contents))
        return cls(parts, [tensor for data in contents for tensor in load_tensors(data)])

    @classmethod
    def read(cls, job: Storage, folder: str, manifest: catalog.Manifest) -> "Snapshot":
        """Raises `InvalidCheckpoint` unless every file matches its checksum."""
        names = [STATE, *sorted(name for name in manifest.files if name.endswith(".safetensors"))]
        return cls.from_files(
            catalog.read_file(job, f"{folder}/{name}", manifest.files[name]) for name in names
        )
