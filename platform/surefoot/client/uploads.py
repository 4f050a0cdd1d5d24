"""Sending a spec with its code and secrets."""

import json
import logging
import os
import tempfile
import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

import httpx2

from surefoot.client.connection import Connection, Json
from surefoot.client.errors import ClientError, Unreachable
from surefoot.client.packing import pack
from surefoot.jobs.overrides import Overrides
from surefoot.jobs.parsing import MAX_SPEC_BYTES, dump_spec, parse_spec, validate_spec
from surefoot.jobs.spec import JobSpec

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
SpecLike = PathLike | Mapping[str, Any] | JobSpec


def read_spec(spec: SpecLike, code: PathLike | None, overrides: Overrides) -> tuple[JobSpec, Path]:
    """The spec, and where its code is."""
    if isinstance(spec, JobSpec):
        spec = spec.model_dump(exclude_unset=True)
    if isinstance(spec, Mapping):
        return validate_spec(spec, overrides), Path(code or ".")
    with Path(spec).open("rb") as file:
        return parse_spec(file.read(MAX_SPEC_BYTES + 1), overrides), Path(code or Path(spec).parent)


def upload(
    connection: Connection,
    route: str,
    spec: JobSpec,
    code: Path,
    secrets: Mapping[str, str] | None,
    idempotency_key: str | None,
) -> Json:
    known = {**os.environ, **(secrets or {})}
    if missing := [name for name in spec.secrets if not known.get(name)]:
        raise ClientError(f"secrets: {', '.join(missing)} is not set in this environment")
    values = json.dumps({name: known[name] for name in spec.secrets})
    with ExitStack() as stack:
        file: IO[bytes]
        if code.is_dir():
            name, file = "code.zip", stack.enter_context(tempfile.TemporaryFile())
            chosen = pack(code, spec.command, file, connection.call("GET", "/server")["limits"])
            log.info("Uploading %s", chosen.summary())
            for line in chosen.surprises():
                log.warning("%s", line)
        else:
            name, file = code.name, stack.enter_context(code.open("rb"))
        request: Json = {
            "data": {"spec": dump_spec(spec), "secrets": values},
            "files": {"code": (name, file)},
            "headers": {"Idempotency-Key": quote(idempotency_key or uuid.uuid4().hex)},
            "timeout": httpx2.Timeout(600, connect=10),  # `start_from` copies a checkpoint
        }
        try:
            return connection.call("POST", route, **request)
        except Unreachable:
            # Perhaps only the answer was lost. The key keeps this from making a second job.
            return connection.call("POST", route, **request)
