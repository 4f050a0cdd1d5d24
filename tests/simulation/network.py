"""Gloo for the simulation, under the real `Transport`. A transfer may end on some members only."""

from collections import Counter, defaultdict
from functools import partial

import torch

from surefoot.training.comm.transport import Transport
from surefoot.training.errors import Interrupted


class Work:
    """Both torch's work and its future."""

    def __init__(self, member, kind, output):
        self.member, self.kind, self.output = member, kind, output
        self.error, self._ended, self._callbacks = None, False, []

    def end(self, error=None):
        if not self._ended:
            self._ended, self.error = True, error
            for callback in self._callbacks:
                callback(self)

    def done(self):
        return self._ended

    is_completed = done

    def get_future(self):
        return self

    def add_done_callback(self, callback):
        callback(self) if self._ended else self._callbacks.append(callback)

    def wait(self, timeout=None):
        ended = self.member.world.threading.Event()
        self.add_done_callback(lambda _: ended.set())
        ended.wait()
        if self.error:
            raise RuntimeError(self.error)


class Group:
    def __init__(self, world):
        self.world = world
        self.members = {}  # by rank
        self.transfers = defaultdict(dict)  # each rank's work and input, by the transfer's key
        self.broken = False

    def start(self, member, key, kind, data, output, compute, size):
        world, work = self.world, Work(member, kind, output)
        world.point(member.worker, f"starts {kind[0]}")
        if member.worker.dead:
            return work
        parts = self.transfers[key]
        assert all(kind == other.kind for other, _, _ in parts.values()), "unlike transfers met"
        parts[member.rank] = work, data, compute
        if len(parts) == size:
            inputs = {rank: data for rank, (_, data, _) in sorted(parts.items())}
            for each, _, result in parts.values():
                world.scheduler.after(
                    world.latency(), partial(self._end, key, each, result(inputs))
                )
        elif self.broken:
            self._fail(work)
        return work

    def _end(self, key, work, result):
        world, worker = self.world, work.member.worker
        if not world.connected([it.member.worker for it, _, _ in self.transfers[key].values()]):
            world.scheduler.after(0.5, partial(self._end, key, work, result))
            return
        world.point(worker, f"ends {work.kind[0]}")
        if work.member.cut or (self.broken and world.random.random() < 0.5):
            self._fail(work)
            return
        if work.output is not None and not work.done():
            work.output.copy_(result.view_as(work.output))
        work.end()

    def _fail(self, work):
        """What it was to fill holds rubbish, and gets more of that later."""
        if work.output is not None and work.output.is_floating_point() and not work.done():
            spoil = partial(work.output.fill_, torch.nan)
            spoil()
            self.world.scheduler.after(self.world.random.uniform(0, 0.5), spoil)
        if self.world.transport_raises or work.member.cut:  # NCCL would wait for ever
            work.end("Connection reset by peer")

    def hang_up(self):
        """A member has died or left. Transfers that all had started may still end well."""
        self.broken = True
        for key, parts in self.transfers.items():
            if len(parts) < (2 if isinstance(key, tuple) else len(self.members)):
                for work, _, _ in parts.values():
                    self.world.scheduler.after(self.world.latency(), partial(self._fail, work))


class SimulatedTransport(Transport):
    """It is its own process group. Each worker has a node to itself, and shares no memory."""

    def __init__(self, world, worker, name, rank, size):
        super().__init__(rank, size)
        self.world, self.worker, self.rank, self.size = world, worker, rank, size
        self.node = worker.name
        self.cut = False  # its transfers fail from now on, though it lives
        self.group = world.groups.setdefault(name, Group(world))
        self.group.members[rank] = self
        self._started = Counter()
        worker.transports.append(self)

    def connect(self, exchange, host, gpu, timeout, all_to_all=False):
        scheduler = self.world.scheduler
        self.world.point(self.worker, "connects")
        addresses, deadline = exchange({str(self.rank): b""}), scheduler.now + timeout
        pause = 0.02
        while len(addresses) < self.size - 1 or not self._reaches_all():
            scheduler.sleep(pause := min(2 * pause, 0.5))
            self._check()
            if scheduler.now > deadline:
                raise Interrupted("could not connect")
            addresses |= exchange({})
        self._gloo = self

    def _reaches_all(self):
        return self.world.connected([member.worker for member in self.group.members.values()])

    def wait(self, pending):
        if self.worker.blocks:
            self.world.scheduler.wait()
        super().wait(pending)

    def _take_down(self):
        super()._take_down()
        self.group.hang_up()

    def _collective(self, kind, data, output, compute):
        self._started["all"] += 1
        return self.group.start(self, self._started["all"], kind, data, output, compute, self.size)

    def allreduce(self, tensors):
        (it,) = tensors
        kind = "all-reduce", it.shape, it.dtype
        return self._collective(kind, it.clone(), it, lambda inputs: sum(inputs.values()))

    def _allgather_base(self, everyone, mine):
        kind = "all-gather", mine.shape, mine.dtype
        return self._collective(kind, mine.clone(), everyone, lambda it: torch.cat([*it.values()]))

    def alltoall_base(self, into, out, gets, gives, options):
        def compute(inputs):
            return torch.cat([pieces[self.rank] for pieces in inputs.values()])

        return self._collective(("all-to-all",), out.clone().split(gives), into, compute)

    def broadcast(self, tensor, source):
        kind, output = ("broadcast", source, tensor.shape), None if source == self.rank else tensor
        return self._collective(kind, tensor.clone(), output, lambda inputs: inputs[source])

    def _pair(self, tensor, source, target):
        self._started[source, target] += 1
        key, kind = (source, target, self._started[source, target]), ("send", tensor.nbytes)
        output = tensor if target == self.rank else None
        return self.group.start(self, key, kind, tensor.clone(), output, lambda it: it[source], 2)

    def send(self, tensors, target, tag):
        return self._pair(tensors[0], self.rank, target)

    def recv(self, tensors, source, tag):
        return self._pair(tensors[0], source, self.rank)
