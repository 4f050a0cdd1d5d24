"""Column types that take whatever a user's script produces, in either database."""

import json
from typing import Any

from sqlalchemy import Dialect, Text, TypeDecorator

from surefoot.text import valid_unicode


def storable(text: str) -> str:
    """PostgreSQL refuses NUL, and both databases refuse half a surrogate pair."""
    return valid_unicode(text).replace("\0", "\ufffd")


class AnyText(TypeDecorator[str]):
    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return None if value is None else storable(value)


class AnyJson(TypeDecorator[Any]):
    """Non-finite numbers come back as "NaN", "Infinity" and "-Infinity", so it is valid JSON."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        if value is None:
            return None
        return storable(json.dumps(value, ensure_ascii=False, default=str))

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return None if value is None else json.loads(value, parse_constant=str)
