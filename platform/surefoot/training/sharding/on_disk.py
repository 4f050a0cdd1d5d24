"""A model that fits in no worker's memory: how it is built, read from a checkpoint and saved."""

import json
import mmap
import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from surefoot.checkpoints import catalog
from surefoot.checkpoints.catalog import STATE
from surefoot.checkpoints.codec import CPU, safetensors_header
from surefoot.checkpoints.snapshot import TABLE, Snapshot, files_within
from surefoot.checkpoints.writing import ALONE, ALONE_FROM
from surefoot.storage import Storage
from surefoot.torch_private import COMPILED_PREFIX, OperatorWatch, memory_id
from surefoot.training.errors import TrainingError
from surefoot.training.nested import raw_bytes
from surefoot.training.sharded_tensor import (
    IN_CHECKPOINT,
    ShardedTensor,
    ShardStorage,
    View,
    become,
    meta_of,
)


class Spill:
    """One tensor in a file of the node's. The file has no name, and so goes with this process."""

    def __init__(self, values: Tensor, folder: Path) -> None:
        meta = meta_of(values)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, meta.nbytes)  # or a full disk would be a SIGBUS
            self._memory = mmap.mmap(file.fileno(), meta.nbytes)
        flat = torch.frombuffer(self._memory, dtype=meta.dtype)
        self.tensor = flat.as_strided(meta.shape, meta.stride())
        self.save(values)

    def leave_memory(self) -> None:
        self._memory.madvise(mmap.MADV_DONTNEED)

    def save(self, values: Tensor) -> None:
        self.tensor.copy_(values.detach())
        self.leave_memory()

    def load(self, device: torch.device) -> Tensor:
        with torch.inference_mode(False):
            values = self.tensor.to(device, copy=True)
        self.leave_memory()
        return values

    def storage(self, name: str, device: torch.device) -> ShardStorage:
        load = partial(self.load, device)
        return ShardStorage(name, meta_of(self.tensor), device, load=load, save=self.save)


def on_disk(name: str, values: Tensor, device: torch.device, folder: Path) -> ShardStorage:
    """For this worker alone. A small one stays in memory, as each file takes a descriptor."""
    if values.nbytes >= ALONE_FROM:
        return Spill(values, folder).storage(name, device)
    own = values.detach().to(device, copy=True)
    return ShardStorage(name, meta_of(own), device, own)


class _Building(OperatorWatch):
    """Each parameter moves to the disk as it is made, and its pages go after each operator."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.spills: dict[int, Spill] = {}  # by their memory
        self._folder = folder

    def spill(self, _module: nn.Module, _name: str, parameter: Any) -> None:
        plain = type(parameter) is nn.Parameter and parameter.layout == torch.strided
        large = plain and parameter.is_cpu and parameter.nbytes >= ALONE_FROM
        if large and memory_id(parameter) not in self.spills:
            spill = Spill(parameter, self._folder)
            self.spills[memory_id(spill.tensor)] = spill
            parameter.data = spill.tensor

    def run(self, name: str, arguments: dict[str, Any], written: list[str], call: Any) -> Any:
        result = call()
        for it in arguments.values():
            plain = type(it) in (Tensor, nn.Parameter) and it.layout == torch.strided
            if plain and (spill := self.spills.get(memory_id(it))):
                spill.leave_memory()
        return result


def build(fn: Callable[[], nn.Module], device: torch.device, folder: Path) -> nn.Module:
    """The module, with the bits that `fn` gives it. Its parameters are on the disk until a loop."""
    building = _Building(folder)
    with register_module_parameter_registration_hook(building.spill), building:
        model = fn()
    seen: dict[tuple[int, int], str] = {}
    for name, parameter in model.named_parameters():
        if type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
            continue
        if parameter.is_meta:
            raise TrainingError(f"{name} has no values. Build the model on the CPU in run.build.")
        memory = memory_id(parameter), int(parameter.storage_offset())
        if parameter.numel() and seen.setdefault(memory, name) != name:
            raise TrainingError(
                f"{name} shares its memory with {seen[memory]}, and so cannot be sharded. To tie "
                "two weights, use one Parameter for both."
            )
        spill = building.spills.get(memory[0])
        whole = spill is not None and meta_of(parameter).stride() == spill.tensor.stride()
        if spill is not None and whole and parameter.shape == spill.tensor.shape:
            storage = spill.storage(name, device)
        else:
            storage = on_disk(name, parameter, device, folder)
        vars(parameter)["memory_before"] = parameter.detach()  # so that its address stays its own
        become(parameter, View(storage, storage.meta))
    for parameter in model.parameters():
        vars(parameter).pop("memory_before", None)
    return model.to(device)


def save(model: nn.Module, path: Path) -> None:
    """As safetensors, with one tensor in memory at a time."""
    named = {k.replace(COMPILED_PREFIX, ""): it for k, it in model.state_dict().items()}
    dense = {
        k: it for k, it in named.items() if isinstance(it, Tensor) and it.layout == torch.strided
    }
    if others := named.keys() - dense.keys():
        raise TrainingError(f"{min(others)} is no dense tensor, so safetensors cannot hold it.")
    header, order = safetensors_header(dense, {"format": "pt"})
    path.parent.mkdir(parents=True, exist_ok=True)
    with Storage(str(path.parent.resolve())).create(path.name) as file:
        file.write(header)
        for key in order:
            file.write(raw_bytes(dense[key]))


class _FromFiles(Sequence[Tensor]):
    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors

    def __len__(self) -> int:
        return len(self._tensors)

    def __getitem__(self, place: Any) -> Any:
        tensor = self._tensors[place]
        return tensor.whole() if isinstance(tensor, ShardedTensor) else tensor


def read_lazily(job: Storage, folder: str, manifest: catalog.Manifest, within: str) -> Snapshot:
    """Every file is checked now. A large tensor is then read again when it is used."""

    def reader(name: str, file: catalog.CheckpointFile) -> Callable[[], bytes]:
        return partial(catalog.read_file, job, file.location(folder, name), file)

    files = files_within(manifest, within)
    read_state, *readers = (reader(name, file) for name, file in files.items())
    parts = json.loads(read_state())
    if TABLE not in parts:  # format 1
        return Snapshot.read(job, folder, manifest, within)
    contents: list[dict[str, Any]] = []
    for read in readers:
        named: dict[str, Any] = safetensors.torch.load(read())
        if ALONE in named and named[ALONE].nbytes >= ALONE_FROM:
            named = {ALONE: (meta_of(named[ALONE]), partial(_load_alone, read))}
        contents.append(named)
    tensors: list[Tensor] = []
    for number, key in parts.pop(TABLE):
        if isinstance(found := contents[number][key], Tensor):
            tensors.append(found.clone())  # equal ones are stored once, and must not come back tied
        else:
            storage = ShardStorage(STATE, found[0], CPU, load=found[1], number=IN_CHECKPOINT)
            tensors.append(ShardedTensor.of(storage))
    return Snapshot(parts, _FromFiles(tensors), lazy=tensors)


def _load_alone(read: Callable[[], bytes]) -> Tensor:
    return safetensors.torch.load(read())[ALONE].clone()  # which aligns it
