"""Telling which values are credentials, and hiding them."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from urllib.parse import quote, unquote

from surefoot.text import valid_unicode

MASK = "***"

_NAMED = re.compile(
    r"(?:^|_)(?:TOKEN|SECRET|PASS|CREDENTIALS?|AUTH|PAT|KEY|CONNECTION_STRING)(?:_|$)"
    r"|PASSWORD|PASSWD|PASSPHRASE|APIKEY",
    re.IGNORECASE,
)
_ABOUT_ONE = re.compile(r"_(?:FILE|PATH|DIR|SOCK|MODE|TYPE|NAME|URL|URI|ENDPOINT)$", re.IGNORECASE)
_SETTING = re.compile(r".{0,3}|[0-9.]{0,7}|true|false|none", re.IGNORECASE)
# A password follows a user's name. Over HTTP a name alone is a token. `${NAME}` is neither.
_IN_URL = re.compile(
    r"(://[^\s/:'\"]{0,256}:|https?://(?=[^\s/:'\"]{1,2048}@))"
    r"(?!\$\{\w+\}@)([^\s/'\"]{1,2048})(?=@)"
)


def mask_urls(text: str) -> str:
    return _IN_URL.sub(rf"\1{MASK}", text) if "@" in text else text


def mask_urls_within(value: Any) -> Any:
    """In every text of some JSON data."""
    if isinstance(value, dict):
        return {key: mask_urls_within(item) for key, item in value.items()}
    if isinstance(value, list):
        return [mask_urls_within(item) for item in value]
    return mask_urls(value) if isinstance(value, str) else value


def passwords_in(text: str) -> list[str]:
    """Those of its URLs."""
    return [found[2] for found in _IN_URL.finditer(text)]


def in_variable(name: str, value: str) -> list[str]:
    """The credentials that an environment variable holds, by its name or by its URLs."""
    named = _NAMED.search(name) and not _ABOUT_ONE.search(name)
    found = [value] if named else [*map(unquote, passwords_in(value)), *passwords_in(value)]
    return [each for each in found if not _SETTING.fullmatch(each)]


def in_environment(environment: Mapping[str, str]) -> list[str]:
    return [found for variable in environment.items() for found in in_variable(*variable)]


def spellings(secrets: Iterable[str]) -> list[str]:
    """Each line of each, as a script may write it out. The longest comes first."""
    lines = {line.strip() for secret in secrets for line in secret.splitlines()} - {""}
    forms = {
        form
        for line in lines
        for form in (
            line,
            repr(line)[1:-1],
            json.dumps(line)[1:-1],
            quote(valid_unicode(line), safe=""),
        )
    }
    return sorted(forms, key=len, reverse=True)


def masker(secrets: Iterable[str]) -> Callable[[str], str]:
    """Hides these, and the password of any URL."""
    if not (forms := spellings(secrets)):
        return mask_urls
    pattern = re.compile("|".join(map(re.escape, forms)))
    return lambda text: mask_urls(pattern.sub(MASK, text))
