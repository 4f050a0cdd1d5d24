"""Threads that end the controller when its loop cannot: Ray's calls wait without a limit."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

log = logging.getLogger(__name__)


class Watchdog:
    """`trouble` is asked once a second, and says why the controller cannot go on."""

    def __init__(self, server_socket: socket.socket) -> None:
        self.trouble: Callable[[], str | None] = lambda: None
        self.explain: Callable[[str], None] = lambda reason: None
        self.clean_up: Callable[[], None] = lambda: None
        self.wake = threading.Event()  # set it to have the loop begin its next turn now
        self._server_socket = server_socket
        for task in (self._heartbeat, self._listen):
            threading.Thread(target=task, name="watchdog", daemon=True).start()

    def _heartbeat(self) -> None:
        while not (trouble := self.trouble()):
            with suppress(OSError):
                self._server_socket.send(b".")
            time.sleep(1)
        self._end(trouble)

    def _listen(self) -> None:
        with suppress(OSError):
            while self._server_socket.recv(4096):
                self.wake.set()
        self._end(None)

    def _end(self, trouble: str | None) -> None:
        with suppress(Exception):
            log.error("%s, so the controller ends", trouble or "The server is gone")
            if trouble:
                # On a thread, because the database may hang as well.
                explaining = threading.Thread(target=self.explain, args=[trouble], daemon=True)
                explaining.start()
                explaining.join(2)
            # Left to notice by themselves, some of Ray's agents would linger for a minute.
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
            self.clean_up()
        os._exit(1)
