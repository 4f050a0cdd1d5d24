"""A folder of code as a zip, without what git would ignore."""

import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from pathspec import GitIgnoreSpec

from surefoot.client.errors import ClientError
from surefoot.home import find_home

IGNORE_FILES = (".gitignore", ".surefootignore")  # the later one wins
_NEVER = {".git", "__pycache__", ".DS_Store", ".surefoot"}
_ADVICE = "List data and weights in .gitignore or .surefootignore."

Rules = list[tuple[Path, GitIgnoreSpec]]


def pack(folder: Path, script: str, target: IO[bytes], limits: Mapping[str, int]) -> None:
    """`limits` are the server's, so that a folder full of data is refused before it is read."""
    folder = folder.resolve()
    sizes: dict[str, int] = {}
    total = 0
    for path in _walk(folder, _inherited_rules(folder), {find_home().resolve()}):
        sizes[path.relative_to(folder).as_posix()] = size = path.stat().st_size
        total += size
        if len(sizes) > limits["max_files"]:
            raise ClientError(
                f"{folder} has more than {limits['max_files']} files, "
                f"such as {path.relative_to(folder)}. {_ADVICE}"
            )
        if total > limits["max_unpacked_bytes"]:
            raise _too_large(f"{folder} holds", limits["max_unpacked_bytes"], sizes)
    if script not in sizes:
        why = "is left out by an ignore file" if (folder / script).is_file() else "is not"
        raise ClientError(f"entrypoint: {script} {why} in {folder}")
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as packed:
        for name in sizes:
            try:
                packed.write(folder / name, name)
            except UnicodeEncodeError:
                raise ClientError(f"The name {name!a} is not UTF-8; rename the file.") from None
            if target.tell() > limits["max_upload_bytes"]:
                raise _too_large("The upload is", limits["max_upload_bytes"], sizes)


def _too_large(what: str, limit: int, sizes: dict[str, int]) -> ClientError:
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:3]
    listed = ", ".join(f"{name} ({sizes[name] / 2**20:.1f} MiB)" for name in largest)
    return ClientError(
        f"{what} more than the limit of {limit / 2**20:.4g} MiB. Largest: {listed}. {_ADVICE}"
    )


def _walk(folder: Path, rules: Rules, closed: set[Path]) -> Iterator[Path]:
    """Follows links, since a worker has nothing for them to point at; but not in a circle."""
    rules = rules + _rules_in(folder)
    closed = closed | {folder.resolve()}
    for path in sorted(folder.iterdir()):
        if path.name in _NEVER or _ignored(path, rules):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in closed and not _is_environment(path):
            yield from _walk(path, rules, closed)


def _is_environment(folder: Path) -> bool:
    return any(os.path.lexists(folder / marker) for marker in ("pyvenv.cfg", "conda-meta"))


def _inherited_rules(folder: Path) -> Rules:
    """Those of the folders above, up to the root of the repository."""
    chain = [folder, *folder.parents]
    root = next((index for index, path in enumerate(chain) if (path / ".git").exists()), 0)
    rules: Rules = []
    for index in range(root, 0, -1):
        rules += _rules_in(chain[index])
        if _ignored(chain[index - 1], rules):
            return []  # the repository disowns this folder, yet the user asked for it
    return rules


def _rules_in(folder: Path) -> Rules:
    rules = []
    for file in filter(Path.is_file, (folder / name for name in IGNORE_FILES)):
        lines = file.read_text("utf-8-sig", errors="surrogateescape").splitlines()
        try:
            rules.append((folder, GitIgnoreSpec.from_lines(lines)))
        except ValueError as error:
            raise ClientError(f"{file}: {error}") from None
    return rules


def _ignored(path: Path, rules: Rules) -> bool:
    ending = "/" if path.is_dir() else ""
    for base, patterns in reversed(rules):
        verdict = patterns.check_file(path.relative_to(base).as_posix() + ending).include
        if verdict is not None:
            return verdict
    return False
