"""Waiting on a condition, with a deadline."""

import time


def until(condition, timeout=90, describe=lambda: ""):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {timeout} s: {describe()}"
        time.sleep(0.1)
    return value
