"""The spec's `memory_limit` on a CPU worker. On a GPU, torch's allocator keeps to it."""

import threading
import time

from surefoot import linux
from surefoot.protocol import messages as m
from surefoot.text import size
from surefoot.workers.supervisor_channel import SupervisorChannel

_LOOK_EVERY = 0.02  # seconds


def watch(limit: int, channel: SupervisorChannel) -> None:
    """A worker that passes it is lost, as if the kernel had ended it."""

    def keep_looking() -> None:
        while (used := linux.own_memory()) <= limit:
            while linux.own_memory() <= limit:
                time.sleep(_LOOK_EVERY)
            linux.trim_heap()  # what has been freed does not count
        why = f"it used {size(used)} of memory, past the memory_limit of {size(limit)}."
        channel.send(m.Failed(why, "", "memory"))

    threading.Thread(target=keep_looking, name="surefoot-memory", daemon=True).start()
