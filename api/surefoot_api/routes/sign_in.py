"""Signing a browser in and out."""

from fastapi import APIRouter, Request, Response

router = APIRouter(tags=["Dashboard sessions"])


@router.post("/session", status_code=204)
async def sign_in(request: Request, response: Response) -> None:
    """Sets a cookie that stands for the request's token."""
    request.app.state.sessions.begin(request, response, request.state.token)


@router.delete("/session", status_code=204)
async def sign_out(request: Request, response: Response) -> None:
    """Clears the cookie."""
    request.app.state.sessions.end(response)
