"""Small JSON files in the storage, which say that a server has begun to add or delete a folder."""

import json
import time
from collections.abc import Callable
from typing import Any

from surefoot.store.backend import Backend

_ABANDONED_AFTER = 6 * 3600  # seconds: another server may be copying a very large checkpoint


def abandoned(service: Backend, mark: dict[str, Any]) -> bool:
    """Whether the request that wrote the mark must have ended."""
    before_restart = mark["server"] == service.id and mark["time"] < service.started
    return before_restart or time.time() - mark["time"] > _ABANDONED_AFTER


def for_each(service: Backend, folder: str, act: Callable[[str, dict[str, Any]], None]) -> None:
    """Call `act` with each mark's path and contents. An error is raised after the last."""
    failure: Exception | None = None
    for name in service.storage.names(folder):
        if name.endswith(".part"):  # a mark that is being written
            continue
        try:
            act(f"{folder}/{name}", json.loads(service.storage.read(f"{folder}/{name}")))
        except FileNotFoundError:
            pass  # another server has finished it
        except Exception as error:
            failure = error
    if failure:
        raise failure
