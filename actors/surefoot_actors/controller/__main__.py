"""The controller's process, which `surefoot server` starts and restarts.

Standard input is a socket to the server. The settings arrive on it as one line of JSON, and then a
byte whenever a user has asked for something. A byte goes back each second as a heartbeat, and
the controller ends at once when the socket closes.
"""

import json
import logging
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from surefoot.home import CLUSTER_TOKEN_FILE, lasting_secret, make_private
from surefoot.scheduling.settings import ControllerSettings
from surefoot.settings import ServerSettings
from surefoot_actors.controller.watchdog import Watchdog
from surefoot_actors.loopback import LEAN, loopback_env

SESSIONS_KEPT = 2  # of Ray's earlier ones, for their logs


def main() -> int:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s controller: %(message)s")
    logging.getLogger("surefoot_actors").setLevel(logging.INFO)
    server_socket = socket.socket(fileno=os.dup(0))
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)  # Ray's processes must not hold the socket open
    settings = ServerSettings(**json.loads(server_socket.makefile("rb").readline()))
    # Workers on embedded Ray inherit this environment, and need no admin token or database URL.
    for name in ServerSettings.model_fields:
        os.environ.pop(f"SUREFOOT_{name.upper()}", None)
    watchdog = Watchdog(server_socket)

    with (
        FileLock(settings.home / "controller.lock", mode=0o600),
        _scratch(settings.home / "ray") as folder,
    ):
        scratch, real_home = Path(folder), str(Path.home())
        watchdog.clean_up = lambda: shutil.rmtree(scratch, ignore_errors=True)
        # Ray prints an alarm there for every worker that ends, however well.
        with (settings.home / "ray" / "notices.log").open("w") as notices:
            os.dup2(notices.fileno(), 1)
        token = settings.home / CLUSTER_TOKEN_FILE  # from `surefoot node --head`
        if settings.ray_address is None:
            os.environ.pop("RAY_ADDRESS", None)
            os.environ.update(LEAN | dict(os.environ) | loopback_env(scratch))
        elif token.exists() and not os.environ.get("RAY_AUTH_TOKEN"):
            os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=lasting_secret(token))
        os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"

        from surefoot_actors.controller.service import run  # which imports Ray

        return run(settings, ControllerSettings(), watchdog, scratch, real_home)


def _scratch(lasting: Path) -> tempfile.TemporaryDirectory[str]:
    """A short path that leads to Ray's folder, since a socket's whole name has about 100 bytes."""
    make_private(lasting)
    sessions = lasting / "sessions"  # one level down, since Ray opens its own folder to everyone
    sessions.mkdir(exist_ok=True)
    for session in sorted(sessions.glob("session_2*"))[:-SESSIONS_KEPT]:
        shutil.rmtree(session, ignore_errors=True)
    left_behind = lasting / "scratch"
    if left_behind.is_symlink() and (left_behind / "ray").resolve() == sessions.resolve():
        shutil.rmtree(left_behind.readlink(), ignore_errors=True)
    left_behind.unlink(missing_ok=True)
    scratch = tempfile.TemporaryDirectory(prefix="sf-", dir="/tmp")
    Path(scratch.name, "ray").symlink_to(sessions)
    left_behind.symlink_to(scratch.name)
    return scratch


if __name__ == "__main__":
    sys.exit(main())
