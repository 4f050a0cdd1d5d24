"""Waiting on a condition, with a deadline."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def until(
    condition: Callable[[], T | None],
    timeout: float = 90,
    describe: Callable[[], object] = lambda: "",
) -> T:
    """Poll `condition` and return its first true value. `describe` explains a timeout."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {timeout} s: {describe()}"
        time.sleep(0.1)
    return value
