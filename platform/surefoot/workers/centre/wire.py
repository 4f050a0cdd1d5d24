"""Requests and replies over TCP, as the checkpoint codec packs them."""

import socket
from contextlib import suppress
from typing import Any

from surefoot.checkpoints.codec import pack, unpack

Address = tuple[str, int]


class Connection:
    """Every call raises `OSError` if the other end is gone, or silent for `timeout` seconds."""

    def __init__(self, opened: socket.socket, timeout: float | None) -> None:
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        opened.settimeout(timeout)
        self._socket = opened

    @classmethod
    def to(cls, address: Address, token: bytes, timeout: float) -> "Connection":
        connection = cls(socket.create_connection(address, timeout), timeout)
        connection._socket.sendall(token)
        return connection

    def send(self, value: Any) -> None:
        data = pack(value, "a message to or from the centre")
        rest = memoryview(len(data).to_bytes(8, "little") + data)
        while rest:  # the timeout of `sendall` would be for all of it
            rest = rest[self._socket.send(rest) :]

    def receive(self) -> Any:
        return unpack(self.read(int.from_bytes(self.read(8), "little")))

    def read(self, count: int) -> bytes:
        rest = memoryview(data := bytearray(count))
        while rest:
            if not (got := self._socket.recv_into(rest)):
                raise ConnectionResetError("the other end has closed the connection")
            rest = rest[got:]
        return bytes(data)

    def close(self) -> None:
        """From any thread. It ends a call that is waiting."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
