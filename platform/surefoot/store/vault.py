"""Jobs' secrets, encrypted with a key that the database never sees."""

import base64
import hashlib
import json
from collections.abc import Mapping

from cryptography.fernet import Fernet, InvalidToken
from sqlalchemy import Connection, insert, select

from surefoot.store.tables import secrets


class UnreadableSecrets(ValueError):
    """The secrets were stored under another key."""


class Vault:
    def __init__(self, key: str) -> None:
        """The key is `ServerSettings.encryption_key()`."""
        self._cipher = Fernet(base64.urlsafe_b64encode(hashlib.sha256(key.encode()).digest()))

    def seal(self, values: Mapping[str, str]) -> bytes | None:
        return self._cipher.encrypt(json.dumps(dict(values)).encode()) if values else None

    def write(self, connection: Connection, job_id: str, values: Mapping[str, str]) -> None:
        if encrypted := self.seal(values):
            connection.execute(insert(secrets).values(job_id=job_id, encrypted=encrypted))

    def read(self, connection: Connection, job_id: str) -> dict[str, str]:
        encrypted = connection.scalar(select(secrets.c.encrypted).where(secrets.c.job_id == job_id))
        try:
            return {} if encrypted is None else json.loads(self._cipher.decrypt(encrypted))
        except InvalidToken:
            raise UnreadableSecrets(
                "The job's secrets were stored under another key. Give every server the same "
                "SUREFOOT_SECRET_KEY, or submit the job again with start_from."
            ) from None
