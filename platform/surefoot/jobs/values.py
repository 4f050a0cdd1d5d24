"""The kinds of value that a job spec is made of."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

MAX_DEPTH = 24
# Characters that get pasted from web pages, and are invisible or look like a space.
INVISIBLE = "\xa0\xad\u2000-\u200b\u200e\u200f\u202f\u205f\u2060\u3000\ufeff"
_YEAR = 365 * 86400
_UNITS = {
    **dict.fromkeys(["ms"], 0.001),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600.0),
    **dict.fromkeys(["d", "day", "days"], 86400.0),
    **dict.fromkeys(["w", "week", "weeks"], 7 * 86400.0),
}
_AMOUNT = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,12})?|\.[0-9]{1,12}) ?([a-z]{1,7}) ?")
_SIZE = re.compile(r"([0-9]{1,16}(?:\.[0-9]{1,12})?) ?(?:([kmgt])(i)?)?b?")


def name_of(character: str) -> str:
    return f"a {unicodedata.name(character, 'character').lower()} (U+{ord(character):04X})"


def keys_for(data: Any, parts: Sequence[str]) -> list[str]:
    """Split a dotted name into nested keys. An existing key that contains dots stays whole."""
    keys, start = [], 0
    while start < len(parts):
        here = data if isinstance(data, dict) else {}
        ends = range(min(len(parts), start + MAX_DEPTH), start, -1)
        end = next((end for end in ends if ".".join(parts[start:end]) in here), start + 1)
        keys.append(".".join(parts[start:end]))
        data, start = here.get(keys[-1]), end
    return keys


def _storable(text: str) -> str:
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError("holds a NUL or half of a surrogate pair, which is not text")
    return text


def _one_line(text: str) -> str:
    if re.search("[\0-\x1f\x7f-\x9f\u2028\u2029]", text):
        raise ValueError("must be one line, without control characters")
    if not text.strip():
        raise ValueError("must not be empty")
    return text.strip()


def _as_text(value: object) -> object:
    if isinstance(value, bool):
        return "true" if value else "false"
    return str(value) if isinstance(value, int | float) else value


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


def _seconds(value: object) -> object:
    if not isinstance(value, str):
        return _not_bool(value)
    text = value.strip().lower()
    if re.fullmatch(r"[0-9]{1,12}(\.[0-9]{1,12})?", text):
        return float(text)
    parts = _AMOUNT.findall(text)
    if not parts or _AMOUNT.sub("", text) or any(unit not in _UNITS for _, unit in parts):
        raise ValueError(f"{value[:40]!r} is not a duration; write one like 90s, 10m or 1h30m")
    return sum(float(amount) * _UNITS[unit] for amount, unit in parts)


def _bytes(value: object) -> object:
    found = _SIZE.fullmatch(str(value).strip().lower())
    if found is None or (not found[2] and float(found[1]) < 2**20):
        raise ValueError(f"{str(value)[:40]!r} is not a size; write one like 900MiB or 1.5GiB")
    power = " kmgt".index(found[2] or " ")
    return round(float(found[1]) * (1024 if found[3] else 1000) ** power)


def any_case(value: object) -> object:
    """Make a choice case-insensitive, since people write DiLoCo or TPE."""
    return value.strip().lower() if isinstance(value, str) else value


def _off_is_none(value: object) -> object:
    return None if value is False or any_case(value) in ("never", "none", "off") else value


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]{0,199}", name):
        # The text is left out: someone may have put a secret's value here.
        raise ValueError("must be the name of an environment variable, such as HF_TOKEN")
    return name


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def plain_data(value: Any, path: tuple[str, ...] = ()) -> Any:
    """What JSON can hold, so that every worker, database and browser sees the same value."""
    if len(path) > MAX_DEPTH:
        raise ValueError(f"is nested more than {MAX_DEPTH} levels deep")
    where = ".".join(path)
    if isinstance(value, dict):
        return {
            _storable(str(key)): plain_data(item, (*path, str(key))) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [plain_data(item, (*path, str(index))) for index, item in enumerate(value)]
    if isinstance(value, str):
        return _storable(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f'{where} is not finite; write "{value}" and call float() in the script')
    if isinstance(value, int) and abs(value) >= 2**64:
        raise ValueError(f"{where} does not fit in 64 bits; put it in quotes")
    if value is not None and not isinstance(value, int | float):
        raise ValueError(f"{where} is a {type(value).__name__}, which JSON cannot hold")
    return value


_T = TypeVar("_T")

Text = Annotated[str, BeforeValidator(_as_text), AfterValidator(_storable)]
Line = Annotated[Text, AfterValidator(_one_line)]
Variable = Annotated[str, AfterValidator(_variable)]
OffIsNone = BeforeValidator(_off_is_none)
AnyCase = BeforeValidator(any_case)
NotBool = BeforeValidator(_not_bool)
Seconds = Annotated[float, Field(gt=0, le=10 * _YEAR), BeforeValidator(_seconds)]
Bytes = Annotated[int, Field(ge=2**20, le=2**50), BeforeValidator(_bytes)]
SecondsOrOff = Annotated[Seconds | None, OffIsNone]
OneOrMore = Annotated[list[_T], BeforeValidator(_listed)]
Params = Annotated[dict[str, Any], AfterValidator(plain_data)]
