"""Which files of a folder are uploaded, and why each of the others is left out."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from rich.filesize import decimal

from surefoot.client.errors import ClientError
from surefoot.client.ignoring import GIT_FILE, OWN_FILE, GitList, Rule, last_match, read_rules
from surefoot.home import find_home
from surefoot.jobs.credentials import PLACEHOLDERS, has_credentials_name

_CACHES = {"__pycache__", ".DS_Store", ".ipynb_checkpoints"}
_CACHES |= {".mypy_cache", ".pytest_cache", ".ruff_cache", ".tox"}
_GENERATED = {"node_modules", "wandb", "mlruns", "lightning_logs"}
_CREDENTIAL_FOLDERS = {".ssh", ".aws", ".azure", ".gnupg", ".kube", ".docker", ".kaggle"}
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----")
_KEY_BYTES = 16 << 10  # a larger file is not a private key


class Reason(NamedTuple):
    text: str
    surprising: bool = False  # no rule of the user's asks for it, so `submit` says so


_CREDENTIAL = Reason("it usually holds credentials", surprising=True)


@dataclass
class Selection:
    """Names have slashes and composed accents. A folder's name ends in a slash."""

    folder: Path
    files: dict[str, tuple[Path, int]] = field(default_factory=dict)  # with their sizes
    left_out: dict[str, Reason] = field(default_factory=dict)
    size: int = 0

    def sizes(self) -> dict[str, int]:
        return {name: size for name, (_, size) in self.files.items()}

    def reasons(self) -> dict[str, str]:
        return {name: reason.text for name, reason in self.left_out.items()}

    def summary(self) -> str:
        sizes = Counter[str]()
        for name, size in self.sizes().items():
            top, slash, _ = name.partition("/")
            if slash:
                sizes[f"{top}/"] += size
        largest = ", ".join(f"{name} ({decimal(size)})" for name, size in sizes.most_common(3))
        count = f"{len(self.files):,} file{'s' * (len(self.files) != 1)}, {decimal(self.size)}"
        return f"{count}. Largest folders: {largest}." if largest else f"{count}."

    def surprises(self) -> Iterator[str]:
        names: dict[str, list[str]] = {}
        for name, reason in self.left_out.items():
            if reason.surprising:
                names.setdefault(reason.text, []).append(name)
        for text, alike in names.items():
            more = f" and {len(alike) - 20} more" if alike[20:] else ""
            yield f"Left out, as {text}: {', '.join(alike[:20])}{more}"


@dataclass(frozen=True)
class _Scope:
    """The ignore rules in force within one folder."""

    git_rules: list[Rule]
    own_rules: list[Rule]
    git: GitList | None  # if set, it is used instead of `git_rules`
    closed: frozenset[Path]  # links are followed, but not in a circle
    parent_rule: Rule | None = None  # the one of `own_rules` that matched a parent folder
    reason: Reason | None = None  # why a parent folder is left out


def select(folder: Path, most_files: int | None = None) -> Selection:
    """Stops once it has more than `most_files`."""
    folder = folder.resolve()
    found = Selection(folder)
    scope = _Scope(*_rules_above(folder), GitList.of(folder), frozenset([find_home().resolve()]))
    for path, reason in _walk(folder, folder, scope):
        name = unicodedata.normalize("NFC", path.relative_to(folder).as_posix())
        if reason is not None:
            found.left_out[name + "/" * path.is_dir()] = reason
        elif name in found.files:
            raise ClientError(f"Two files are named {name}, with their accents stored differently.")
        else:
            found.files[name] = path, (size := path.stat().st_size)
            found.size += size
            if most_files is not None and len(found.files) > most_files:
                break
    return found


def _rules_above(folder: Path) -> tuple[list[Rule], list[Rule]]:
    """The ignore rules of the parent folders, up to the root of the repository."""
    chain = [folder, *folder.parents]
    root = next((index for index, path in enumerate(chain) if (path / ".git").exists()), 0)
    both: tuple[list[Rule], list[Rule]] = [], []
    for name, rules in zip((GIT_FILE, OWN_FILE), both, strict=True):
        for index in range(root, 0, -1):
            rules += read_rules(chain[index] / name, folder)
            if (rule := last_match(rules, chain[index - 1], True)) and not rule.keeps:
                rules.clear()  # they ignore this very folder, but the user asked to upload it
                break
    return both


def _walk(top: Path, folder: Path, scope: _Scope) -> Iterator[tuple[Path, Reason | None]]:
    scope = replace(
        scope,
        git_rules=scope.git_rules + read_rules(folder / GIT_FILE, top),
        own_rules=scope.own_rules + read_rules(folder / OWN_FILE, top),
        closed=scope.closed | {folder.resolve()},
    )
    for path in sorted(folder.iterdir()):
        if path.name == ".git":
            continue
        is_folder = path.is_dir()
        rule = last_match(scope.own_rules, path, is_folder)
        # `!*/` only lets a list of files reach into folders, and says nothing of what they hold.
        applied = rule if rule and rule.line != "!*/" else None if rule else scope.parent_rule
        by_default = _by_default(top, path, is_folder, scope)
        if applied is None or (applied.keeps and rule is None and by_default):
            reason = by_default or scope.reason or _by_git(path, is_folder, scope)
        else:
            reason = None if applied.keeps else Reason(f"it matches {applied}")
        if not is_folder:
            yield path, reason or _why_not_uploadable(path, rule)
        elif path.resolve() in scope.closed or path.name == ".surefoot":
            yield path, Reason("it is Surefoot's home folder, or a link to a folder above it")
        elif reason is None or _may_keep_within(path, scope, by_git=not (applied or by_default)):
            within = replace(scope, parent_rule=applied, reason=reason)
            if path.is_symlink() or (path / ".git").exists():
                within = replace(within, git=None if path.is_symlink() else GitList.of(path))
            if scope.git and path in scope.git.tracked and not any(path.iterdir()):
                yield path, Reason("it is a submodule that is not checked out", surprising=True)
            yield from _walk(top, path, within)
        else:
            yield path, reason


def _by_default(top: Path, path: Path, is_folder: bool, scope: _Scope) -> Reason | None:
    if scope.git and path in scope.git.tracked:
        return None
    if path.name in _CACHES:
        return Reason("it is a cache")
    if not is_folder or (path / "__init__.py").exists():
        return None
    if any(os.path.lexists(path / marker) for marker in ("pyvenv.cfg", "conda-meta")):
        return Reason("it is a virtual environment")
    if path.name in _GENERATED or path == top / "outputs":
        by_git = _by_git(path, is_folder, scope)
        return by_git or Reason("it holds what tools or earlier runs wrote", surprising=True)
    return None


def _by_git(path: Path, is_folder: bool, scope: _Scope) -> Reason | None:
    git = scope.git
    # To git a link is no folder, so `data/` would not exclude a link named data.
    if (
        git
        and path in git.kept
        and not (is_folder and path.is_symlink() and path not in git.tracked)
    ):
        return None
    if (rule := last_match(scope.git_rules, path, is_folder)) and not rule.keeps:
        return Reason(f"it matches {rule}")
    # git lists no folder without a file that it keeps. Each file in it may have its own reason.
    if git is None or path in git.kept or (is_folder and not path.is_symlink()):
        return None
    return Reason("git ignores it, by .git/info/exclude or its global list")


def _may_keep_within(folder: Path, scope: _Scope, by_git: bool) -> bool:
    keeping = (rule for rule in scope.own_rules if rule.keeps and rule.line != "!*/")
    return any(rule.leads_into(folder) or (by_git and not rule.anchored) for rule in keeping)


def _why_not_uploadable(path: Path, rule: Rule | None) -> Reason | None:
    if not path.is_file():
        what = "a link to nothing" if path.is_symlink() else "neither a file nor a folder"
        return Reason(f"it is {what}", surprising=True)
    return None if (rule and rule.names(path)) or not _is_credential(path) else _CREDENTIAL


def _is_credential(path: Path) -> bool:
    for each in {path, path.resolve()}:
        if each.parent.name in _CREDENTIAL_FOLDERS:
            return True
        if has_credentials_name(each.name):
            return True
    may_be_key = not path.name.endswith(PLACEHOLDERS) and path.stat().st_size <= _KEY_BYTES
    return may_be_key and bool(_PRIVATE_KEY.search(path.read_bytes()))
