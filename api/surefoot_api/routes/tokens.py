"""Named tokens, for admins."""

from fastapi import APIRouter, Depends, HTTPException
from sqlalchemy.exc import IntegrityError

from surefoot.store import tokens
from surefoot_api import schemas
from surefoot_api.auth import require_admin
from surefoot_api.service import Served

router = APIRouter(tags=["Tokens"], dependencies=[Depends(require_admin)])


@router.post("/tokens", status_code=201)
def create_token(request: schemas.TokenRequest, service: Served) -> schemas.NewToken:
    """The name is the owner of the jobs that the token submits."""
    if request.name == tokens.SERVER_ADMIN.name:
        raise HTTPException(409, f"The name {request.name} belongs to the server's own token.")
    try:
        with service.database.write() as connection:
            identity, token = tokens.create_token(connection, request.name, request.role)
    except IntegrityError:
        raise HTTPException(409, f"{request.name} has a token already; revoke it first.") from None
    return schemas.NewToken(**vars(identity), token=token)


@router.get("/tokens")
def list_tokens(service: Served) -> schemas.Page[schemas.Token]:
    with service.database.read() as connection:
        found = tokens.list_tokens(connection)
    return schemas.Page(items=[schemas.Token.model_validate(token) for token in found])


@router.delete("/tokens/{name}", status_code=204)
def revoke_token(name: str, service: Served) -> None:
    """Its jobs go on. A new token of the same name owns them."""
    with service.database.write() as connection:
        if not tokens.revoke_token(connection, name):
            raise HTTPException(404, f"There is no token named {name!r}.")
