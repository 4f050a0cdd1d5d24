"""`${params.NAME}` and `${SUREFOOT_CHECKPOINT_DIR}` in an entrypoint, each within its argument."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from surefoot.jobs.values import keys_for

CHECKPOINT_DIR = "SUREFOOT_CHECKPOINT_DIR"
_REFERENCE = re.compile(rf"(\$?)\$\{{(?:params\.([^{{}}]+)|{CHECKPOINT_DIR})\}}")


def params_in(arguments: Iterable[str]) -> list[str]:
    found = (it for argument in arguments for it in _REFERENCE.finditer(argument))
    return [it[2] for it in found if it[2] and not it[1]]


def value_of(params: Mapping[str, Any], name: str) -> Any:
    """Raises `KeyError`."""
    value: Any = params
    for key in keys_for(params, name.split(".")):
        if not isinstance(value, Mapping):
            raise KeyError(name)
        value = value[key]
    return value


def expand(argument: str, params: Mapping[str, Any], checkpoint_dir: str) -> str:
    def text(found: re.Match[str]) -> str:
        if found[1]:
            return found[0][1:]
        try:
            value = value_of(params, found[2]) if found[2] else checkpoint_dir
        except KeyError:  # in a spec that was stored before this was checked
            return found[0]
        return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))

    return _REFERENCE.sub(text, argument)
