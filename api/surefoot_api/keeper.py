"""Keeping one controller alive. It has its own process because Ray ends a driver at will."""

import json
import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from surefoot.settings import ServerSettings

log = logging.getLogger(__name__)

POLL = 0.2
LONGEST_SILENCE = 120.0  # of a controller that is frozen, and so cannot end itself
LONGEST_BACKOFF = 15.0


class Refused(Exception):
    """The controller cannot work with its settings, and a restart would not change that."""


class Keeper:
    def __init__(self, settings: ServerSettings, stop_timeout: float) -> None:
        self._settings, self._stop_timeout = settings, stop_timeout
        self._requests = 0

    def ask_to_stop(self) -> None:
        """Safe in a signal handler."""
        self._requests += 1

    def run(self, needed: Callable[[], bool]) -> None:
        """Returns when asked to stop, or when `needed` turns false, with nothing left running."""
        backoff = 0.0
        while not self._requests and needed():
            began = time.monotonic()
            status = self._run_one(needed)
            if status == os.EX_CONFIG:
                raise Refused
            if time.monotonic() - began > 2 * LONGEST_BACKOFF:
                backoff = 0
            if not self._requests:
                log.warning("The controller ended with status %s; starting another", status)
            again = time.monotonic() + backoff
            while time.monotonic() < again and not self._requests:
                time.sleep(POLL)
            backoff = min(2 * backoff + 0.5, LONGEST_BACKOFF)

    def _run_one(self, needed: Callable[[], bool]) -> int:
        line, far_end = socket.socketpair()
        with line:
            with far_end:
                # In a session of its own, Ctrl-C does not reach Ray before the checkpoints do.
                command = [sys.executable, "-P", "-m", "surefoot_actors.controller"]
                process = subprocess.Popen(command, stdin=far_end.fileno(), start_new_session=True)
            try:
                with suppress(ConnectionError):
                    line.sendall(f"{json.dumps(self._handed_over())}\n".encode())
                self._attend(process, line, needed)
            finally:
                _end_session(process.pid)
        return process.wait()

    def _attend(
        self, process: subprocess.Popen[bytes], line: socket.socket, needed: Callable[[], bool]
    ) -> None:
        line.settimeout(POLL)
        silence, deadline = 0.0, None
        while process.poll() is None:
            if deadline is None and (self._requests or not needed()):
                if not self._settings.ray_address:
                    log.info("Stopping once jobs have saved their state; signal again to force it")
                process.terminate()
                deadline = time.monotonic() + self._stop_timeout
            if self._requests > 1 or (deadline and time.monotonic() > deadline):
                log.warning("Stopping now: jobs will resume from their last whole checkpoint")
                return
            if silence > LONGEST_SILENCE:
                log.error("The controller has shown no sign of life for %.0f s", silence)
                return
            try:
                if line.recv(1024):
                    silence = 0
                    continue
            except (TimeoutError, ConnectionError):
                pass
            else:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(POLL)
            silence += POLL

    def _handed_over(self) -> dict[str, object]:
        """Not in the environment, which Ray's workers inherit."""
        settings = self._settings
        return {
            **settings.model_dump(mode="json", exclude={"token"}),
            "database": settings.database_url,
            "storage": settings.storage_url,
            "secret_key": settings.encryption_key(),
        }


def _end_session(session: int) -> None:
    """Ray's processes end themselves, but the next controller must not start before they have."""
    deadline = time.monotonic() + 30
    while (members := _members(session)) and time.monotonic() < deadline:
        for process in members:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)


def _members(session: int) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found
