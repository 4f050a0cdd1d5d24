"""Where a script's variables live: its modules, and the functions that have called the library."""

import ctypes
import inspect
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

_STANDARD = f"{Path(inspect.__file__).parent}/"


@dataclass(eq=False)
class Namespace:
    """Names for values. This one is only a way to reach them, and is never saved."""

    name: str
    held: Any
    saved = False

    def items(self) -> Mapping[Any, Any]:
        return self.held

    def set(self, key: str, value: Any) -> None:
        self.held[key] = value


class Globals(Namespace):
    saved = True

    def items(self) -> Mapping[Any, Any]:
        return {key: value for key, value in self.held.copy().items() if not key.startswith("__")}


class Locals(Namespace):
    """Of a function's frame. Before Python 3.13, `f_locals` is a copy that the frame keeps."""

    saved = True

    def items(self) -> Mapping[Any, Any]:
        kept = self.held.f_locals
        items = dict(kept)
        # It would keep alive what the script deletes. More references are the script's `locals()`.
        if isinstance(kept, dict) and sys.getrefcount(kept) <= 3:
            kept.clear()
        return items

    def set(self, key: str, value: Any) -> None:
        self.held.f_locals[key] = value
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.held), ctypes.c_int(0))


def package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


def in_library(frame: FrameType) -> bool:
    return package_of(frame.f_globals.get("__name__")) == "surefoot"


def script_frames() -> Iterator[FrameType]:
    """From the caller of the library outward, as far as the script goes."""
    frame: FrameType | None = sys._getframe(1)
    outer = frame
    while (
        outer is not None
    ):  # a framework's frames, which an adapter has called, are not the script's
        if outer.f_globals.get("__name__", "").startswith("surefoot.adapters."):
            frame = outer
        outer = outer.f_back
    while frame is not None and (in_library(frame) or _is_plumbing(frame)):
        frame = frame.f_back
    while frame is not None and not in_library(frame):
        yield frame
        frame = frame.f_back


def _is_plumbing(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "contextlib"


def call_site() -> str:
    """The same for each call from one place in the script, through whichever functions."""
    return " ".join(f"{frame.f_code.co_name}:{frame.f_lineno}" for frame in script_frames())


def is_own(module: str | None) -> bool:
    """Whether it is part of the script, and not of a library."""
    if package_of(module).startswith("surefoot"):
        return False
    file = vars(found).get("__file__") if (found := sys.modules.get(module or "")) else None
    return module == "__main__" or (isinstance(file, str) and _in_project(file))


def _in_project(file: str) -> bool:
    if "/site-packages/" in file or "/dist-packages/" in file or file.startswith(_STANDARD):
        return False
    return file.startswith((f"{Path.cwd()}/", f"{sys.path[0]}/"))


@cache
def _own_modules(_loaded: int) -> list[str]:
    return sorted(
        name for name, it in sys.modules.copy().items() if inspect.ismodule(it) and is_own(name)
    )


def script_namespaces() -> list[Namespace]:
    """Outermost first, so that a value is known by the name that it has had longest."""
    found: dict[str, Namespace] = {}
    calls = Counter[str]()
    for frame in reversed(list(script_frames())):
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        # An installed project is the script too, but not a progress bar that passes steps on.
        if code.co_flags & inspect.CO_GENERATOR and not is_own(module):
            continue
        if package_of(module) not in sys.stdlib_module_names or module == "__main__":
            found.setdefault(module, Globals(module, frame.f_globals))
            if code.co_flags & inspect.CO_OPTIMIZED:
                calls[name := f"{module}.{code.co_qualname}"] += 1
                name += "()" * calls[name]
                found[name] = Locals(name, frame)
    for module in _own_modules(len(sys.modules)):
        if (loaded := sys.modules.get(module)) is not None:
            found.setdefault(module, Globals(module, vars(loaded)))
    return list({id(it.held): it for it in reversed(found.values())}.values())[::-1]
