"""The checks that come before a request's body is read. A new route is guarded by default."""

from fastapi import HTTPException, Request
from starlette.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from surefoot.jobs.parsing import MAX_SPEC_BYTES
from surefoot.store.tokens import Role
from surefoot_api import problems
from surefoot_api.archives import upload_too_large
from surefoot_api.auth import authenticate, presented_token
from surefoot_api.service import Service

PREFIX = "/api/v1"
PUBLIC_PATHS = {"/healthz", "/readyz", "/docs", "/openapi.json"}
_FORM_ALLOWANCE = 4 * MAX_SPEC_BYTES  # for the spec, the secrets and the form around them


class Guard:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            request = Request(scope)
            try:
                if scope["path"] not in PUBLIC_PATHS:
                    await self._admit(request)
                receive = self._limited(request, receive)
            except (HTTPException, *problems.DATABASE_OUTAGES) as error:
                await problems.respond(error)(scope, receive, send)
                return
        await self._app(scope, receive, send)

    async def _admit(self, request: Request) -> None:
        caller = await run_in_threadpool(authenticate, self._service, presented_token(request))
        if caller.role == Role.VIEWER and request.method not in ("GET", "HEAD"):
            raise HTTPException(403, "A viewer's token can only read.")
        request.state.caller = caller

    def _limited(self, request: Request, receive: Receive) -> Receive:
        if request.scope["path"] == f"{PREFIX}/jobs":
            room = self._service.settings.max_upload_bytes + _FORM_ALLOWANCE
            refusal = upload_too_large(self._service.settings)
        else:
            room = MAX_SPEC_BYTES
            refusal = HTTPException(413, f"The body is larger than {room // 1024} KiB.")
        if int(request.headers.get("content-length", 0)) > room:
            raise refusal

        async def counting() -> Message:  # a chunked body does not say its length
            nonlocal room
            message = await receive()
            room -= len(message.get("body", b""))
            if room < 0:
                raise refusal
            return message

        return counting
