"""The kinds of value that a variable can hold, and how to look inside each."""

import io
import queue
import socket
import sys
import threading
from argparse import Namespace as Arguments
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum, auto
from fractions import Fraction
from functools import lru_cache
from pathlib import PurePath
from types import (
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
)
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from surefoot import torch_private
from surefoot.training import devices
from surefoot.training.data import generators
from surefoot.training.data.stream_state import HUGGING_FACE_STREAMS
from surefoot.training.variables.namespaces import Namespace, is_own, package_of

ATOMS = frozenset(
    {NoneType, bool, int, float, complex, str, bytes, range, torch.Size, torch.dtype, torch.device}
)
# Saved as text, and read back by these.
AS_TEXT: dict[type, Callable[[str], Any]] = {
    datetime: datetime.fromisoformat,
    date: date.fromisoformat,
    timedelta: lambda text: timedelta(microseconds=int(text)),
    Decimal: Decimal,
    Fraction: Fraction,
}
MOST_ITEMS = 4096  # a longer container is saved whole, and what it holds is not looked into
# What these hold belongs to one process, and no result depends on it.
_DISPLAYS = ("tqdm", "rich", "matplotlib", "wandb", "mlflow", "tensorboard", "tensorboardX")
_OF_TORCH = (
    "profiler",
    "autograd",
    "utils.tensorboard",
    "_dynamo",
    "_inductor",
    devices.GPU,
    "jit",
)
# The adapters save what matters of these.
_OF_LIGHTNING = (
    "loops",
    "trainer.connectors",
    "strategies",
    "loggers",
    "profilers",
    "core.optimizer",
)
_OF_FRAMEWORKS = (
    *(f"accelerate.{it}" for it in ("accelerator", "data_loader", "state")),
    *(
        f"{name}.{it}"
        for name in ("lightning.pytorch", "pytorch_lightning")
        for it in _OF_LIGHTNING
    ),
)
_LEFT_ALONE = tuple(
    f"{name}." for name in (*_DISPLAYS, *_OF_FRAMEWORKS, *(f"torch.{it}" for it in _OF_TORCH))
)
# How far this process has read a Hugging Face stream, whose threads also read during a step.
_READING = "_state_dict", "_interleaved"
_LOCKS = type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Event
_RESOURCES = (io.IOBase, socket.socket, threading.Thread, queue.Queue, *_LOCKS)

_Function = TypeVar("_Function", bound=Callable[[type], Any])


def _by_type(function: _Function) -> _Function:
    return cast(_Function, lru_cache(4096)(function))


class Kind(Enum):
    ATOM = auto()
    TUPLE = auto()
    NAMED = auto()  # holds values under names: a namespace, an object, a closure, a small dict
    COLLECTION = auto()
    ARRAY = auto()
    GENERATOR = auto()  # of random numbers
    ITERATOR = auto()
    OPAQUE = auto()


class Public:
    """An object of the library whose public attributes a script may read after its loop."""


def left_alone(module: str | None) -> bool:
    return f"{module}.".startswith(_LEFT_ALONE)


def kind_of(value: Any) -> Kind:
    kind = kind_of_type(type(value))
    if kind is Kind.NAMED:
        if isinstance(value, dict):
            plain = len(value) <= MOST_ITEMS and set(map(type, value)) <= {str, int}
            return kind if plain else Kind.COLLECTION
        if isinstance(value, FunctionType | type):
            return kind if is_own(value.__module__) and not _is_enum(value) else Kind.OPAQUE
        if is_foreign(value) and not isinstance(value, nn.Module) and _holds_resource(value):
            return Kind.OPAQUE
    elif (kind is Kind.ARRAY and not _is_plain_array(value)) or (
        kind is Kind.GENERATOR and generators.is_global(value)
    ):
        return Kind.OPAQUE
    return kind


@_by_type
def kind_of_type(cls: type) -> Kind:
    package = package_of(cls.__module__)
    if cls in ATOMS or cls in AS_TEXT or issubclass(cls, PurePath | np.number | np.bool_ | np.str_):
        return Kind.ATOM
    if issubclass(cls, Enum | ModuleType | MethodType) or issubclass(cls, _RESOURCES):
        return Kind.OPAQUE
    if left_alone(cls.__module__) and issubclass(cls, dict):
        return Kind.OPAQUE
    if issubclass(cls, tuple | frozenset):
        return Kind.TUPLE
    if issubclass(cls, list | set | deque | OrderedDict):
        return Kind.COLLECTION
    if issubclass(cls, Tensor | np.ndarray):
        return Kind.ARRAY
    if generators.is_generator(cls):
        return Kind.GENERATOR
    named = dict, Namespace, Public, FunctionType, type, SimpleNamespace, Arguments
    if issubclass(cls, named) or is_own(cls.__module__):
        return Kind.NAMED
    if issubclass(cls, Iterator) and (package in ("builtins", "itertools", "torch")):
        return Kind.ITERATOR
    if issubclass(cls, nn.Module) and not cls.__module__.startswith("torch.jit"):
        return Kind.NAMED
    of_python = package in sys.stdlib_module_names or package.startswith("surefoot")
    return Kind.OPAQUE if of_python or left_alone(cls.__module__) else Kind.NAMED


def _is_enum(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Enum)


def _is_plain_array(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.flags.writeable and value.dtype.kind not in "OVT"
    dense = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
    return dense and not (value.is_meta or value.is_quantized or value.is_nested)


def is_foreign(value: Any) -> bool:
    """An object of a library's class."""
    return _is_foreign_type(type(value))


@_by_type
def _is_foreign_type(cls: type) -> bool:
    plain = Namespace, dict, list, set, deque, tuple, FunctionType, type, SimpleNamespace, Arguments
    return not (issubclass(cls, plain) or is_own(cls.__module__))


def _holds_resource(value: Any) -> bool:
    return any(issubclass(type(it), _RESOURCES) for it in named_items(value).values())


def named_items(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Namespace):
        return value.items()
    if isinstance(value, dict):
        return dict(dict.items(value))
    if isinstance(value, FunctionType):
        return _closure(value) | vars(value)
    if isinstance(value, type | Public):
        return {key: it for key, it in vars(value).items() if not key.startswith("_")}
    items: dict[str, Any] = {}
    with suppress(AttributeError):
        items |= object.__getattribute__(value, "__dict__")
    for key, slot in _slots(type(value)):
        with suppress(AttributeError):
            items[key] = slot.__get__(value)
    if type(value).__module__ == HUGGING_FACE_STREAMS:
        return items | dict.fromkeys(items.keys() & _READING)
    if isinstance(value, nn.Module):
        if (inner := torch_private.uncompiled(value)) is not value:
            return {"module": inner}
        return {key: it for key, it in items.items() if key not in torch_private.MODULE_HOOKS}
    return items


@_by_type
def _slots(cls: type) -> list[tuple[str, MemberDescriptorType]]:
    declaring = (base for base in cls.__mro__ if "__slots__" in vars(base))
    found = (item for base in declaring for item in vars(base).items())
    return [(key, slot) for key, slot in found if isinstance(slot, MemberDescriptorType)]


def _cells(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in _cells(function).items():
        with suppress(ValueError):  # not bound yet
            found[name] = cell.cell_contents
    return found


def set_item(holder: Any, key: Any, value: Any) -> None:
    """Past any `__setattr__`, as the value has been through that already."""
    if isinstance(holder, Namespace):
        holder.set(key, value)
    elif isinstance(holder, dict):
        holder[key] = value
    elif isinstance(holder, type):
        setattr(holder, key, value)
    elif isinstance(holder, FunctionType) and key in _cells(holder):
        _cells(holder)[key].cell_contents = value
    elif key in dict(_slots(type(holder))):
        object.__setattr__(holder, key, value)
    else:
        object.__getattribute__(holder, "__dict__")[key] = value


def members(collection: Any) -> list[Any]:
    """Past a subclass's own `items`, which may load what it lists."""
    if isinstance(collection, dict):
        return list(
            (OrderedDict if isinstance(collection, OrderedDict) else dict).items(collection)
        )
    return list(collection)


def refill(collection: Any, items: list[Any]) -> None:
    collection.clear()
    if isinstance(collection, dict):
        for key, value in items:
            collection[key] = value
    elif isinstance(collection, set):
        collection.update(items)
    else:
        collection.extend(items)
