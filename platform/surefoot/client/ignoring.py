"""The rules of ignore files, and the files that git lists for a work tree."""

import os
import re
import subprocess
import warnings
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

from surefoot.client.errors import ClientError

GIT_FILE, OWN_FILE = ".gitignore", ".surefootignore"


@dataclass(frozen=True)
class Rule:
    """One line of an ignore file."""

    base: Path
    origin: str  # for people, as in ".gitignore:3"
    line: str
    pattern: GitIgnoreSpecPattern  # without its ! and its last slash

    @property
    def keeps(self) -> bool:
        return self.line.startswith("!")

    @property
    def anchored(self) -> bool:
        return "/" in self.line.rstrip("/")

    @property
    def _parts(self) -> list[str]:
        return self.line.removeprefix("!").strip("/").split("/")

    def matches(self, path: Path, is_folder: bool) -> bool:
        """Match only the path itself. pathspec also matches all within a matched folder."""
        if self.line.endswith("/") and not is_folder:
            return False
        if not self.anchored:
            return bool(self.pattern.match_file(path.name))
        parts, own = path.parts[len(self.base.parts) :], self._parts
        if own[-1] != "**" and not fnmatchcase(path.name, own[-1]) and "\\" not in own[-1]:
            return False
        deep_enough = "**" in own or len(parts) == len(own)
        return deep_enough and bool(self.pattern.match_file("/".join(parts)))

    def names(self, path: Path) -> bool:
        return self._parts[-1] == path.name

    def leads_into(self, folder: Path) -> bool:
        """Whether the pattern names a path within that folder."""
        parts, own = folder.parts[len(self.base.parts) :], self._parts
        fixed = own[: own.index("**")] if "**" in own else own[:-1]
        deep_enough = len(fixed) >= len(parts) or ("**" in own and bool(fixed))
        return self.anchored and deep_enough and all(map(fnmatchcase, parts, fixed))

    def __str__(self) -> str:
        return f"`{self.line}` in {self.origin}"


def read_rules(file: Path, top: Path) -> list[Rule]:
    """`top` is the folder that is uploaded."""
    if not file.is_file():
        return []
    rules, name = [], os.path.relpath(file, top)
    text = file.read_text("utf-8-sig", errors="surrogateescape")
    if "\0" in text and file.name == OWN_FILE:  # as Windows PowerShell's > writes it
        raise ClientError(f"{name} is not UTF-8; save it as that.")
    for number, typed in enumerate(text.splitlines(), start=1):
        line = re.sub(r"(?<!\\)\s+$", "", typed)
        if not line or line.startswith("#"):
            continue
        body = re.sub(r"^[!#]", r"\\\g<0>", line.removeprefix("!").rstrip("/"))
        try:
            with warnings.catch_warnings(action="ignore"):  # `re` warns of some character sets
                pattern = GitIgnoreSpecPattern(body)
        except (ValueError, re.error) as error:
            if file.name == OWN_FILE:  # git skips a .gitignore line that it cannot parse
                raise ClientError(f"{name}:{number}: `{line}` is no pattern: {error}") from None
        else:
            rules.append(Rule(file.parent, f"{name}:{number}", line, pattern))
    return rules


def last_match(rules: list[Rule], path: Path, is_folder: bool) -> Rule | None:
    return next((rule for rule in reversed(rules) if rule.matches(path, is_folder)), None)


@dataclass(frozen=True)
class GitList:
    """Files, and the folders above them. A submodule counts as one file."""

    kept: set[Path]
    tracked: set[Path]

    @classmethod
    def of(cls, folder: Path) -> "GitList | None":
        """None if git is not there, does not know the folder, or keeps nothing of it."""
        command = ["git", "ls-files", "-z", "-t", "--cached", "--others", "--exclude-standard"]
        # Within a git hook these would name another repository than the folder's.
        others = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
        env = {name: value for name, value in os.environ.items() if name not in others}
        try:
            listed = subprocess.run(command, cwd=folder, env=env, capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            return None
        found = cls(set(), set())
        for entry in os.fsdecode(listed.stdout).split("\0")[:-1]:
            name = PurePosixPath(entry[2:])
            paths = [folder / part for part in (name, *name.parents[:-1])]
            found.kept.update(paths)
            found.tracked.update(paths if entry[0] != "?" else ())
        return found if found.kept - {folder} else None
