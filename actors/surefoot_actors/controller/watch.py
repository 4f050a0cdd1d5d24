"""A thread that ends the controller when its loop cannot: Ray's calls wait without a limit."""

import logging
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

import psutil

log = logging.getLogger(__name__)


class Watch:
    """`trouble` is asked twice a second, and says why the controller cannot go on."""

    def __init__(self, line: socket.socket) -> None:
        self.trouble: Callable[[], str | None] = lambda: None
        self.explain: Callable[[str], None] = lambda reason: None
        self.clean_up: Callable[[], None] = lambda: None
        self._line = line
        threading.Thread(target=self._run, name="watch", daemon=True).start()

    def _run(self) -> None:
        self._line.settimeout(0.5)
        while not (trouble := self.trouble()):
            try:
                self._line.send(b".")
                if not self._line.recv(1):
                    break
            except TimeoutError:
                continue
            except OSError:
                break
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
