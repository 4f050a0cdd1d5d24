"""The checks that come before a request's body is read. A new route is guarded by default."""

from contextlib import suppress
from urllib.parse import urlencode

from fastapi import HTTPException, Request, Response
from fastapi.responses import RedirectResponse
from starlette.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from surefoot.jobs.parsing import MAX_SPEC_BYTES
from surefoot.store.database import OUTAGES
from surefoot.store.tokens import Role
from surefoot_api import monitoring, problems
from surefoot_api.archives import upload_too_large
from surefoot_api.auth import authenticate, presented_token
from surefoot_api.cookies import Sessions
from surefoot_api.service import Service
from surefoot_dashboard.pages import STATIC_PREFIX
from surefoot_dashboard.sign_in_url import SIGN_IN_PATH

PREFIX = "/api/v1"
PUBLIC_PATHS = {"/healthz", "/readyz", "/docs", "/openapi.json", SIGN_IN_PATH}
_FORM_ALLOWANCE = 4 * MAX_SPEC_BYTES  # for the spec, the secrets and the form around them


class Guard:
    def __init__(self, app: ASGIApp, service: Service, sessions: Sessions) -> None:
        self._app = app
        self._sessions = sessions
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            request, path = Request(scope), scope["path"]
            try:
                if path not in PUBLIC_PATHS and not path.startswith(STATIC_PREFIX):
                    await self._admit(request)
                elif path == "/docs":  # whose top bar shows who is signed in
                    with suppress(HTTPException, *OUTAGES):
                        await self._admit(request)
                receive = self._limited(request, receive)
            except (HTTPException, *OUTAGES) as error:
                refusal = _refusal(request, error)
                if self._sessions.signed_out in request.cookies:
                    self._sessions.end(refusal)
                await refusal(scope, receive, send)
                return
        await self._app(scope, receive, send)

    async def _admit(self, request: Request) -> None:
        of_session = request.scope["path"] == f"{PREFIX}/session"
        signing_out = of_session and request.method == "DELETE"
        token = presented_token(request) or self._sessions.token(request, signing_out=signing_out)
        caller = await run_in_threadpool(authenticate, self._service, token)
        harmless = request.method in ("GET", "HEAD") or of_session
        if caller.role == Role.VIEWER and not harmless:
            raise HTTPException(403, "A viewer's token can only read.")
        request.state.caller, request.state.token = caller, token

    def _limited(self, request: Request, receive: Receive) -> Receive:
        if request.scope["path"] in (f"{PREFIX}/jobs", f"{PREFIX}/sweeps"):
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


def _refusal(request: Request, error: Exception) -> Response:
    """A page redirects to the sign-in page. Other routes return a problem document."""
    response = problems.respond(request, error)
    path, query = request.scope["path"], request.scope["query_string"].decode("latin-1")
    is_page = request.method == "GET" and not path.startswith(("/api/", monitoring.PATH))
    if response.status_code != 401 or not is_page:
        return response
    wanted = urlencode({"next": f"{path}?{query}" if query else path})
    return RedirectResponse(f"{SIGN_IN_PATH}?{wanted}", 303)
