"""Named tokens. Only their hashes are kept."""

import hashlib
import secrets
import time
from dataclasses import dataclass
from enum import StrEnum

from sqlalchemy import Connection, delete, insert, select

from surefoot.store.tables import tokens
from surefoot.text import valid_unicode


class Role(StrEnum):
    ADMIN = "admin"
    USER = "user"
    VIEWER = "viewer"


@dataclass(frozen=True)
class Identity:
    name: str  # becomes the owner of the jobs that it submits
    role: Role
    created_at: float | None = None  # None for the server's own token


SERVER_ADMIN = Identity("admin", Role.ADMIN)


def create_token(connection: Connection, name: str, role: Role) -> tuple[Identity, str]:
    """Raises IntegrityError if the name is taken."""
    token, now = f"sf_{secrets.token_hex(32)}", time.time()
    row = {"name": name, "sha256": token_hash(token), "role": role, "created_at": now}
    connection.execute(insert(tokens).values(row))
    return Identity(name, role, now), token


def identify(connection: Connection, token: str) -> Identity | None:
    row = connection.execute(select(tokens).where(tokens.c.sha256 == token_hash(token))).first()
    return Identity(row.name, Role(row.role), row.created_at) if row else None


def list_tokens(connection: Connection) -> list[Identity]:
    rows = connection.execute(select(tokens).order_by(tokens.c.name))
    return [Identity(row.name, Role(row.role), row.created_at) for row in rows]


def revoke_token(connection: Connection, name: str) -> bool:
    return connection.execute(delete(tokens).where(tokens.c.name == name)).rowcount > 0


def token_hash(token: str) -> str:
    # A token is 256 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(valid_unicode(token).encode()).hexdigest()
