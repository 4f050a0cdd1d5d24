"""Which nodes answer. Ray calls a node dead only after the workers' lease, which is much later."""

import asyncio
import threading
import time
from collections.abc import Sequence
from dataclasses import replace

from surefoot_actors.controller.cluster_snapshot import RayNode

_EVERY = 1.0  # seconds, or longer for many nodes
_CONNECTS_PER_SECOND = 100
_TIMEOUT = 2.0  # long enough for a lost packet


class Reachability:
    """Connects to each node's raylet, on a thread of its own."""

    def __init__(self) -> None:
        self._nodes: Sequence[RayNode] = ()
        self._misses: dict[str, int] = {}
        threading.Thread(target=self._keep_checking, name="reachability", daemon=True).start()

    def mark(self, nodes: Sequence[RayNode]) -> list[RayNode]:
        self._nodes = [node for node in nodes if not node.head]
        return [replace(it, misses=self._misses.get(it.id, 0)) for it in nodes]

    def _keep_checking(self) -> None:
        while True:
            if nodes := self._nodes:
                answered = zip(nodes, asyncio.run(_ask_all(nodes)), strict=True)
                self._misses = {
                    it.id: self._misses.get(it.id, 0) + 1 for it, ok in answered if not ok
                }
            time.sleep(_EVERY)


async def _ask_all(nodes: Sequence[RayNode]) -> list[bool]:
    asking = (_answers(it, number / _CONNECTS_PER_SECOND) for number, it in enumerate(nodes))
    return await asyncio.gather(*asking)


async def _answers(node: RayNode, delay: float) -> bool:
    await asyncio.sleep(delay)
    try:
        async with asyncio.timeout(_TIMEOUT):
            _, writer = await asyncio.open_connection(node.address, node.port)
    except OSError:
        return False
    writer.close()
    return True
