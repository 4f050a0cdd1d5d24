"""A job's whole state at one moment, as a checkpoint stores it and a joining worker receives it."""

import json
import posixpath
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from surefoot.checkpoints import catalog
from surefoot.checkpoints.catalog import STATE
from surefoot.checkpoints.codec import Decoder, Encoder, Placeholder, Spares, load_tensors
from surefoot.storage import Storage

TABLE = "tensors"  # in `STATE`: for each tensor, the number of its file and its key there


@dataclass(frozen=True)
class Snapshot:
    parts: dict[str, Any]  # encoded, and decoded one by one so that each can choose its device
    tensors: Sequence[Tensor]
    # By place, the tensors that are only stand-ins here: the number of a slice's file, and a key.
    sliced: Mapping[int, tuple[int, str]] = field(default_factory=dict)
    sliced_files: int = 0  # which come first
    lazy: Sequence[Tensor] | None = None  # the same tensors, each read from its file as it is used

    def part(self, name: str, device: torch.device | None = None, lazy: bool = False) -> Any:
        """What was on a GPU goes to `device`. Without one, a checkpoint's stays on the host."""
        return Decoder((lazy and self.lazy) or self.tensors, device).decode(self.parts[name])

    def entries(self, name: str, keys: Collection[Any], device: torch.device) -> dict[Any, Any]:
        """Some of a part that is a dict."""
        decoder, (items,) = Decoder(self.tensors, device), self.parts[name].values()
        return dict(decoder.decode([item for item in items if decoder.decode(item[0]) in keys]))

    @property
    def size(self) -> int:
        return sum(it.nbytes for it in self.tensors if not isinstance(it, Placeholder))

    @classmethod
    def of(cls, value: Any, path: str, spares: Spares | None = None) -> "Snapshot":
        """A copy of one value, on the host."""
        encoder = Encoder(copy=True, spares=spares or Spares(), sharded=True)
        return cls({"value": encoder.encode(value, path)}, encoder.tensors)

    @classmethod
    def unpack(cls, data: bytes) -> "Snapshot":
        """As `of` would give it, for a value that `pack` was given."""
        line, _, rest = data.partition(b"\n")
        return cls({"value": json.loads(line)}, load_tensors(rest) if rest else [])

    @classmethod
    def from_files(cls, files: Iterable[bytes]) -> "Snapshot":
        """`STATE`, and then the tensors' files in the order of their names."""
        contents = iter(files)
        parts = json.loads(next(contents))
        if TABLE not in parts:  # format 1
            return cls(parts, [tensor for data in contents for tensor in load_tensors(data)])
        loaded, tensors, taken = list(map(safetensors.torch.load, contents)), [], set()
        for number, key in parts.pop(TABLE):
            # Tensors with equal values are stored once, and must not come back tied.
            tensor = loaded[number][key]
            tensors.append(tensor.clone() if (number, key) in taken else tensor)
            taken.add((number, key))
        return cls(parts, tensors)

    @classmethod
    def read(
        cls, job: Storage, folder: str, manifest: catalog.Manifest, within: str = ""
    ) -> "Snapshot":
        """The state, or the snapshot in the checkpoint's folder `within`.

        Raises `InvalidCheckpoint` unless every file matches its checksum.
        """
        return cls.from_files(
            catalog.read_file(job, file.location(folder, name), file)
            for name, file in files_within(manifest, within).items()
        )


def files_within(manifest: catalog.Manifest, within: str) -> dict[str, catalog.CheckpointFile]:
    """One snapshot's files, in the order that `from_files` takes. Nothing, if it is not there."""
    start = posixpath.join(within, STATE), posixpath.join(within, "tensors-")
    return {name: manifest.files[name] for name in sorted(manifest.files) if name.startswith(start)}
