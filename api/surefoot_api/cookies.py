"""The cookie that keeps a browser signed in.

It is the token, encrypted. So the server stores nothing, and revoking a token ends its sessions.
"""

import base64
import hmac

from cryptography.fernet import Fernet, InvalidToken
from fastapi import HTTPException, Request, Response

LIFETIME = 30 * 86400
# Another origin can make a browser send the cookie, but not a header of its own choosing: that
# takes a CORS preflight, and this server grants none. SameSite alone would trust every other port.
PROOF_HEADER = "Surefoot-Dashboard"


class Sessions:
    def __init__(self, key: str) -> None:
        derived = hmac.digest(key.encode(), b"session", "sha256")
        self._cipher = Fernet(base64.urlsafe_b64encode(derived))
        # Cookies ignore ports, and two servers on localhost must not sign each other out.
        self._name = f"surefoot_{hmac.digest(derived, b'name', 'sha256').hex()[:8]}"
        # A page sets this cookie, which it can do without the server and cannot do to the other.
        self.signed_out = f"{self._name}_out"

    def token(self, request: Request, *, signing_out: bool) -> str | None:
        if self.signed_out in request.cookies and not signing_out:
            return None
        cookie = request.cookies.get(self._name, "")
        try:
            token = self._cipher.decrypt(cookie.encode(), ttl=LIFETIME).decode()
        except InvalidToken:
            return None
        if request.method not in ("GET", "HEAD") and PROOF_HEADER not in request.headers:
            raise HTTPException(403, f"With a cookie, a change needs the header {PROOF_HEADER}.")
        return token

    def begin(self, request: Request, response: Response, token: str) -> None:
        # Behind a proxy that adds TLS, only the browser knows the scheme, and says it here.
        origin = request.headers.get("origin", str(request.url))
        response.set_cookie(
            self._name,
            self._cipher.encrypt(token.encode()).decode(),
            max_age=LIFETIME,
            secure=origin.startswith("https:"),
            httponly=True,
            samesite="lax",
        )
        if self.signed_out in request.cookies:
            response.delete_cookie(self.signed_out)

    def end(self, response: Response) -> None:
        response.delete_cookie(self._name, httponly=True, samesite="lax")
