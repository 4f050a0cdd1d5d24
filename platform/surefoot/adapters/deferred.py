"""Stand-ins for variables that an earlier micro-batch, on another worker, may be changing.

A micro-batch can add to one, append to it or replace it without knowing its value. Any other use
raises, and shows that the micro-batches depend on each other.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from torch import Tensor

from surefoot.checkpoints.codec import Encoder, UnsupportedState
from surefoot.training import outputs
from surefoot.training.outputs import Tree
from surefoot.training.variables.restoring import Lost

Path = tuple[Any, ...]  # a root's name, and then keys


class WasRead(BaseException):
    """No `except Exception` of the script's may hide this."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths = list(paths)


def _arithmetic(name: str, swapped: bool = False) -> Callable[["Deferred", Any], "Deferred"]:
    def method(self: "Deferred", other: Any) -> "Deferred":
        if self.appended or (isinstance(other, Tensor) and other.requires_grad):
            self.refuse()
        terms = [self.expression, freeze(other)]
        paths = self.paths + (other.paths if isinstance(other, Deferred) else [])
        return Deferred(["compute", name, terms[::-1] if swapped else terms], paths)

    return method


class Deferred:
    __array_ufunc__ = None  # so that numpy leaves arithmetic to it

    def __init__(self, expression: Tree, paths: list[Path]) -> None:
        self.expression = expression
        self.paths = paths
        self.appended: list[Any] = []

    @classmethod
    def of(cls, path: Path) -> "Deferred":
        return cls(["variable", path], [path])

    def append(self, item: Any) -> None:
        self.extend([item])

    def extend(self, items: Iterable[Any]) -> None:
        if self.expression[0] != "variable":
            self.refuse()
        self.appended.extend(items)

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise WasRead(self.paths)

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", swapped=True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", swapped=True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("truediv"), _arithmetic("truediv", swapped=True)
    __getattr__ = __bool__ = __len__ = __eq__ = __ne__ = __repr__ = __format__ = refuse

    def __hash__(self) -> int:
        self.refuse()


def freeze(value: Any) -> Tree:
    """As a message can hold it, detached from the graph."""
    return _frozen(outputs.take_apart(value))


def _frozen(tree: Tree) -> Tree:
    if len(tree) == 4:
        return [*tree[:3], [_frozen(part) for part in tree[3]]]
    if type(value := tree[1]) is Deferred:
        if value.appended:
            value.refuse()
        return value.expression
    if tree[0] == "value":
        try:
            Encoder().encode(value, "")
        except UnsupportedState:
            return ["lost", type(value).__name__]
    return tree


def thaw(tree: Tree, value_at: Callable[[Path], Any], name: str) -> Any:
    def settled(part: Tree) -> Tree:
        match part:
            case ["variable", path]:
                return ["value", value_at(path)]
            case ["compute", operation, terms]:
                values = (thaw(term, value_at, name) for term in terms)
                return ["value", getattr(operator, operation)(*values)]
            case ["lost", kind]:
                why = (
                    f"{name} is a {kind} that a training step has made on another worker, and "
                    "Surefoot cannot copy it. Keep tensors, numbers and plain containers there."
                )
                return ["value", Lost(name, kind, why)]
            case [kind, cls, keys, parts]:
                return [kind, cls, keys, [settled(it) for it in parts]]
        return part

    return outputs.build(settled(tree))
