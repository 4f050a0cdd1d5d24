"""Who is calling, and what they may do."""

import hmac
from typing import Annotated

from fastapi import Depends, HTTPException, Request

from surefoot.store.jobs import Job
from surefoot.store.tokens import SERVER_ADMIN, Identity, Role, identify, token_hash
from surefoot_api.disclosure import owns
from surefoot_api.service import AnyJob, Service


def presented_token(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def authenticate(service: Service, token: str | None) -> Identity:
    if not token:
        raise _unauthorized("Send a token in the header `Authorization: Bearer TOKEN`.")
    if any(hmac.compare_digest(token_hash(token), token_hash(own)) for own in service.admin_tokens):
        return SERVER_ADMIN
    with service.database.read() as connection:
        identity = identify(connection, token)
    if identity is None:
        raise _unauthorized("The token is not one of this server's, or it was revoked.")
    return identity


def _unauthorized(detail: str) -> HTTPException:
    return HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


async def _caller(request: Request) -> Identity:
    return request.state.caller  # put there by `Guard`


Caller = Annotated[Identity, Depends(_caller)]


async def require_admin(caller: Caller) -> None:
    if caller.role != Role.ADMIN:
        raise HTTPException(403, f"This needs an admin's token, and yours is a {caller.role}'s.")


async def _own_job(job: AnyJob, caller: Caller) -> Job:
    if not owns(caller, job.owner):
        raise HTTPException(403, f"Only its owner, {job.owner}, or an admin can change this job.")
    return job


OwnJob = Annotated[Job, Depends(_own_job)]
