"""What an object's code can reach, beyond what the object holds."""

import dis
from collections.abc import Mapping
from functools import cache
from itertools import chain, pairwise
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from surefoot.training.variables import kinds
from surefoot.training.variables.namespaces import is_own


@cache
def _names_in(code: CodeType) -> list[tuple[str, str | None]]:
    """The globals that it reads, each with the attribute that it takes from there."""
    found = [
        (load.argval, after.argval if after.opname == "LOAD_ATTR" else None)
        for load, after in pairwise(dis.get_instructions(code))
        if load.opname == "LOAD_GLOBAL"
    ]
    inner = (_names_in(it) for it in code.co_consts if isinstance(it, CodeType))
    return [*found, *chain.from_iterable(inner)]


def globals_of(function: FunctionType) -> Mapping[str, Any]:
    found = {}
    for name, attribute in _names_in(function.__code__):
        found[name] = value = function.__globals__.get(name)
        if isinstance(value, ModuleType) and is_own(value.__name__):
            found[f"{name}.{attribute}"] = vars(value).get(attribute or "")
        elif isinstance(value, kinds.Public) and attribute == "state":
            found[f"{name}.state"] = getattr(value, "state", None)
    return found


def methods_of(value: Any) -> Mapping[str, Any]:
    if isinstance(value, MethodType):
        return {"__self__": value.__self__, "__func__": value.__func__}
    if hasattr(type(value), "func") and hasattr(type(value), "keywords"):  # a `partial`
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    own = [cls for cls in type(value).__mro__ if is_own(cls.__module__)]
    methods = {
        key: it
        for cls in own
        for key, it in vars(cls).items()
        if isinstance(it, FunctionType) and key != "__init__"
    }
    return methods | {cls.__name__: cls for cls in own}
