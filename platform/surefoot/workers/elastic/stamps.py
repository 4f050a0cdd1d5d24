"""Names for checkpoints, listings and blobs."""

from collections.abc import Callable
from itertools import count

from surefoot.protocol import messages as m
from surefoot.workers.supervisor_channel import SupervisorChannel

Stamper = Callable[[], str]


def stamper(attempt: int, channel: SupervisorChannel) -> Stamper:
    """Each name sorts after all earlier ones of the job, whichever leader made them."""
    serial = count()

    def stamp() -> str:
        generation = max(channel.generation(m.Regroup), channel.generation(m.Begin))
        return f"{attempt:05}-{generation:07}-{next(serial):09}"

    return stamp
