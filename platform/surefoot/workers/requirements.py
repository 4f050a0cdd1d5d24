"""What the entries under `pip` come to, so that one environment serves only equal ones."""

import codecs
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from surefoot.workers.code import Code

_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")  # as pip has it
_NESTED = re.compile(r"""\s*(?:-[rc]\s*|--(?:requirement|constraint)[\s=]+)["']?([^\s"']+)""")
# A relative path: as an option's value, or as a package that is plainly no name.
_RELATIVE = re.compile(
    r"""\s*(?:(?:-[ef]\s*|--(?:editable|find-links)[\s=]+)(?![\s=/]|\S+://)"""
    r"""|["']?\.|[\w.-]+/|[\w.+-]+\.(?:whl|zip|tar\.gz)|.*\bfile:(?!/))"""
)
_PATH_SETTINGS = ("PIP_FIND_LINKS", "PIP_CONSTRAINT", "PIP_REQUIREMENT")


class NotInstalled(Exception):
    def __init__(self, cause: str, output: str = "") -> None:
        super().__init__(cause, output)
        self.cause = cause  # one line
        self.output = output or cause  # pip's last lines

    @property
    def summary(self) -> str:
        return f"The packages under `pip` could not be installed: {self.cause}"


@dataclass
class Requirements:
    lines: list[str] = field(default_factory=list)  # with variables and the code's lists filled in
    use_code: bool = False  # something is installed from the code itself

    @classmethod
    def read(cls, lines: Sequence[str], env: Mapping[str, str], code: Code) -> "Requirements":
        found = cls()
        found._add(lines, env, code, ("",))
        found.use_code |= _settings_name_files(env)
        return found

    def with_login(self, url: str) -> str:
        """pip records a repository's URL without the name and password that it was given."""
        repository = re.escape(url.partition("://")[2].rpartition("@")[0])
        given = re.search(rf"://[^\s/]+@(?={repository})", "\n".join(self.lines))
        return url.replace("://", given[0], 1) if given else url

    def _add(
        self, lines: Sequence[str], env: Mapping[str, str], code: Code, within: tuple[str, ...]
    ) -> None:
        for typed in lines:
            line = _VARIABLE.sub(lambda found: env.get(found[1]) or found[0], typed)
            self.lines.append(line)
            self.use_code |= bool(_RELATIVE.match(line))
            if nested := _NESTED.match(line):
                path = posixpath.normpath(posixpath.join(posixpath.dirname(within[-1]), nested[1]))
                if path in within:
                    raise NotInstalled(f"{path} includes itself.")
                if (data := code.read(path)) is not None:
                    self._add(_decoded(data).splitlines(), env, code, (*within, path))


def names_files(lines: Sequence[str], env: Mapping[str, str]) -> bool:
    """Whether pip may look into the code at all."""
    named = any(_NESTED.match(line) or _RELATIVE.match(line) or "${" in line for line in lines)
    return named or _settings_name_files(env)


def _settings_name_files(env: Mapping[str, str]) -> bool:
    paths = (word for name in _PATH_SETTINGS for word in env.get(name, "").split())
    return any(not path.startswith("/") and "://" not in path for path in paths)


def _decoded(data: bytes) -> str:
    """`pip freeze >` writes UTF-16 in Windows PowerShell, and pip reads that."""
    wide = data.startswith(codecs.BOM_UTF16_LE)
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
