"""What a large job costs its supervisor: the real `Supervisor`, fed by scripted workers.

    python benchmarks/supervisor.py [--quick]

Times are CPU seconds in the supervisor's own code. Ray's cost for each call comes on top, so the
calls and bytes that would pass through it are counted too. The key with which Gloo connects is
taken from a real group, and given eight random bytes for each worker's address and port.
"""

import argparse
import pickle
import random
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from functools import cache

from surefoot.checkpoints import catalog
from surefoot.jobs.spec import JobSpec
from surefoot.protocol import messages as m
from surefoot.protocol.reports import Launch, Orders
from surefoot.storage import Storage
from surefoot.supervision.supervisor import TICK, Supervisor
from surefoot.training.comm.transport import Transport

PER_NODE = 8
SYNCS_PER_SECOND, BEAT_EVERY = 1, 0.5
SECONDS = dict.fromkeys(["data", "compute", "waiting", "communication"], 1.0)


@cache
def measured_key(size: int) -> bytes:
    """What one member of a real Gloo group tells each of the others."""
    keys: list[dict[str, bytes]] = [{} for _ in range(size)]

    def connect(rank: int) -> None:
        def exchange(mine: dict[str, bytes]) -> dict[str, bytes]:
            keys[rank] |= mine
            return {name: value for theirs in keys for name, value in theirs.copy().items()}

        groups[rank].connect(exchange, "127.0.0.1", None, 60)

    groups = [Transport(rank, size) for rank in range(size)]
    threads = [threading.Thread(target=connect, args=[rank]) for rank in range(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return b"".join(keys[0].values())


class Job:
    """It is also the supervisor's fleet, and counts what would be sent."""

    def __init__(self, storage: str, size: int) -> None:
        Storage(storage).job(f"job{size}").write(catalog.CODE, b"")
        spec = JobSpec(entrypoint="train.py", workers=size, heartbeat_timeout=600)
        self.orders = Orders({f"node{number}": PER_NODE for number in range(size // PER_NODE)})
        self.started: list[str] = []
        self.sent: list[m.Message] = []
        self.heard: list[list[m.Message]] = []
        self.ticks = 0
        self.plan = m.Regroup(0, ())
        self.supervisor = Supervisor(Launch(f"job{size}", 1, spec, storage, ""), self)

    def start(self, worker: str, node: str) -> None:
        self.started.append(worker)

    def kill(self, worker: str) -> None:
        pass

    def send(self, worker: str, message: m.Message) -> None:
        self.sent.append(message)
        if isinstance(message, m.Regroup):
            self.plan = message

    def say(self, workers: Iterable[str], message: Callable[[str], m.Message | None]) -> None:
        self.ticks += 1
        beat = m.Beat(self.ticks, 1, self.plan.generation, step=1, seconds=SECONDS)
        for worker in workers:
            said = message(worker)
            self.supervisor.hear(worker, heard := [beat] if said is None else [said, beat])
            self.heard.append(heard)
        self.supervisor.tick()

    def regroup(self) -> None:
        number, members = self.plan.generation, self.plan.members
        key = measured_key(4)

        def keys(me: str) -> m.Keys:
            own = {f"gloo/0/{me}": key[:-8] + random.randbytes(8)}
            return m.Keys("group", tuple(w for w in members if w != me), own)

        self.say(members, lambda _: m.Arrived(number))
        self.say(members, keys)
        self.say(members, lambda _: m.Stepped(number, 1))

    def begin(self) -> None:
        while not self.started:  # until the supervisor has claimed its attempt number
            self.supervisor.sync(self.orders)
        self.say(self.started, lambda _: m.Hello(1))
        self.say(self.started, lambda _: m.Ready())
        self.say(self.started, lambda _: m.Admitted())
        self.regroup()

    def train_for_ten_seconds(self) -> None:
        for _ in range(round(10 / max(BEAT_EVERY, self.plan.beat_every))):
            self.say(self.plan.members, lambda _: None)
        for _ in range(round(10 / TICK)):
            self.supervisor.tick()
        for _ in range(10 * SYNCS_PER_SECOND):
            report = self.supervisor.sync(self.orders)
            pickle.dumps(report)
            self.orders = Orders(self.orders.nodes, self.orders.acked + len(report.records))

    def lose_one(self) -> None:
        before = self.plan
        self.supervisor.exited(before.members[-1], "crashed", "it died.")
        self.supervisor.tick()
        assert self.plan.members == before.members[:-1]
        self.regroup()

    def probe(self) -> None:
        members = self.plan.members
        for _ in range(2):
            self.say(members[:1], lambda _: m.Broken(self.plan.generation, "reset"))
        sound, number = frozenset(members[1:]), self.plan.generation
        self.say(members, lambda me: m.Reached(number, sound - {me}))
        assert self.plan.members == members[1:]

    def measure(self, what: str, act: Callable[[], None]) -> None:
        self.sent, self.heard = [], []
        began = time.process_time()
        act()
        seconds = time.process_time() - began
        sizes = {id(message): message for message in self.sent}
        weights = {key: len(pickle.dumps(message)) for key, message in sizes.items()}
        megabytes = sum(weights[id(message)] for message in self.sent) / 1e6
        heard = f"{len(self.heard)} | {sum(len(pickle.dumps(it)) for it in self.heard) / 1e6:.1f}"
        figures = f"{seconds:.3f} | {heard} | {len(self.sent)} | {megabytes:.1f}"
        print(f"| {sum(self.orders.nodes.values())} | {what} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true", help="stop at 64 workers")
    sizes = (8, 64) if parser.parse_args().quick else (8, 64, 256, 1024)
    pair, eight = len(measured_key(2)), len(measured_key(8))
    print(f"A member's Gloo key takes {pair} bytes in a pair, and {eight} among eight.\n")
    print("| Workers | What | CPU seconds | Calls in | MB in | Messages out | MB out |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as storage:
        for size in sizes:
            job = Job(storage, size)
            job.measure("Start", job.begin)
            job.measure("Ten seconds of training", job.train_for_ten_seconds)
            job.measure("A loss, and the regrouping", job.lose_one)
            job.measure("Judging a probe", job.probe)
            job.supervisor.close()


if __name__ == "__main__":
    main()
