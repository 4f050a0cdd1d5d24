"""A file among the outputs that the script holds open to write. Each worker opens its own copy."""

import io
import os
from contextlib import suppress
from pathlib import Path
from typing import Any


def describe(value: Any, folder: str) -> list[Any] | None:
    """Its path within the worker's folder, and its encoding. None for any other value."""
    if type(value) not in (io.TextIOWrapper, io.BufferedWriter):
        return None
    with suppress(ValueError, OSError):  # closed, or not on a disk
        path = os.readlink(f"/proc/self/fd/{value.fileno()}")  # noqa: PTH115
        raw = getattr(value, "buffer", value)
        if type(raw) is io.BufferedWriter and path.startswith(f"{folder}/"):
            return [path.removeprefix(folder), getattr(value, "encoding", None)]
    return None


def reopen(described: list[Any], folder: str) -> Any:
    path, encoding = Path(folder + described[0]), described[1]
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("a" if encoding else "ab", encoding=encoding)
