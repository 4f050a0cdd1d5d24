"""What an upload left out and why, so that a job which misses a file can name the rule.

It travels as the comment of the code's zip, where no script takes it for one of its own files.
"""

import json
import os
import posixpath
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from surefoot.text import valid_unicode

_MAX_COMMENT_BYTES = 60_000  # a zip's comment may have 64 KiB


@dataclass(frozen=True)
class LeftOut:
    reasons: dict[str, str]  # by path; a folder's ends in a slash

    @classmethod
    def from_comment(cls, comment: bytes) -> "LeftOut":
        try:
            return cls(TypeAdapter(dict[str, str]).validate_json(comment))
        except ValidationError:  # the zip is the user's own
            return cls({})

    def as_comment(self) -> bytes:
        """If there is no room for all, each folder and reason still gets its first few."""
        seen, places = Counter[tuple[str, str]](), {}
        for name, reason in self.reasons.items():
            seen[kind := (posixpath.dirname(name.rstrip("/")), reason)] += 1
            places[name] = seen[kind]
        kept: dict[str, str] = {}
        room = _MAX_COMMENT_BYTES
        for name in sorted(places, key=places.__getitem__):
            entry = {valid_unicode(name): self.reasons[name]}
            if (room := room - len(json.dumps(entry))) > 0:
                kept |= entry
        return json.dumps(kept).encode() if kept else b""

    def why(self, path: str) -> str | None:
        for name, reason in self.reasons.items():
            within = name.endswith("/") and path.startswith(name)
            if within or f"{name}/".startswith(f"{path}/"):
                back = path if within else name
                return (
                    f"{name} was left out of the upload, as {reason}. To send it, add the line "
                    f"!{back} to .surefootignore."
                )
        return None

    def explain(self, error: str, code: Path) -> str:
        """The message of an error, and why a path or a module that it names is not in `code`."""
        module = re.search(r"No module named '?([\w.]+)", error)
        if module:
            stem = module[1].replace(".", "/")
            named = [f"{root}{stem}{end}" for root in ("", "src/") for end in (".py", "")]
        elif re.search(r"No such file|not found|n[o']t (find|exist)|FileNotFound", error):
            words = re.findall(r"'([^']+)'|\"([^\"]+)\"|(\S*[^\s.,:])", error)
            named = ["".join(word) for word in words]
            # A bare word of the sentence may happen to be a folder's name too.
            named = [path for path in named if f"'{path}'" in error or re.search(r"[./]", path)]
        else:
            return error
        for path in (os.path.relpath(code / name, code) for name in named if "\0" not in name):
            if not os.path.lexists(code / path) and (why := self.why(path)):
                return f"{error.rstrip('.')}. {why}"
        return error
