"""The base of every part of a job spec."""

import difflib

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def nearest_key(cls, key: str) -> str | None:
        matches = difflib.get_close_matches(key.lower(), cls.model_fields, n=1)
        return matches[0] if matches else None
