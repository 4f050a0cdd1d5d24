"""A function as a job's code: pickled, with a script that calls it."""

import inspect
import linecache
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import cloudpickle

from surefoot.client.connection import Connection, Json
from surefoot.client.errors import ClientError
from surefoot.client.packing import pack
from surefoot.client.uploads import PathLike

_SCRIPT = "surefoot_function.py"
_PICKLE = "surefoot_function.pickle"
_TEXT = f'''"""Calls the function that was submitted."""

import linecache
import pickle
import sys

if sys.version_info[:2] != {sys.version_info[:2]}:
    raise SystemExit(
        "The function was submitted from Python {sys.version_info[0]}.{sys.version_info[1]}, but "
        f"the worker has {{sys.version.split()[0]}}. Use the same version, or submit a script."
    )
with open("{_PICKLE}", "rb") as _file:
    _name, _lines, _function = pickle.load(_file)
linecache.cache[_name] = 0, None, _lines, _name
del _file, _lines
_classes = _function.__globals__.items()  # a checkpoint finds them by name
globals().update({{name: it for name, it in _classes if isinstance(it, type)}})
del _classes
_function()
'''


@contextmanager
def packed(
    connection: Connection, function: Callable[[], Any], folder: PathLike | None, keys: Json
) -> Iterator[tuple[Json, Path]]:
    """A spec, and a zip that holds the function and that folder's files."""
    name = getattr(function, "__name__", "<lambda>").strip("<>")
    with TemporaryDirectory() as scratch:
        if folder is not None:
            limits = connection.call("GET", "/server")["limits"]
            with Path(scratch, "code.zip").open("wb") as file:
                pack(Path(folder), None, file, limits)
        with zipfile.ZipFile(path := Path(scratch, "code.zip"), "a") as archive:
            _add_to(archive, function, with_modules=folder is None)
        yield {"name": name, **keys, "entrypoint": _SCRIPT}, path


def _add_to(archive: zipfile.ZipFile, function: Callable[[], Any], with_modules: bool) -> None:
    """`with_modules` takes along what it uses of the modules in the current folder."""
    name = getattr(function, "__name__", type(function).__name__)
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise ClientError(
            f"{name} is called without arguments, but it is {error}. Pass params, and read them "
            "in it from surefoot.init().params."
        ) from None
    called = function if inspect.isfunction(function) else lambda: function()
    filename = called.__code__.co_filename
    try:
        with _by_value(_local_modules() if with_modules else []):
            data = cloudpickle.dumps((filename, linecache.getlines(filename), called))
    except Exception as error:
        raise ClientError(
            f"{name} uses something that cannot be sent: {error}. Make that within the function."
        ) from None
    archive.writestr(_SCRIPT, _TEXT)
    archive.writestr(_PICKLE, data)


def _local_modules() -> list[ModuleType]:
    def is_local(name: str, module: Any) -> bool:
        file = vars(module).get("__file__") if inspect.ismodule(module) else None
        top = Path.cwd() / name.partition(".")[0]
        return isinstance(file, str) and (file == f"{top}.py" or file.startswith(f"{top}/"))

    return [module for name, module in sys.modules.copy().items() if is_local(name, module)]


@contextmanager
def _by_value(modules: list[ModuleType]) -> Iterator[None]:
    with ExitStack() as stack:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
