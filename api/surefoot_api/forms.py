"""The form that submits a job or a sweep. It is read by hand: `spec` may be a file or text."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, Header, HTTPException, Request
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile
from starlette.requests import ClientDisconnect

from surefoot.jobs.document import lines_of
from surefoot.jobs.parsing import MAX_SPEC_BYTES, SpecError
from surefoot_api.auth import Caller
from surefoot_api.problems import invalid
from surefoot_api.submission import Submission

_FIELDS = {
    "spec": {"type": "string", "description": "YAML or JSON, as a file or as text"},
    "code": {"type": "string", "format": "binary", "description": "One .py file or a .zip"},
    "secrets": {"type": "string", "description": "A JSON object with a value for each secret"},
}
_FORM = {"schema": {"type": "object", "required": ["spec", "code"], "properties": _FIELDS}}
OPENAPI = {"requestBody": {"required": True, "content": {"multipart/form-data": _FORM}}}


async def _submission(
    request: Request,
    caller: Caller,
    idempotency_key: Annotated[str | None, Header(max_length=200)] = None,
) -> AsyncIterator[Submission]:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(415, "Send a form, as in: curl -F spec=@job.yaml -F code=@train.py")
    try:
        async with request.form(max_files=8, max_fields=8) as form:
            submission = await _read(form, caller.name, idempotency_key or None)
            try:
                yield submission
            except SpecError as error:
                if not error.lines and len(submission.spec) <= MAX_SPEC_BYTES:
                    fields = [problem.field for problem in error.problems]
                    error.lines = await run_in_threadpool(lines_of, submission.spec, fields)
                raise
    except ClientDisconnect:
        raise HTTPException(400, "The upload was cut short.") from None


Submitted = Annotated[Submission, Depends(_submission)]


async def _read(form: FormData, owner: str, key: str | None) -> Submission:
    for name in form:
        if name not in _FIELDS:
            raise invalid(name[:80], "unknown field; the form takes spec, code and secrets")
        if len(form.getlist(name)) > 1:
            raise invalid(name, "is given twice; send several files as one zip")

    async def text(name: str) -> str | bytes | None:
        part = form.get(name)
        return await part.read(MAX_SPEC_BYTES + 1) if isinstance(part, UploadFile) else part

    spec, code = await text("spec"), form.get("code")
    if spec is None:
        raise invalid("spec", "is required")
    if not isinstance(code, UploadFile):
        raise invalid("code", "is required, as a file: curl -F code=@train.py")
    return Submission(owner, spec, code.file, code.filename or "", await text("secrets"), key)
