"""What of a job each caller may see. Credentials go to its owner and admins at most."""

import os
from typing import BinaryIO

from surefoot import credentials
from surefoot.jobs.spec import JobSpec
from surefoot.store.jobs import Job
from surefoot.store.tokens import Identity, Role
from surefoot.text import valid_unicode
from surefoot_api.service import Service

_CHUNK = 4 << 20
_BINARY_BYTES = 64 << 20  # larger binary files are not searched: weights would take minutes


def owns(caller: Identity, owner: str) -> bool:
    return caller.role == Role.ADMIN or caller.name == owner


def shown_spec(spec: JobSpec, owner: str, caller: Identity) -> JobSpec:
    env = spec.env if owns(caller, owner) else dict.fromkeys(spec.env, credentials.MASK)
    texts = {"env": env, "entrypoint": spec.entrypoint, "pip": spec.pip, "params": spec.params}
    changes = credentials.mask_urls_within(texts)
    if spec.search:
        masked = {"params": credentials.mask_urls_within(spec.search.params)}
        changes["search"] = spec.search.model_copy(update=masked)
    return spec.model_copy(update=changes)


def secrets_of(service: Service, job: Job) -> list[bytes]:
    """The job's secrets as bytes to search files for, with the server's: workers may get those."""
    with service.database.read() as connection:
        secrets = list(service.vault.read(connection, job.id).values())
    secrets += [*job.spec.credentials, *credentials.in_environment(os.environ)]
    forms = credentials.spellings(secrets)
    return [valid_unicode(form).encode(kind) for form in forms for kind in ("utf-8", "utf-16-le")]


def holds_any(file: BinaryIO, size: int, secrets: list[bytes]) -> bool:
    overlap, seen = max(map(len, secrets), default=0), b""
    while secrets and (chunk := file.read(_CHUNK)):
        if not seen and size > _BINARY_BYTES and b"\0" in chunk:
            return False
        seen = seen[-overlap:] + chunk
        if any(secret in seen for secret in secrets):
            return True
    return False
