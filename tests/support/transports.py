"""Real Gloo groups, with a thread for each member."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from surefoot.training.comm.transport import Transport


@contextmanager
def connected(size, keys=None):
    """`keys` is filled with what the members exchange to find each other."""
    keys, members = {} if keys is None else keys, [Transport(rank, size) for rank in range(size)]

    def connect(member):
        member.connect(lambda mine: keys.update(mine) or keys.copy(), "127.0.0.1", None, 60)

    with ThreadPoolExecutor(size) as pool:
        list(pool.map(connect, members))
    try:
        yield members
    finally:
        for member in members:
            member.abort()
