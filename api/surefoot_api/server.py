"""`surefoot server`: the API in this process, and the controller in one that it looks after."""

import logging
import signal
import socket
import sys
import threading
from contextlib import ExitStack

import uvicorn
from filelock import FileLock, Timeout
from pydantic import ValidationError
from pydantic_settings import SettingsError
from sqlalchemy.exc import DBAPIError
from starlette.types import ASGIApp, Receive, Scope, Send

from surefoot.home import TOKEN_FILE, URL_FILE, write_url
from surefoot.scheduling.settings import ControllerSettings
from surefoot.settings import ServerSettings
from surefoot_api.app import create_app
from surefoot_api.controller_process import ControllerProcess, Refused
from surefoot_dashboard.sign_in_url import sign_in_link

log = logging.getLogger(__name__)

_EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class CannotStart(Exception):
    """The message is for the user, and says what to change."""


def serve(settings: ServerSettings) -> None:
    """Until SIGTERM or Ctrl-C. A second one does not wait for checkpoints."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s server: %(message)s")
    logging.getLogger("surefoot_api").setLevel(logging.INFO)
    tuning = _check(settings)
    with ExitStack() as stack:
        try:
            settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(settings.home / "server.lock", mode=0o600, blocking=False))
        except Timeout:
            raise CannotStart(
                f"Another server is using {settings.home}. Stop it, or choose another --home."
            ) from None
        except OSError as error:
            raise CannotStart(f"Cannot use {settings.home} as --home: {error.strerror}.") from None
        (settings.home / URL_FILE).unlink(missing_ok=True)
        listener = stack.enter_context(_listen(settings.host, settings.port))
        try:
            app = create_app(settings)
        except DBAPIError as error:
            raise CannotStart(f"Cannot open the database: {error.orig}") from None
        except (ValueError, ImportError, OSError) as error:
            raise CannotStart(str(error)) from None

        controller = ControllerProcess(settings, tuning.stop_timeout)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: controller.ask_to_stop())
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            # A closing terminal may send it twice.
            signal.signal(signal.SIGHUP, lambda *_: controller.ask_to_stop(insist=False))
        # The API outlasts the controller, so that clients see their jobs stop.
        config = uvicorn.Config(
            _wake_on_writes(app, controller),
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=3,
        )
        api = uvicorn.Server(config)
        thread = threading.Thread(target=api.run, args=[[listener]], name="api")
        url = _url(settings.host, listener)
        thread.start()
        try:
            write_url(settings.home, url)
            log.info("Listening on %s. The token is in %s", url, settings.home / TOKEN_FILE)
            # The link holds the admin token, which does not belong in a log.
            link = sign_in_link(url, settings.home_token()) if sys.stderr.isatty() else url
            log.info("Dashboard: %s", link)
            controller.run(needed=thread.is_alive)
            if not thread.is_alive():
                raise CannotStart("The API ended; the log above says why.")
        except Refused:
            raise CannotStart("Ray refused its settings; the log above says why.") from None
        finally:
            (settings.home / URL_FILE).unlink(missing_ok=True)
            app.state.service.closing.set()
            api.should_exit = True
            thread.join()
    log.info("Stopped")


def _wake_on_writes(app: ASGIApp, controller: ControllerProcess) -> ASGIApp:
    """Wakes the controller after each POST or PATCH, so that it acts on the request at once."""

    async def serve_and_wake(scope: Scope, receive: Receive, send: Send) -> None:
        await app(scope, receive, send)
        if scope.get("method") in ("POST", "PATCH"):
            controller.wake_controller()

    return serve_and_wake


def _check(settings: ServerSettings) -> ControllerSettings:
    if address := settings.ray_address:
        if settings.cpus is not None or settings.gpus is not None:
            raise CannotStart("--cpus and --gpus size embedded Ray, so leave out --ray-address.")
        if address != "auto" and ("://" in address or not address.rpartition(":")[2].isdigit()):
            raise CannotStart("--ray-address is the head's HOST:PORT, such as 10.0.0.5:6379.")
    try:
        return ControllerSettings()
    except ValidationError as error:
        problem = error.errors()[0]
        name, *within = map(str, problem["loc"])
        where = ".".join([f"SUREFOOT_{name.upper()}", *within])
        raise CannotStart(f"{where}: {problem['msg']}") from None
    except SettingsError:
        raise CannotStart("SUREFOOT_NODE_GROUPS is not valid JSON.") from None


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise CannotStart(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from None
    # asyncio sets this only on sockets of its own; without it each response is 40 ms late.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _url(host: str, listener: socket.socket) -> str:
    host = _EVERY_ADDRESS.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
