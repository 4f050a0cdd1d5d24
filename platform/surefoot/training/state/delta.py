"""Bytes as their difference from earlier ones, so that a list that grows is not stored anew."""

import numpy as np

_ANCHOR = 32  # bytes of the old ones that must match in the new, to go on copying from there
_MOST_RUNS = 256
_BLOCK = 1 << 16  # bytes that are compared at once

# For each run: where to copy from in the old bytes, how many, and how many new ones follow.
Delta = tuple[list[list[int]], bytes]


def delta(old: bytes, new: bytes) -> Delta:
    """It is small where `new` is `old` with insertions, and with small changes in place."""
    runs, fresh, start, end = list[list[int]](), [], 0, 0
    while end < len(new):
        same = _common(old, start, new, end)
        after_old, after_new = start + same, end + same
        resume, end = len(old), len(new)
        for skip in (0, _ANCHOR, 4 * _ANCHOR) if len(runs) < _MOST_RUNS else ():
            anchor = old[after_old + skip : after_old + skip + _ANCHOR]
            if anchor and (found := new.find(anchor, after_new)) >= 0:
                resume, end = after_old + skip, found
                break
        runs.append([start, same, end - after_new])
        fresh.append(new[after_new:end])
        start = resume
    return runs, b"".join(fresh)


def apply(old: bytes, change: Delta) -> bytes:
    (runs, fresh), parts, taken = change, [], 0
    for start, same, added in runs:
        parts += [old[start : start + same], fresh[taken : taken + added]]
        taken += added
    return b"".join(parts)


def _common(old: bytes, start: int, new: bytes, end: int) -> int:
    """How many bytes are the same from those two places on."""
    length = min(len(old) - start, len(new) - end)
    left, right = np.frombuffer(old, np.uint8)[start:], np.frombuffer(new, np.uint8)[end:]
    for at in range(0, length, _BLOCK):
        block = slice(at, min(at + _BLOCK, length))
        if (differs := left[block] != right[block]).any():
            return at + int(differs.argmax())
    return length
