"""Starts Ray workers by forking a process that has torch loaded, in place of seconds of imports.

Ray runs this file as a worker's Python. That process is only a proxy: it asks its node's fork
server for a fork, starting the server if there is none, and lives as long as the fork does. The
server ends with its raylet. Only the standard library may be imported here at the top.
"""

import fcntl
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
from contextlib import suppress
from typing import NoReturn

_REQUEST_BYTES = 1 << 20
_PRELOAD = ("surefoot_actors.worker", "surefoot_actors.collective", "surefoot.workers.prewarm")


def run_proxy(threads: str, command: list[str]) -> NoReturn:
    """`command` is what Ray would have given to Python."""
    raylet, folder = os.getppid(), os.getcwd()  # noqa: PTH109
    sockets = next(word for word in command if word.startswith("--raylet-name="))
    # Relative names, since a socket's path may be only about a hundred bytes long.
    os.chdir(sockets.removeprefix("--raylet-name=").rpartition("/")[0])
    name = f"forkserver-{raylet}-{threads}"
    line = socket.socket(socket.AF_UNIX)
    with open(f"{name}.lock", "w") as lock:  # noqa: PTH123
        fcntl.flock(lock, fcntl.LOCK_EX)
        if line.connect_ex(name):
            _start_server(name, raylet, threads)
            line.connect(name)
    os.chdir(folder)
    request = json.dumps({"command": command, "env": dict(os.environ), "folder": folder})
    with suppress(OSError):
        socket.send_fds(line, [b"!"], [0, 1, 2])
        line.sendall(request.encode() + b"\n")
        if line.recv(1):
            line.recv(1)
            os._exit(0)
    # The fork server could not load torch. A plain worker will fail too, and say why.
    os.execv(sys.executable, [sys.executable, *command])


def _start_server(name: str, raylet: int, threads: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(name)  # noqa: PTH108
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(name)
        os.chmod(name, 0o600)  # noqa: PTH101
        listener.listen(1024)
        listener.set_inheritable(True)
        command = [sys.executable, "-P", __file__, "serve", str(listener.fileno()), str(raylet)]
        environment = os.environ | {"OMP_NUM_THREADS": threads}
        os.posix_spawn(sys.executable, command, environment, setpgroup=0)


def serve(listener: socket.socket, raylet: int) -> None:
    from surefoot import linux

    for module in _PRELOAD:
        importlib.import_module(module)
    raylet_ended = linux.pidfd_open(raylet)
    forks: dict[int, tuple[int, socket.socket]] = {}  # by a descriptor of the process
    while True:
        lines = [line for _, line in forks.values()]
        watched: list[int | socket.socket] = [raylet_ended, listener, *forks, *lines]
        ready = select.select(watched, [], [])[0]
        for ended, (pid, line) in list(forks.items()):
            if ended in ready or line in ready or raylet_ended in ready:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
                os.close(ended)
                line.close()
                del forks[ended]
        if raylet_ended in ready:
            os._exit(0)
        if listener in ready:
            line = listener.accept()[0]
            streams = socket.recv_fds(line, 1, 3)[1]
            with line.makefile("rb") as reader:
                request = reader.readline(_REQUEST_BYTES)
            if request.endswith(b"\n"):
                if (pid := os.fork()) == 0:
                    for inherited in (listener, line, *(line for _, line in forks.values())):
                        inherited.close()
                    _become_worker(streams, **json.loads(request))
                forks[linux.pidfd_open(pid)] = pid, line
                with suppress(OSError):
                    line.send(b"!")
            for stream in streams:
                os.close(stream)


def _become_worker(
    streams: list[int], command: list[str], env: dict[str, str], folder: str
) -> NoReturn:
    import numpy as np
    import torch

    os.setpgid(0, 0)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    np.random.seed()
    torch.default_generator.seed()
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")
    os._exit(0)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3]))
    else:
        run_proxy(sys.argv[1], sys.argv[2:])
