"""What the ranks of a torchrun job are told, and which of them a failure began with. Pure."""

import re
import signal
from collections.abc import Mapping, Sequence

from surefoot.protocol import messages as m
from surefoot.supervision.roster import WorkerRecord
from surefoot.text import last_printed

# What a rank says when the trouble is with another rank, or with the network between them.
_LOST_CONTACT = re.compile(
    r"Connection (closed|reset) by|Dist(Network|Store|Backend)Error|gloo/transport|EADDRINUSE"
    r"|Gloo connectFullMesh|NCCL (error|communicator was aborted)|ncclRemoteError"
    r"|collective operation timeout|watchdog thread terminated"
)
_SIGNAL_LEAD = 1.0  # seconds by which a death may be noticed later than the errors it causes


def by_node(workers: Sequence[WorkerRecord]) -> list[list[WorkerRecord]]:
    """The order of ranks. The oldest worker leads, so rank 0 moves only when it must."""
    nodes = dict.fromkeys(worker.node for worker in workers)
    return [[worker for worker in workers if worker.node == node] for node in nodes]


def variables(members: Sequence[WorkerRecord], master: m.Prepared) -> dict[str, dict[str, str]]:
    """For each worker, the variables of torchrun that depend on its place among the others."""
    nodes, found = by_node(members), {}
    for node_rank, neighbours in enumerate(nodes):
        # Ray shows a worker only its own device, but a script picks number LOCAL_RANK.
        devices = ",".join(w.hello.gpu for w in neighbours if w.hello and w.hello.gpu)
        for local_rank, worker in enumerate(neighbours):
            values = {
                "RANK": members.index(worker),
                "ROLE_RANK": members.index(worker),
                "LOCAL_RANK": local_rank,
                "GROUP_RANK": node_rank,
                "WORLD_SIZE": len(members),
                "ROLE_WORLD_SIZE": len(members),
                "LOCAL_WORLD_SIZE": len(neighbours),
                "GROUP_WORLD_SIZE": len(nodes),
                "MASTER_ADDR": master.address,
                "MASTER_PORT": master.port,
                "CUDA_VISIBLE_DEVICES": devices,
            }
            found[worker.id] = {name: str(value) for name, value in values.items()}
    return found


def has_failed(exit: m.Exited) -> bool:
    return bool(exit.error) if exit.halted else exit.status != 0


def lost_contact(exit: m.Exited) -> bool:
    # NCCL's watchdog aborts the process from C++, with no exception of Python's.
    aborted = exit.status == -signal.SIGABRT
    return bool(_LOST_CONTACT.search(exit.error or (exit.output if aborted else "")))


def crashed(exit: m.Exited) -> bool:
    """Whether another try might go better: the script itself did not choose to fail."""
    return lost_contact(exit) or (exit.status < 0 and not exit.error)


def first_to_fail(exits: Mapping[int, m.Exited]) -> int:
    """One rank's failure soon fails the others, and they may well be quicker to exit."""

    def order(rank: int) -> tuple[bool, bool, float]:
        exit = exits[rank]
        return lost_contact(exit), exit.halted, exit.time - _SIGNAL_LEAD * crashed(exit)

    return min((rank for rank, exit in exits.items() if has_failed(exit)), key=order)


def describe(rank: int, worker: str, exit: m.Exited) -> str:
    who = f"Rank {rank} ({worker})"
    if exit.error:
        return f"{who} failed: {exit.error}"
    if exit.status > 0:
        return f"{who} exited with status {exit.status}.{last_printed(exit.output)}"
    hint = ", as happens when memory runs out" if exit.status == -signal.SIGKILL else ""
    return f"{who} was ended by signal {-exit.status} ({signal.strsignal(-exit.status)}){hint}."
