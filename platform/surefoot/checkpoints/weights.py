"""One tracked module's tensors out of a checkpoint, as a file that needs no Surefoot."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import safetensors.torch
import torch
from torch import Tensor

from surefoot.checkpoints.catalog import STATE
from surefoot.checkpoints.codec import Decoder, load_tensors
from surefoot.checkpoints.snapshot import TABLE
from surefoot.torch_private import COMPILED_PREFIX


class NoWeights(ValueError):
    pass


class _Tensors:
    """A checkpoint's tensors by number. A file is fetched when one of its own is first needed."""

    def __init__(self, table: Any, names: list[str], fetch: Callable[[str], Path]) -> None:
        self._table = table
        self._names = names
        self._fetch = fetch
        self._paths: dict[int, Path] = {}
        self._numbered: list[Tensor] = []

    def __getitem__(self, index: int) -> Tensor:
        if self._table is None:  # format 1, whose files hold the tensors in order
            while len(self._numbered) <= index:
                self._numbered += load_tensors(self._path(len(self._paths)).read_bytes())
            return self._numbered[index]
        number, key = self._table[index]
        with safetensors.safe_open(self._path(number), "pt") as file:
            return file.get_tensor(key)

    def _path(self, number: int) -> Path:
        if number not in self._paths:
            self._paths[number] = self._fetch(self._names[number])
        return self._paths[number]


def write_weights(
    name: str, files: Sequence[str], fetch: Callable[[str], Path], target: Path
) -> list[str]:
    """`fetch` gives one of the checkpoint's `files`. Returns the keys that hold no dense tensor."""
    parts = json.loads(fetch(STATE).read_bytes())
    names = sorted(it for it in files if it.startswith("tensors-"))
    tensors = cast(Sequence[Tensor], _Tensors(parts.get(TABLE), names, fetch))
    if name not in Decoder(tensors).decode(parts["versions"]):
        raise NoWeights(f"{name} is not a module, so it has no weights.")
    saved = Decoder(tensors).decode(parts[f"object/{name}"])
    dense = {
        k: it for k, it in saved.items() if isinstance(it, Tensor) and it.layout == torch.strided
    }
    weights, seen = {}, set[int]()
    for key, tensor in dense.items():  # a tied one is written under each of its names
        own = tensor.clone() if id(tensor) in seen else tensor
        weights[key.replace(COMPILED_PREFIX, "")] = own.contiguous()
        seen.add(id(tensor))
    safetensors.torch.save_file(weights, target, metadata={"format": "pt"})
    return [key for key in saved if key not in dense]
