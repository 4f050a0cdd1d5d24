"""Keeping one controller alive. It has its own process because Ray ends a driver at will."""

import json
import logging
import os
import select
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from surefoot.linux import end_session
from surefoot.settings import ServerSettings

log = logging.getLogger(__name__)

POLL = 0.2
LONGEST_SILENCE = 120.0  # of a controller that is frozen, and so cannot end itself
LONGEST_BACKOFF = 15.0


class Refused(Exception):
    """The controller cannot work with its settings, and a restart would not change that."""


class ControllerProcess:
    def __init__(self, settings: ServerSettings, stop_timeout: float) -> None:
        self._settings, self._stop_timeout = settings, stop_timeout
        self._requests = 0
        self._channel: socket.socket | None = None

    def wake_controller(self) -> None:
        """Tell it that the database changed. Never blocks, and is safe on any thread."""
        if channel := self._channel:
            with suppress(OSError):
                channel.send(b"!", socket.MSG_DONTWAIT)

    def ask_to_stop(self, *, insist: bool = True) -> None:
        """Safe in a signal handler. To `insist` on an earlier request forces the stop."""
        if insist or not self._requests:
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
        channel, far_end = socket.socketpair()
        with channel:
            with far_end:
                # In a session of its own, Ctrl-C does not reach Ray before the checkpoints do.
                command = [sys.executable, "-P", "-m", "surefoot_actors.controller"]
                process = subprocess.Popen(command, stdin=far_end.fileno(), start_new_session=True)
            try:
                with suppress(ConnectionError):
                    channel.sendall(f"{json.dumps(self._startup_message())}\n".encode())
                self._channel = channel
                self._monitor(process, channel, needed)
            finally:
                self._channel = None
                end_session(process.pid)
        return process.wait()

    def _monitor(
        self, process: subprocess.Popen[bytes], channel: socket.socket, needed: Callable[[], bool]
    ) -> None:
        readable = select.poll()
        readable.register(channel, select.POLLIN)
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
            if readable.poll(1000 * POLL):
                with suppress(ConnectionError):
                    if channel.recv(1024):
                        silence = 0
                        continue
                with suppress(subprocess.TimeoutExpired):  # it closed the channel, and is ending
                    process.wait(POLL)
            silence += POLL

    def _startup_message(self) -> dict[str, object]:
        """Sent over the socket, because Ray's workers would inherit environment variables."""
        settings = self._settings
        return {
            **settings.model_dump(mode="json", exclude={"token"}),
            "database": settings.database_url,
            "storage": settings.storage_url,
            "secret_key": settings.encryption_key(),
        }
