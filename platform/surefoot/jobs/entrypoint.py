"""A spec's `entrypoint`: a command for Python, quoted as in a shell, but run without one."""

import posixpath
import re
import shlex
import unicodedata
from dataclasses import dataclass

from surefoot.jobs.values import INVISIBLE, name_of

_PYTHON = re.compile(r"python[0-9.]*")
_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*\""""
# At the end of a line; or alone, as it is once YAML has folded the lines into one. It always ends
# a word, since YAML has taken away the next line's indentation.
_CONTINUATION = re.compile(rf"({_QUOTED})|\\[ \t]*(?:\r?\n|\Z)|(?<!\S)\\(?= )|(\\.)", re.DOTALL)
_NO_SHELL = "there is no shell"
_MISTAKES = [
    (
        r"\\(?:[\w.]| -)",
        "a shell would drop the backslash in {word}; use forward slashes, or put it in quotes, "
        "as in 'data\\train'",
    ),
    (
        r"[<>|&;`]|\$\(",
        f"{_NO_SHELL}, so {{found}} would reach the script as an argument; output goes to the "
        "job's log, and if you mean the text, put it in quotes",
    ),
    (r"(?<!\S)#", f"{_NO_SHELL} to drop the comment at {{word}}; remove it, or put it in quotes"),
    (r"\n\s*python[0-9.]*\s", f"{_NO_SHELL} to run a second command; call it from the script"),
    (
        r"[\x00-\x08\x0b\x0c\x0e-\x1f]|(?<=\w)[\t\n\r](?=\w)",
        "holds the control character {found!r}, as from a backslash within double quotes; "
        "use forward slashes",
    ),
    (
        rf"[{INVISIBLE}]|(?<![^\s=])[\u2013\u2014\u2018\u201c]",
        "holds {name}, as text pasted from a page may; type it again, or put it in quotes",
    ),
]


@dataclass(frozen=True)
class Entrypoint:
    target: str  # a script's path within the code, or a module's name
    is_module: bool
    arguments: list[str]

    @classmethod
    def parse(cls, text: str) -> "Entrypoint":
        """Raises `ValueError`. Lenient, for stored specs. New ones also pass `check`."""
        if re.match(r"\s*(python[0-9.]*\s+)?\S*\\\S", text):
            raise ValueError("write the script's path with forward slashes")
        words = shlex.split(_joined(text))
        is_module = False
        if words and _PYTHON.fullmatch(words[0]):
            del words[0]
        # Output is never buffered, and bytecode goes with the worker's folder.
        while words and not is_module and re.fullmatch(r"-[uB]*[uBm]", words[0]):
            is_module = words.pop(0).endswith("m")
        target, *arguments = words or [""]
        if is_module:
            if not all(part.isidentifier() for part in target.replace("-", "_").split(".")):
                raise ValueError("-m takes a module's name, as in: python -m package.train")
            return cls(target, True, arguments)
        if not target.endswith(".py"):
            check(text)
            raise ValueError(_why_no_script(target))
        if (path := posixpath.normpath(target)).startswith(("/", "../")):
            raise ValueError("the script's path must be relative, and inside the uploaded code")
        return cls(unicodedata.normalize("NFC", path), False, arguments)

    @property
    def name(self) -> str:
        if self.is_module:
            return self.target.rpartition(".")[2]
        return posixpath.basename(self.target).removesuffix(".py")

    @property
    def files(self) -> list[str]:
        """Where in the code it may lie. A module may be installed instead."""
        if not self.is_module:
            return [self.target]
        stem = self.target.replace(".", "/")
        return [f"{root}{stem}{end}.py" for root in ("", "src/") for end in ("", "/__main__")]

    @property
    def for_python(self) -> list[str]:
        return [*["-m"] * self.is_module, self.target, *self.arguments]


def check(text: str) -> None:
    """Refuse a command that a shell would interpret differently from Surefoot."""
    text = _joined(text)
    # Of the same length, without what is quoted or rightly escaped.
    bare = re.sub(rf"{_QUOTED}|\\(?! -)[^\w.]", lambda it: "_" * len(it[0]), text, flags=re.DOTALL)
    for pattern, message in _MISTAKES:
        if found := re.search(pattern, bare):
            word = (
                text[: found.start() + 1].split(" ")[-1] + text[found.start() + 1 :].split(" ")[0]
            )
            raise ValueError(
                message.format(word=word[:80], found=found[0], name=name_of(found[0][0]))
            )


def _joined(text: str) -> str:
    return _CONTINUATION.sub(lambda found: found[1] or found[2] or " ", text)


def _why_no_script(word: str) -> str:
    if re.match(r"\w+=", word):
        return f"{_NO_SHELL} to set {word.partition('=')[0]}; put it under env"
    if word.startswith("-"):
        return (
            "of Python's options only -m, -u and -B can be given; most others have a variable for "
            "env, such as PYTHONWARNINGS"
        )
    return "must start with a .py script, as in: train.py --width 256; or with python -m"
