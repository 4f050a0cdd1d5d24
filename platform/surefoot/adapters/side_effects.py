"""What a micro-batch does to the script's variables: taken back, and later done on all workers."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from surefoot.adapters.deferred import Deferred, Path, WasRead, freeze, thaw
from surefoot.adapters.snapshot import (
    MISSING,
    Array,
    Snapshot,
    items_of,
    name_of,
    overwrite,
    put,
)
from surefoot.training.variables import kinds


@dataclass
class Effects:
    """Of one micro-batch."""

    changes: list[Any] = field(default_factory=list)  # each how, a path and a frozen value
    # Why they are not known, if micro-batches run at once: variables that it has
    unexpected: list[Path] = field(default_factory=list)  # changed though they had no stand-in,
    read: list[Path] = field(default_factory=list)  # or used though they had one.


def value_at(roots: Mapping[str, Any], path: Path) -> Any:
    value = roots.get(path[0], MISSING)
    for key in path[1:]:
        if value is MISSING or value is None or type(value) is Deferred:
            return MISSING
        items = items_of(value)
        if key not in items and isinstance(value, defaultdict) and value.default_factory:
            return value.default_factory()
        value = items.get(key, MISSING)
    return value


def can_stand_in(roots: Mapping[str, Any], path: Path) -> bool:
    """A stand-in could not tell that it is tested with `is` or `hasattr`."""
    value = value_at(roots, path)
    return not (value is MISSING or value is None or isinstance(value, bool))


@contextmanager
def recording(
    roots: Mapping[str, Any], snapshot: Snapshot, changing: list[Path] | None
) -> Iterator[Effects]:
    """If micro-batches run at once, the variables that are `changing` get stand-ins."""
    effects, stand_ins = Effects(), dict[tuple[int, Any], tuple[Any, Any, Deferred]]()
    for path in changing or ():
        if can_stand_in(roots, path):
            holder, key = value_at(roots, path[:-1]), path[-1]
            before = items_of(holder).get(key, MISSING)
            if type(before) is not Deferred:
                stand_ins[id(holder), key] = holder, before, Deferred.of(path)
                put(holder, key, stand_ins[id(holder), key][2])
    try:
        try:
            yield effects
            effects.changes += _through_stand_ins(stand_ins)
        finally:
            for (_, key), (holder, before, _) in stand_ins.items():
                put(holder, key, before)
            found = _undo(snapshot)
        if changing is None:
            effects.changes += found
        else:
            effects.unexpected = [path for _, path, _ in found]
    except WasRead as error:
        effects.read = error.paths
    except Exception:
        if not stand_ins:
            raise
        effects.read = [it.paths[0] for _, _, it in stand_ins.values()]  # one may have caused it


def _through_stand_ins(stand_ins: Mapping[Any, tuple[Any, Any, Deferred]]) -> Iterator[Any]:
    for (_, key), (holder, _, stand_in) in stand_ins.items():
        (path,), now = stand_in.paths, items_of(holder).get(key, MISSING)
        if stand_in.appended:
            yield "extend", path, freeze(stand_in.appended)
        if now is not stand_in:
            yield _assignment(path, now)


def _assignment(path: Path, value: Any) -> tuple[str, Path, Any]:
    return ("delete", path, freeze(None)) if value is MISSING else ("set", path, freeze(value))


def _undo(snapshot: Snapshot) -> list[Any]:
    """Returns the changes."""
    found: list[Any] = []
    for it in (it for it in snapshot.in_place if it.changed()):
        if isinstance(it, Array):
            found.append(
                (
                    "overwrite",
                    it.path,
                    it.value.copy() if _is_numpy(it) else it.value.detach().clone(),
                )
            )
        elif (appended := it.appended()) is not None:
            found.append(("extend", it.path, appended))
        else:
            found.append(("refill", it.path, kinds.members(it.value)))
        it.undo()
    for named in snapshot.named:
        for key in named.changed():
            found.append(("set", (*named.path, key), items_of(named.holder).get(key, MISSING)))
            named.undo(key)
    return [
        _assignment(path, it) if how == "set" else (how, path, freeze(it))
        for how, path, it in found
    ]


def _is_numpy(array: Array) -> bool:
    return not hasattr(array.value, "detach")


def thawed(roots: Mapping[str, Any], frozen: Any, name: str) -> Any:
    """To be called before that micro-batch's changes are applied."""
    return thaw(frozen, lambda path: value_at(roots, path), name)


def apply(roots: Mapping[str, Any], changes: list[Any]) -> None:
    values = [thawed(roots, frozen, name_of(path)) for _, path, frozen in changes]
    for (how, path, _), value in zip(changes, values, strict=True):
        holder, target = value_at(roots, path[:-1]), value_at(roots, path)
        if how == "overwrite":
            overwrite(target, value)
        elif how == "refill":
            kinds.refill(target, value)
        elif how == "extend":
            target.update(value) if isinstance(target, dict) else target.extend(value)
        put(holder, path[-1], {"set": value, "delete": MISSING}.get(how, target))
