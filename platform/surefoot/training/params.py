"""Which params a script may have read. It gets a plain dict, so its source must tell."""

import ast
import linecache
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

ALL = ""


@cache
def read_in(filename: str) -> set[str]:
    """Dotted names, in a file that uses `run.params`. `ALL` if it passes the whole dict on."""
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):
        return {ALL}
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    uses = (it for it in parents if isinstance(it, ast.Attribute) and it.attr == "params")
    return {".".join(_keys_after(use, parents)) for use in uses} or {ALL}


def _keys_after(node: ast.AST, parents: Mapping[ast.AST, ast.AST]) -> Iterator[str]:
    match above := parents[node]:
        case ast.Subscript(slice=ast.Constant(str(key))):
            yield from (key, *_keys_after(above, parents))
        case ast.Attribute(attr="get"):
            match call := parents[above]:
                case ast.Call(args=[ast.Constant(str(key)), *_]):
                    yield from (key, *_keys_after(call, parents))


def unread(params: Mapping[str, Any], read: Iterable[str], within: str = "") -> list[str]:
    names, found = set(read), []
    for key, value in () if ALL in names else params.items():
        name = f"{within}{key}"
        if name in names:
            continue
        if isinstance(value, Mapping) and any(it.startswith(f"{name}.") for it in names):
            found += unread(value, names, f"{name}.")
        else:
            found.append(name)
    return found
