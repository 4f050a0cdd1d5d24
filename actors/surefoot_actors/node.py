"""`surefoot node`: one machine's Ray node, started again whenever it ends or is written off.

Ray ends a process at will, so the node runs in a child. Both take their options as JSON.
"""

import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from surefoot.linux import end_session
from surefoot_actors.loopback import LEAN, loopback_env, quiet_env

log = logging.getLogger("surefoot_actors.node")

_POLL = 2.0
_LONGEST_BACKOFF = 15.0
_REFUSALS = ("token", "uthenticat", "Version mismatch")  # in the errors that no retry would cure


@dataclass(frozen=True)
class Options:
    head: bool
    host: str  # the head's
    port: int
    cpus: int | None
    gpus: int | None
    labels: dict[str, str]

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"


def keep_running(options: Options, argument: str) -> int:
    """Until SIGTERM or Ctrl-C, which drain the node. A second one does not wait."""
    child: subprocess.Popen[bytes] | None = None
    stopping = threading.Event()

    def stop(*_: object) -> None:
        if child is not None:
            child.send_signal(signal.SIGKILL if stopping.is_set() else signal.SIGTERM)
        stopping.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    scratch, backoff = Path(tempfile.mkdtemp(prefix="sf-", dir="/tmp")), 0.0
    log.info("Ray's logs are in %s until this command ends.", scratch / "ray")
    try:
        while not stopping.wait(backoff) and (options.head or _wait_for_head(options, stopping)):
            began, command = time.monotonic(), [sys.executable, "-P", "-m", __spec__.name, argument]
            # It ends with this pipe. In a session of its own, Ctrl-C reaches it only as a drain.
            with subprocess.Popen(
                [*command, str(scratch)], stdin=subprocess.PIPE, start_new_session=True
            ) as child:
                status = child.wait()
            end_session(child.pid)
            if status == os.EX_CONFIG:
                return 1
            if not stopping.is_set():
                log.warning("The node has ended. Starting it again.")
            lasted = time.monotonic() - began > 2 * _LONGEST_BACKOFF
            backoff = 0.0 if lasted else min(2 * backoff + 0.5, _LONGEST_BACKOFF)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return 0


def _wait_for_head(options: Options, stopping: threading.Event) -> bool:
    said = False
    while not stopping.is_set():
        try:
            socket.create_connection((options.host, options.port), _POLL).close()
        except OSError as error:
            if not said:
                log.warning("Waiting for the head at %s: %s.", options.address, error)
            said = True
            stopping.wait(_POLL / 2)
        else:
            return True
    return False


def run_node(options: Options, scratch: Path) -> int:
    home, host = str(Path.home()), socket.gethostbyname(options.host)
    private = loopback_env(scratch) if host.startswith("127.") else quiet_env(scratch)
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        LEAN | dict(os.environ) | private | {"RAY_AUTH_TOKEN": os.environ["RAY_AUTH_TOKEN"]}
    )
    os.chdir(scratch)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    from surefoot_actors import cluster  # Ray reads those variables as it loads

    try:
        node = cluster.LocalNode(
            scratch / "ray",
            address=None if options.head else f"{host}:{options.port}",
            serving=(host, options.port) if options.head else None,
            cpus=options.cpus,
            gpus=options.gpus,
            labels=options.labels,
            worker_home=home,
            drain_on_sigterm=True,
        )
    except Exception as error:
        text = str(error).strip()
        if isinstance(error, ValueError) or any(sign in text for sign in _REFUSALS):
            log.error(
                "Ray refused this node. Give it the head's token, and the head's versions of "
                "Python and Ray.\n%s",
                text,
            )
            return os.EX_CONFIG
        log.error("Ray did not start: %s", text)
        return 1
    role = "the head" if options.head else "a node"
    log.info("This is %s of the cluster at %s, as %s.", role, options.address, node.node_id[:12])
    while not (why := node.written_off()):
        time.sleep(_POLL)
    log.warning("%s.", why)
    return 1


def _end_with_parent() -> None:
    with suppress(OSError):
        os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s node: %(message)s")
    log.setLevel(logging.INFO)
    given, *folder = sys.argv[1:]
    parsed = Options(**json.loads(given))
    if folder:
        os._exit(run_node(parsed, Path(folder[0])))  # its parent ends what is left
    sys.exit(keep_running(parsed, given))
