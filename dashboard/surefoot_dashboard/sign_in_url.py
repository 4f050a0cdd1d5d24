"""The link that signs a browser in."""

from urllib.parse import quote

SIGN_IN_PATH = "/signin"


def sign_in_link(url: str, token: str) -> str:
    """The token is in the fragment, which browsers never send, so no server or proxy can log it."""
    return f"{url.rstrip('/')}{SIGN_IN_PATH}#token={quote(token, safe='')}"
