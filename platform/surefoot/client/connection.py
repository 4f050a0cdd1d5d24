"""Finding a server and talking to it."""

import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from urllib.parse import quote

import httpx2

from surefoot.client.errors import ApiError, ClientError, Unreachable
from surefoot.home import TOKEN_FILE, URL_FILE, find_home
from surefoot.text import valid_unicode

log = logging.getLogger("surefoot.client")

Json = dict[str, Any]

# The server pings an idle stream well within this.
_TIMEOUT = httpx2.Timeout(60, connect=10)
_trusted_certificates = cache(httpx2.create_ssl_context)  # loading them takes longer than a request


class Connection:
    def __init__(self, url: str | None, token: str | None) -> None:
        self._given_url = url or os.environ.get("SUREFOOT_URL")
        self._given_token = token or os.environ.get("SUREFOOT_TOKEN")
        self._home = find_home()
        # A proxy from the environment cannot reach this machine's server, and would see the token.
        direct = dict.fromkeys(["all://127.0.0.1", "all://localhost", "all://[::1]"])
        self._http = httpx2.Client(timeout=_TIMEOUT, mounts=direct, verify=_trusted_certificates())
        self.url, self.token = self._locate()

    def _locate(self) -> tuple[str, str]:
        local_url = self._read(URL_FILE).rstrip("/")
        url = (self._given_url or local_url).strip().rstrip("/")
        if not url:
            raise Unreachable(
                f"No server is running with the home folder {self._home}. Start one with "
                "`surefoot server`, or set SUREFOOT_URL and SUREFOOT_TOKEN, or SUREFOOT_HOME."
            )
        if not url.startswith(("http://", "https://")):
            raise ClientError(f"The server's URL must start with http:// or https://, not: {url}")
        url = url.removesuffix("/api/v1")
        # The home folder's token goes only to the server that wrote it.
        token = (self._given_token or (self._read(TOKEN_FILE) if url == local_url else "")).strip()
        if not token:
            raise ClientError(f"Set SUREFOOT_TOKEN to a token for {url}.")
        if not (token.isascii() and token.isprintable()):
            raise ClientError("The token holds characters that no token has; copy it again.")
        return url, token

    def _read(self, name: str) -> str:
        try:
            return (self._home / name).read_text().strip()
        except (FileNotFoundError, PermissionError):
            return ""

    @contextmanager
    def open(
        self,
        method: str,
        path: str,
        params: dict[str, Any] | None = None,
        headers: dict[str, str] | None = None,
        **options: Any,
    ) -> Iterator[httpx2.Response]:
        """A successful response whose body has not been read yet."""
        try:
            with self._http.stream(
                method,
                f"{self.url}/api/v1{path}",
                params={key: value for key, value in (params or {}).items() if value is not None},
                headers={"Authorization": f"Bearer {self.token}", **(headers or {})},
                **options,
            ) as response:
                if not response.is_success:
                    raise self._api_error(response)
                yield response
        except httpx2.InvalidURL as error:
            raise ClientError(f"Cannot make a request to {self.url}: {error}") from None
        except httpx2.TransportError as error:
            cause = str(error) or type(error).__name__
            raise Unreachable(f"No answer from the server at {self.url}: {cause}") from error

    def call(
        self, method: str, path: str, params: dict[str, Any] | None = None, **options: Any
    ) -> Any:
        with self.open(method, path, params, **options) as response:
            response.read()
        if response.status_code == 204:
            return None
        if response.headers.get("content-type") != "application/json":
            raise ClientError(f"{self.url} does not answer like a Surefoot server.")
        return response.json()

    def pages(self, path: str, params: dict[str, Any] | None = None) -> Iterator[dict[str, Any]]:
        params = dict(params or {})
        while True:
            page = self.call("GET", path, params)
            yield from page["items"]
            if page["next"] is None:
                return
            params["cursor"] = page["next"]

    def poll(
        self, path: str, interval: float, timeout: float | None, patience: float
    ) -> Iterator[Json]:
        """Yield a response every `interval` seconds until the time is up, retrying in outages."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        outage = Outage(self, patience)
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(interval, left))
            try:
                answer = self.call("GET", path, timeout=min(60, max(1, left)))
            except ClientError as error:
                outage.wait_or_raise(error)
            else:
                outage.over()
                yield answer

    def relocate(self) -> None:
        """A local server may have come back on another port."""
        try:
            self.url, self.token = self._locate()
        except ClientError:
            return  # it has not come back yet

    def close(self) -> None:
        self._http.close()

    def _api_error(self, response: httpx2.Response) -> ApiError:
        response.read()
        if response.headers.get("content-type") == "application/problem+json":
            return ApiError(response.status_code, response.json())
        detail = f"{self.url} answered {response.status_code} {response.reason_phrase}."
        return ApiError(response.status_code, {"detail": detail})


def segment(text: str) -> str:
    """Escape text as one segment of a URL's path."""
    if not text:
        raise ClientError("The name or id is empty.")
    return quote(valid_unicode(text), safe="").replace(".", "%2E")  # ".." would be resolved


class Outage:
    """Retries through a restart of the server or its database, for a limited time."""

    def __init__(self, connection: Connection, patience: float) -> None:
        self._connection = connection
        self._patience = patience
        self._since: float | None = None

    def over(self) -> None:
        if self._since is not None:
            log.warning("The server is back.")
        self._since = None

    def wait_or_raise(self, error: ClientError) -> None:
        """Wait a moment if trying again might help; otherwise raise the error."""
        passing = isinstance(error, ApiError) and error.status in (502, 503, 504)
        if not (passing or isinstance(error, Unreachable)):
            raise error
        if self._since is None:
            self._since = time.monotonic()
            log.warning("%s. Trying again.", str(error).rstrip("."))
        lasted = time.monotonic() - self._since
        if lasted >= self._patience:
            raise error
        time.sleep(min(2, 0.1 + lasted / 4))
        self._connection.relocate()
