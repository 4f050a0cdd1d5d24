"""Servers on loopback that stand between a client and the real thing."""

import selectors
import socket
import ssl
import threading
from contextlib import contextmanager, suppress


@contextmanager
def proxy(port, *, certificate=None, watch=lambda sent, answer: answer):
    """Yields its port. With a certificate and its key, it speaks TLS to its clients.

    `watch` gets each piece of a request, or else of an answer. It returns the piece of the answer
    to pass on, or None to break the connection.
    """
    listener = socket.create_server(("127.0.0.1", 0))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if certificate:
        context.load_cert_chain(*certificate)

    def serve(client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", port)) as server:
            front = context.wrap_socket(client, server_side=True) if certificate else client
            with front:
                while True:
                    source = front if certificate and front.pending() else _readable(front, server)
                    if not (data := source.recv(1 << 20)):
                        return
                    if source is front:
                        watch(data, None)
                        server.sendall(data)
                    elif (answer := watch(None, data)) is None:
                        return
                    else:
                        front.sendall(answer)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=serve, args=[listener.accept()[0]], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    with listener:
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


def _readable(*sockets):
    with selectors.DefaultSelector() as selector:
        for each in sockets:
            selector.register(each, selectors.EVENT_READ)
        return selector.select()[0][0].fileobj
