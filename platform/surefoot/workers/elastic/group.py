"""A worker group whose members come and go, and in which each round still happens exactly once.

A round's large data moves first. Then all workers gather each other's messages, and none returns
before that. So if anyone has returned, everyone holds the data, and a worker whose gather failed
needs only the messages, which it gets on regrouping. If nobody has, all do the round again.
"""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

import torch

from surefoot.checkpoints.codec import pack, unpack
from surefoot.protocol import messages as m
from surefoot.protocol.reports import Launch
from surefoot.training.comm.balance import Balance, Timing
from surefoot.training.comm.group import Result, WorkerGroup
from surefoot.training.comm.rounds import Body, Call, RoundMessage, Withdrawn, stream_differs
from surefoot.training.comm.transport import Pending
from surefoot.training.data.seeding import derive
from surefoot.training.devices import CPU
from surefoot.training.errors import Interrupted, TrainingError
from surefoot.training.progress import Progress
from surefoot.workers.elastic import round_codec
from surefoot.workers.elastic.flatten import flatten
from surefoot.workers.elastic.network import Network, broadcast_bytes, gather_bytes, share_memory
from surefoot.workers.elastic.round_codec import Envelope, Requests

_STATELESS = -1  # in place of a count of rounds


@dataclass(frozen=True)
class _Members:
    """What the members of a new generation have told each other."""

    rounds: list[int]  # that each has committed
    all_parked: bool
    missed: list[bytes] | None  # the messages of this worker's round, if a peer has committed it


class ElasticGroup(WorkerGroup):
    can_grow = True

    def __init__(self, progress: Progress, network: Network, launch: Launch, founder: bool) -> None:
        super().__init__(progress)
        spec = launch.spec
        self.compress = spec.compress is not None
        self.worker = network.channel.worker
        self.rounds = 0 if founder else _STATELESS
        self.requests = Requests()  # of all members, since whoever acts on them last reset this
        self.own_requests: Callable[[], Requests] = Requests
        self._network = network
        self._channel = network.channel
        self.device = network.gpu or CPU
        self.members = ()
        self._working = False  # in a round, or as the members change
        self._connected = False
        self._left_mid_round = False  # by an exception
        self._balancing = spec.balance and not spec.sync.periodic
        self._interleaved = spec.shard is not None and spec.shard.level == "full"
        self._script_seconds = 0.0
        self._last_messages: list[bytes] = []
        self._gpu_parts: torch.Tensor | None = None  # of this round's messages, a row for each
        self._unconfirmed: tuple[Call, tuple[torch.Tensor, Pending] | None] | None = None
        self._switching = threading.Lock()
        self._channel.handlers[m.Regroup] = self._abort_if_outdated
        self._channel.handlers[m.CheckLinks] = self._check_links

    @property
    def outdated(self) -> bool:
        return self._channel.generation(m.Regroup) > self.generation

    def raise_if_outdated(self) -> None:
        if self.outdated:
            raise Interrupted("a new generation has begun")

    def run_round(
        self, call: Call, work: Callable[[], RoundMessage[Body]]
    ) -> list[RoundMessage[Body]]:
        messages = self.run_round_unless(lambda: False, call, work)
        assert messages is not None
        return messages

    def run_round_unless(
        self, call_off: Callable[[], bool], call: Call, work: Callable[[], RoundMessage[Body]]
    ) -> list[RoundMessage[Body]] | None:
        """`call_off` is asked before each try, when nobody can have committed the round."""
        if self._left_mid_round and call.tentative:
            raise Withdrawn
        self._leave_unfinished_round()
        own: Envelope[Body] | None = None
        while True:
            try:
                if self.outdated or not self._connected:
                    missed = self._regroup(parked=False).missed
                    if missed is not None:
                        assert own is not None
                        return [it.message for it in self._commit(missed, type(own.message.body))]
                if call_off():
                    return None
                self._begin_round(call)
                with self._at_work():
                    own = self._seal(work())
                if self.size == 1:
                    return [it.message for it in self._count([own], [])]
                self.confirm_call()
                envelopes = self._commit(self._exchange(own), type(own.message.body), own)
                if timings := [it.timing for it in envelopes if it.timing]:
                    self.balance.observe(timings)
                return [it.message for it in envelopes]
            except Interrupted as cause:
                self._disconnect(cause)
            except Exception as error:
                self._left_mid_round = self.size > 1 and not isinstance(error, Withdrawn)
                raise

    def _leave_unfinished_round(self) -> None:
        if self._left_mid_round:  # the script has caught the exception, and goes on
            self._left_mid_round = False
            self._disconnect(Interrupted("an exception ended a round early"))

    @contextmanager
    def _at_work(self) -> Iterator[None]:
        self._working = True
        try:
            yield
        finally:
            self._working = False

    def while_served(self, work: Callable[[], Result]) -> Result:
        if self._working and self.size > 1 and self._unconfirmed is None:
            raise TrainingError(
                "A sharded tensor is read while the workers are in the middle of a transfer, as "
                "by a state_dict that computes its tensors from others. Track an object whose "
                "state_dict gives its own tensors, or remove shard from the spec."
            )
        if self._working:
            return work()
        self._leave_unfinished_round()
        while True:
            try:
                if self.outdated or not self._connected:
                    self._regroup(parked=False)  # no round can have ended without this worker
                return work()
            except Interrupted as cause:
                self._disconnect(cause)

    def report_lost(self, why: str) -> NoReturn:
        with self.doing("waiting"):
            self._channel.send(m.Stateless(self.generation, why))
            self._channel.wait(lambda: self.outdated)
        raise Interrupted("a new generation has begun")

    def change_members(
        self, park: Callable[[], None], hand_over: Callable[[int, list[int]], None]
    ) -> None:
        """The round at a step boundary in which workers join and leave.

        `park` returns once the group is outdated. `hand_over` is given the rank of a member that
        holds the state and the ranks of those that lack it, who hold it once that has returned.
        """
        while True:
            try:
                if self._connected and not self.outdated:
                    with self._at_work():
                        park()
                members = self._regroup(parked=True)
                if members.missed is None and not members.all_parked:
                    continue  # a peer had a round to catch up on, and is on its way here
                if members.missed is None:
                    rounds = members.rounds
                    joiners = [rank for rank, n in enumerate(rounds) if n == _STATELESS]
                    with self._at_work():
                        hand_over(rounds.index(max(rounds)), joiners)
                    self.rounds = max(rounds)
                    self.gather_bytes(b"")
                self._count([], [])
                self.requests = Requests()
                return
            except Interrupted as cause:
                self._disconnect(cause)

    def _begin_round(self, call: Call) -> None:
        """Start to compare calls, while the work goes on: unlike transfers must never meet.

        CPU workers on one node have no delay to hide, and compare when their work is done. One that
        loses a neighbour then learns so before anybody has touched its sum, and can keep that.
        So do those of a sharded job, who may need each other's shards before that.
        """
        self._computed = None
        if self.size > 1:
            later = self.serve is not None or (self.shares_memory and self.device == CPU)
            self._unconfirmed = call, None if later else self._gather_hashes(call)

    def _gather_hashes(self, call: Call) -> tuple[torch.Tensor, Pending]:
        mine = torch.tensor([derive(self.rounds, call.what, call.stream) >> 1], device=CPU)
        everyone = mine.new_empty(self.size)
        return everyone, self.transport.all_gather(everyone, mine)

    def confirm_call(self, more_to_serve: bool = False) -> None:
        if self._unconfirmed is None:
            return
        (call, started), self._unconfirmed = self._unconfirmed, None
        while True:
            if self.serve is not None:
                self.serve()
            hashes, pending = started or self._gather_hashes(call)
            with self.doing("waiting"):
                self.transport.wait(pending)
            if len(set(hashes.tolist())) == 1:
                self._unconfirmed = (call, None) if more_to_serve and self.serve else None
                return
            calls = [
                Call(**json.loads(it)) for it in self.gather_bytes(json.dumps(vars(call)).encode())
            ]
            if not (most := max(theirs.tentative for theirs in calls)):
                raise TrainingError(_disagreement(self.members, calls))
            if call.tentative == most:
                raise Withdrawn
            started = None

    def broadcast(self, data: bytes | None) -> bytes:
        if self.size == 1:
            return super().broadcast(data)
        with self.doing("waiting"):
            return broadcast_bytes(self.transport, 0, data)

    def gather_bytes(self, data: bytes) -> list[bytes]:
        if self.size == 1:
            return [data]
        with self.doing("waiting"):
            return gather_bytes(self.transport, self.size, data)

    def _seal(self, message: RoundMessage[Body]) -> Envelope[Body]:
        park = self._channel.generation(m.Park) == self.generation
        in_script = round(self._progress.spent("script") - self._script_seconds, 6)
        timing = self._computed and Timing(in_script, *self._computed)
        return Envelope(message, self.own_requests()._replace(park=park), timing)

    def _exchange(self, own: Envelope[Body]) -> list[bytes]:
        """Everyone's message. Whoever returns knows that all hold their tensors on the GPU too."""
        data, on_gpu = round_codec.encode(own)
        encoded, self._gpu_parts = self.gather_bytes(data), None
        if width := max(map(round_codec.bytes_on_gpu, encoded)):
            mine = flatten(on_gpu, self.device, width)
            self._gpu_parts = mine.new_empty(self.size, width)
            self.wait([self.transport.all_gather(self._gpu_parts.flatten(), mine)])
            self.gather_bytes(b"")
        return encoded

    def _commit(
        self, encoded: list[bytes], body_type: type[Body], own: Envelope[Body] | None = None
    ) -> list[Envelope[Body]]:
        parts, self._gpu_parts = self._gpu_parts, None

        def decode(rank: int, data: bytes) -> Envelope[Body]:
            part = parts[rank] if parts is not None and round_codec.bytes_on_gpu(data) else None
            own_tensors = own.message.tensors if own and rank == self.rank else None
            return round_codec.decode(data, part, self.device, body_type, own_tensors)

        return self._count([decode(*it) for it in enumerate(encoded)], encoded)

    def _count(self, envelopes: list[Envelope[Body]], encoded: list[bytes]) -> list[Envelope[Body]]:
        self._progress.rounds = self.rounds = self.rounds + 1
        self._last_messages, self._script_seconds = encoded, self._progress.spent("script")
        for requests in {envelope.requests for envelope in envelopes}:
            self.requests = self.requests.merged(requests)
        return envelopes

    def _disconnect(self, cause: Interrupted) -> None:
        self._connected, self._unconfirmed = False, None
        if not self.outdated:
            self._channel.send(m.Broken(self.generation, str(cause)))
        if len(self.members) > 1:
            with self.doing("communication"):
                self.transport.abort()

    def _abort_if_outdated(self, _: m.Regroup) -> None:
        with self._switching:
            if self.outdated and len(self.members) > 1:
                # On a thread, so that the channel stays alive even if this blocks.
                threading.Thread(target=self.transport.abort, daemon=True).start()

    def _check_links(self, order: m.CheckLinks) -> None:
        """A member whose transfer does not end with its abort is the worst one to keep."""

        def blocked() -> bool:
            return self._connected and self._progress.activity in ("waiting", "communication")

        if len(self.members) > 1 and order.number >= 0:
            threading.Thread(target=self.transport.abort, daemon=True).start()
        check = self._network.check_links
        threading.Thread(target=check, args=[order, blocked], daemon=True).start()

    def _regroup(self, parked: bool) -> _Members:
        """For a start, a resize and a failure alike: connect, see who is ahead, catch up."""
        channel = self._channel
        with self.doing("waiting"):
            channel.wait(lambda: self.outdated)
            name = self._enter_generation()
            channel.send(m.Arrived(self.generation))
            rows = [(self.rounds, parked)]
            if self.size > 1:
                channel.wait(
                    lambda: self.outdated or channel.generation(m.Connect) == self.generation
                )
                self.raise_if_outdated()
                self._network.connect(self.transport, name, self.members, nccl=True)
                self.shares_memory = share_memory(self.transport, self.rank, self.size)
                rows = [json.loads(row) for row in self.gather_bytes(json.dumps(rows[0]).encode())]
            rounds = [count for count, _ in rows]
            if max(rounds) == _STATELESS:
                self.report_lost("")
            return _Members(rounds, all(there for _, there in rows), self._catch_up(rounds))

    def _enter_generation(self) -> str:
        """Leave the old transport for a new one that is not yet connected, and return its name."""
        channel, network = self._channel, self._network
        old = self.transport if len(self.members) > 1 else None
        self._abort_if_outdated(channel.latest(m.Regroup))  # the channel's call may come too late
        with self._switching:
            order: m.Regroup = channel.latest(m.Regroup)
            name = f"generation{order.generation}"
            self.generation = self._progress.generation = order.generation
            self.rank, self.size = order.members.index(channel.worker), len(order.members)
            if self.size > 1:
                self.transport = network.new_transport(name, self.rank, self.size)
            self.members, self._connected, self._unconfirmed = order.members, True, None
            self.balance = Balance(self.size, self._balancing, self._interleaved)
            self.shares_memory, self.leaving = False, channel.worker in order.leaving
        if old is not None:  # the GPU may have no room for two sets of buckets
            old.wait_for_gpu_memory(network.timeout / 2)
        return name

    def _catch_up(self, rounds: list[int]) -> list[bytes] | None:
        ahead = max(rounds)
        if all(count in (ahead, _STATELESS) for count in rounds):
            return None
        assert all(count >= ahead - 1 for count in rounds), rounds
        source = rounds.index(ahead)
        mine = pack(self._last_messages, "the messages") if self.rank == source else None
        messages = broadcast_bytes(self.transport, source, mine)
        return unpack(messages) if self.rounds < ahead else None


def _disagreement(members: tuple[str, ...], calls: list[Call]) -> str:
    if len({call.what for call in calls}) == 1:
        return stream_differs(calls[0].stream[0])
    places: dict[str, str] = {}
    for member, call in zip(members, calls, strict=True):
        where = f" at {call.line}" if call.line else ""
        places.setdefault(call.what, f"{member} reached {call.what}{where}")
    return (
        f"Workers disagree about the next call: {', but '.join(places.values())}. Every worker "
        "must make the same calls on the same data; keep them out of `if run.is_leader`."
    )
