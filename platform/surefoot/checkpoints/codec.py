"""Training state as JSON plus tensors, with no pickle.

JSON's own scalars and lists stand for themselves. Every other value is an object with one key that
names its type. Checkpoints hold this form, so a tag may be added but never changed.
"""

import json
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from surefoot.torch_private import sparse_parts

CPU = torch.device("cpu")

_COLLECTIONS: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_TAGS = {kind: tag for tag, kind in (_COLLECTIONS | _MAPPINGS).items()}


class UnsupportedState(ValueError):
    """A value that the codec has no form for."""


class Placeholder(Tensor):
    """A tensor whose values may be on other workers, or on a disk."""

    def whole(self) -> Tensor:
        raise NotImplementedError

    def shared_key(self) -> int | None:
        """The same on all workers, if it is one of the tensors that they hold between them."""
        raise NotImplementedError


class Spares:
    """Host tensors whose values are no longer needed.

    A copy into fresh memory takes over twice as long, as the kernel supplies each page.
    """

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self._alike: defaultdict[tuple[torch.Size, torch.dtype], list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            self._alike[tensor.shape, tensor.dtype].append(tensor)
        self._copies: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}  # each with its source

    @torch.inference_mode(False)  # or a spare made in that mode could not be written outside it
    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        alike = self._alike[torch.Size(shape), dtype]
        return alike.pop() if alike else torch.empty(shape, dtype=dtype, device=CPU)

    def leave_out(self, tensor: Tensor) -> Tensor:
        """Returns an empty tensor, which `copy` will give in place of a copy of this one."""
        self._copies[memory_of(tensor)] = (stand_in := torch.empty(0, device=CPU)), tensor
        return stand_in

    @torch.inference_mode(False)
    def copy(self, tensor: Tensor) -> Tensor:
        """A contiguous one on the host. Asked for the same memory again, it gives the same copy."""
        if (key := memory_of(tensor)) not in self._copies:
            self._copies[key] = self.take(tensor.shape, tensor.dtype).copy_(tensor), tensor
        return self._copies[key][0]


def in_memory_order(tensor: Tensor) -> Tensor:
    """As it is stored."""
    return tensor if tensor.is_contiguous() else tensor.permute(tensor.dim_order())


def memory_of(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for tensors that are the same view of the same memory."""
    if isinstance(tensor, Placeholder):
        key = tensor.shared_key()
        return (id(tensor),) if key is None else ("shard", key)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


@dataclass
class Encoder:
    """Turns values into JSON trees that point into `tensors`, which are contiguous."""

    # Take copies on the host, so that training may go on while they are written. Without that,
    # they are the values' own tensors, each on its device.
    copy: bool = False
    tensors: list[Tensor] = field(default_factory=list)
    spares: Spares = field(default_factory=Spares)  # for those copies
    sharded: bool = False  # a `Placeholder` goes into `tensors` as it is, for its holders to fill
    # Each source stays referenced, or its address could come back as another tensor's.
    _seen: dict[tuple[Any, ...], tuple[int, Tensor]] = field(default_factory=dict)

    def encode(self, value: Any, path: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind in (Tensor, torch.nn.Parameter):
            return self._tensor(value.detach(), path)
        if kind is list:
            kinds = set(map(type, value))
            if kinds <= {int, str} or (kinds == {float} and all(map(math.isfinite, value))):
                return value.copy()  # a history of numbers may be long
            return [self.encode(item, f"{path}[{i}]") for i, item in enumerate(value)]
        if kind in _COLLECTIONS.values():
            return {_TAGS[kind]: self.encode(list(value), path)}
        if kind in _MAPPINGS.values():
            return {_TAGS[kind]: self._items(value, path)}
        return self._uncommon(value, path)

    def _items(self, mapping: Any, path: str) -> list[Any]:
        return [
            [self.encode(key, f"a key of {path}"), self.encode(item, f"{path}[{key!r}]")]
            for key, item in mapping.items()
        ]

    def _uncommon(self, value: Any, path: str) -> Any:
        kind = type(value)
        if isinstance(value, Placeholder):
            return self._placeholder(value, path)
        if kind is deque:
            return {"deque": [self.encode(list(value), path), value.maxlen]}
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return {"defaultdict": [self._items(value, path), value.default_factory.__name__]}
        if kind is bytes:
            return {"bytes": self._raw(value)}
        if kind is complex:
            return {"complex": self.encode([value.real, value.imag], path)}
        if kind is range:
            return {"range": [value.start, value.stop, value.step]}
        if kind is torch.dtype:
            return {"dtype": str(value).removeprefix("torch.")}
        if kind is torch.device:
            return {"device": value != CPU}
        if isinstance(value, PurePath):
            return {"path": str(value)}
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OVT":
            shape = list(value.shape) if kind is np.ndarray else None
            return {"numpy": [self._raw(value.tobytes()), value.dtype.str, shape]}
        raise UnsupportedState(
            f"{path} is a {kind.__module__}.{kind.__qualname__}, which Surefoot cannot save. Keep "
            "state in tensors, arrays, numbers, strings and plain containers of them."
        )

    def _placeholder(self, tensor: Placeholder, path: str) -> Any:
        if tensor.shared_key() is None:
            return self._tensor(tensor.whole(), path)
        if not self.sharded or tensor.is_complex():
            raise UnsupportedState(
                f"{path} is one of the job's sharded tensors, and no copy of it. Call .clone()."
            )
        return self._tensor(tensor, path)

    def _raw(self, data: bytes) -> int:
        self.tensors.append(as_tensor(data))
        return len(self.tensors) - 1

    def _tensor(self, tensor: Tensor, path: str) -> Any:
        if tensor.layout == torch.sparse_coo:
            parts = [*sparse_parts(tensor), list(tensor.shape), tensor.is_coalesced()]
            return {"sparse": self.encode(parts, path)}
        if tensor.layout == torch.sparse_csr:
            return {"csr": self._tensor(tensor.to_sparse_coo(), path)}
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
            raise UnsupportedState(f"{path} is neither a dense nor a sparse COO or CSR tensor.")
        if tensor.is_complex():
            return {"as_complex": self._tensor(torch.view_as_real(tensor.resolve_conj()), path)}
        # Memory order is kept because it decides which kernel runs, and so the last bits.
        order = None if tensor.is_contiguous() else list(tensor.dim_order())
        if (key := memory_of(tensor)) not in self._seen:
            self._seen[key] = len(self.tensors), tensor
            if not isinstance(stored := tensor, Placeholder):
                stored = in_memory_order(tensor)
                stored = self.spares.copy(stored) if self.copy else stored.contiguous()
            self.tensors.append(stored)
        return {"tensor": [self._seen[key][0], order, tensor.device != CPU]}


class Decoder:
    """Rebuilds values. Tied tensors stay tied.

    Those that were on an accelerator go to `device`. Without one, they stay where they are now.
    """

    def __init__(self, tensors: Sequence[Tensor], device: torch.device | None = None) -> None:
        self._tensors = tensors
        self._device = device
        self._built: dict[int, Tensor] = {}

    def _reader(self, tag: str) -> Callable[[Any], Any]:
        # Not kept in `self`: that cycle would hold a whole state until the next full collection.
        readers: dict[str, Callable[[Any], Any]] = {
            "float": float,
            "tensor": self._tensor,
            "sparse": self._sparse,
            "csr": lambda body: self.decode(body).to_sparse_csr(),
            "as_complex": lambda body: torch.view_as_complex(self.decode(body)),
            "deque": lambda body: deque(self.decode(body[0]), body[1]),
            "defaultdict": lambda body: defaultdict(_FACTORIES[body[1]], self.decode(body[0])),
            "bytes": lambda body: as_bytes(self._tensors[body]),
            "complex": lambda body: complex(*self.decode(body)),
            "range": lambda body: range(*body),
            "dtype": lambda body: getattr(torch, body),
            "device": lambda body: (body and self._device) or CPU,
            "path": Path,
            "numpy": self._numpy,
        }
        return readers[tag]

    def decode(self, tree: Any) -> Any:
        if isinstance(tree, list):
            return [self.decode(item) for item in tree]
        if not isinstance(tree, dict):
            return tree
        ((tag, body),) = tree.items()
        if tag == "dict":
            return {self.decode(key): self.decode(item) for key, item in body}
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(self.decode(body)))
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](self.decode(body))
        return self._reader(tag)(body)

    def _tensor(self, body: list[Any]) -> Tensor:
        index, order, accelerated = body
        if index not in self._built:
            tensor = self._tensors[index].to(device=self._device if accelerated else CPU)
            if order is not None:
                tensor = tensor.permute([order.index(axis) for axis in range(len(order))])
            self._built[index] = tensor
        return self._built[index]

    def _sparse(self, body: list[Any]) -> Tensor:
        indices, values, shape, coalesced = self.decode(body)
        return torch.sparse_coo_tensor(
            indices, values, shape, is_coalesced=coalesced, check_invariants=False
        )

    def _numpy(self, body: list[Any]) -> Any:
        index, dtype, shape = body
        flat = self._tensors[index].numpy().view(dtype)
        return flat[0] if shape is None else flat.reshape(shape).copy()


def as_tensor(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def as_bytes(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()


def save_tensors(tensors: Mapping[Any, Tensor]) -> list[memoryview]:
    """A safetensors file: its header, then the tensors' memory.

    The library's own writer would copy every byte twice, and hold up training while it did.
    """
    header, order = safetensors_header(tensors)
    flat = (tensors[key].reshape(-1) for key in order if tensors[key].numel())
    return [memoryview(header), *(it.view(torch.uint8).numpy().data for it in flat)]


def safetensors_header(
    tensors: Mapping[Any, Tensor], metadata: Mapping[str, str] | None = None
) -> tuple[bytes, list[Any]]:
    """And the keys in the order in which their bytes follow: widest types first, to be aligned."""
    order, end = sorted(tensors, key=lambda key: -tensors[key].itemsize), 0
    entries: dict[Any, Any] = {"__metadata__": metadata} if metadata else {}
    for key, tensor in ((key, tensors[key]) for key in order):
        span = [end, end := end + tensor.nbytes]
        entries[key] = {"dtype": _name(tensor.dtype), "shape": tensor.shape, "data_offsets": span}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header, order


@cache
def _name(dtype: torch.dtype) -> str:
    """What safetensors calls this type."""
    sample = safetensors.torch.save({"it": torch.empty(0, dtype=dtype, device=CPU)})
    return json.loads(sample[8:])["it"]["dtype"]


def load_tensors(data: bytes) -> list[Tensor]:
    """From a file whose keys are numbers."""
    named = safetensors.torch.load(data)
    return [named[key] for key in sorted(named, key=int)]


def pack(value: Any, path: str) -> bytes:
    """A small value as one string of bytes: a line of JSON, then its tensors."""
    encoder = Encoder()
    line = json.dumps(encoder.encode(value, path)).encode()
    tensors = {number: tensor.cpu() for number, tensor in enumerate(encoder.tensors)}
    return b"".join([line, b"\n", *(save_tensors(tensors) if tensors else ())])


def unpack(data: bytes, device: torch.device = CPU) -> Any:
    line, _, rest = data.partition(b"\n")
    return Decoder(load_tensors(rest) if rest else [], device).decode(json.loads(line))
