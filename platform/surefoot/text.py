"""Text from file names and user input, made safe to store and send."""

import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LAST_LINES = 8  # Hydra names the key that it cannot override on the sixth from the end


def valid_unicode(text: str) -> str:
    """With "?" for each lone surrogate, which is how Python reads bytes that are not UTF-8."""
    return text.encode(errors="replace").decode()


def last_printed(output: str) -> str:
    """A sentence with the end of a script's output, for a reason of one line."""
    lines = [line for line in _COLOUR.sub("", output).splitlines() if line.strip()]
    words = " | ".join(" ".join(line.split()) for line in lines[-_LAST_LINES:])
    return f" It last printed: {'...' * (len(words) > 600)}{words[-600:]}" if words else ""


def size(count: float) -> str:
    """Of bytes."""
    if count >= 2**30:
        return f"{count / 2**30:.2f} GiB"
    return f"{count / 2**20:.0f} MiB" if count >= 2**20 else f"{count / 2**10:.0f} KiB"
