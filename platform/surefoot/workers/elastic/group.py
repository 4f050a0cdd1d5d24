"""A group whose members come and go, and in which each round still happens exactly once.

A round's large data moves first. Then all workers gather each other's notes, and none returns
before that. So if anyone has returned, everyone holds the data, and a worker whose gather failed
needs only the notes, which it gets on regrouping. If nobody has, all do the round again.
"""

import json
import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch

from surefoot.checkpoints.codec import pack, unpack
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.jobs.spec import JobSpec
from surefoot.protocol import messages as m
from surefoot.training.comm.balance import Balance
from surefoot.training.comm.group import Call, RoundMessage, Withdrawn, WorkerGroup
from surefoot.training.comm.transport import Pending
from surefoot.training.data.seeding import derive
from surefoot.training.devices import CPU
from surefoot.training.errors import Interrupted, TrainingError
from surefoot.training.evaluation import stream_differs
from surefoot.training.progress import Progress
from surefoot.workers.elastic import round_codec as note_codec
from surefoot.workers.elastic.flatten import flatten
from surefoot.workers.elastic.network import Network, broadcast_bytes, gather_bytes, share_memory
from surefoot.workers.elastic.state_transfer import StateTransfer

_STATELESS = -1


@dataclass(frozen=True)
class _Roll:
    """How the members of a new generation stand."""

    rounds: list[int]
    all_parked: bool
    missed: list[bytes] | None  # the notes of this worker's round, if a peer has finished it


class ElasticGroup(WorkerGroup):
    def __init__(
        self,
        progress: Progress,
        network: Network,
        spec: JobSpec,
        device: torch.device,
        founder: bool,
    ) -> None:
        super().__init__(progress)
        self.compress = spec.compress is not None
        self.generation = 0
        self.rounds = 0 if founder else _STATELESS
        self.park_agreed = False
        self._network = network
        self._channel = network.channel
        self._device = device
        self._members: tuple[str, ...] = ()
        self._working = False
        self._torn = False  # an exception took this worker out of the middle of a round
        self._balancing = spec.balance and not spec.sync.periodic
        self._script_seconds = 0.0
        self._last: list[bytes] = []
        self._gpu_parts: torch.Tensor | None = None  # of the notes in hand, a row for each
        self._opening: tuple[Call, tuple[torch.Tensor, Pending] | None] | None = None
        self._switching = threading.Lock()
        self._channel.handlers[m.Regroup] = self._abort_if_outdated

    @property
    def outdated(self) -> bool:
        return self._channel.generation(m.Regroup) > self.generation

    def check(self) -> None:
        if self.outdated:
            raise Interrupted("a new generation has begun")

    def run_round(
        self, call: Call, work: Callable[[], RoundMessage] = RoundMessage
    ) -> list[RoundMessage]:
        notes = self.run_round_unless(lambda: False, call, work)
        assert notes is not None
        return notes

    def run_round_unless(
        self,
        give_up: Callable[[], bool],
        call: Call,
        work: Callable[[], RoundMessage] = RoundMessage,
    ) -> list[RoundMessage] | None:
        """`give_up` is asked before each try, when nobody can have finished the round."""
        if self._torn and call.tentative:
            raise Withdrawn
        if self._torn:  # the script has caught it, and goes on
            self._torn = False
            self._break(Interrupted("an exception ended a round early"))
        while True:
            try:
                if self.outdated or not self._working:
                    missed = self._regroup(parked=False).missed
                    if missed is not None:
                        return self._finish(missed)
                if give_up():
                    return None
                self._open(call)
                note = work()
                note.facts["park"] = self._channel.generation(m.Park) == self.generation
                if self.size == 1:
                    return self._count([note], [])
                self.confirm()
                note.facts["before"] = round(
                    self.progress.spent("script") - self._script_seconds, 6
                )
                notes = self._finish(self._exchange(note), note)
                if "computed" in note.facts:
                    self.balance.observe([(n.facts["before"], *n.facts["computed"]) for n in notes])
                return notes
            except Interrupted as cause:
                self._break(cause)
            except Exception as error:
                self._torn = self.size > 1 and not isinstance(error, Withdrawn)
                raise

    def admit(
        self, step: int, capture: Callable[[], Snapshot], save: Callable[[m.Save], None]
    ) -> Snapshot | None:
        """The round at a step boundary in which members change. Returns a newcomer's state."""
        received = None
        while True:
            try:
                if self._working and not self.outdated:
                    self._park(step, save)
                roll = self._regroup(parked=True)
                if roll.missed is None and not roll.all_parked:
                    continue  # a peer had a round to catch up on, and is on its way here
                if roll.missed is None and self.size > 1:
                    if _STATELESS in roll.rounds:
                        received = self._transfer(roll.rounds, capture, received)
                    self._gather(b"")
                self._count([], [])
                self.park_agreed = False
                return received
            except Interrupted as cause:
                self._break(cause)

    def _park(self, step: int, save: Callable[[m.Save], None]) -> None:
        channel = self._channel
        with self.progress.doing("parked"):
            channel.send(m.Parked(self.generation, step))
            channel.wait(lambda: self.outdated or channel.generation(m.Save) == self.generation)
            if not self.outdated:
                save(channel.latest(m.Save))
                channel.wait(lambda: self.outdated)

    def _open(self, call: Call) -> None:
        """Start to compare calls, while the work goes on: unlike transfers must never meet.

        CPU workers on one node have no delay to hide, and compare when their work is done. One that
        loses a neighbour then learns so before anybody has touched its sum, and can keep that.
        """
        if self.size > 1:
            later = self.shares_memory and self._device == CPU
            self._opening = call, None if later else self._announce(call)

    def _announce(self, call: Call) -> tuple[torch.Tensor, Pending]:
        mine = torch.tensor([derive(self.rounds, call.what, call.stream) >> 1], device=CPU)
        everyone = mine.new_empty(self.size)
        return everyone, self.transport.all_gather(everyone, mine)

    def confirm(self) -> None:
        while self._opening is not None:
            (call, announced), self._opening = self._opening, None
            everyone, pending = announced or self._announce(call)
            with self.progress.doing("waiting"):
                self.transport.wait(pending)
            if len(set(everyone.tolist())) == 1:
                return
            said = self._gather(json.dumps(vars(call)).encode())
            calls = [Call(**json.loads(text)) for text in said]
            if call.tentative:
                raise Withdrawn
            if not any(theirs.tentative for theirs in calls):
                raise TrainingError(_disagreement(self._members, calls))
            self._open(call)

    def _gather(self, data: bytes) -> list[bytes]:
        with self.progress.doing("waiting"):
            return gather_bytes(self.transport, self.size, data)

    def _exchange(self, note: RoundMessage) -> list[bytes]:
        """Everyone's note. Whoever returns knows that all hold the notes' tensors on the GPU."""
        data, on_gpu = note_codec.encode(note)
        encoded, self._gpu_parts = self._gather(data), None
        if width := max(map(note_codec.bytes_on_gpu, encoded)):
            mine = flatten(on_gpu, self._device, width)
            self._gpu_parts = mine.new_empty(self.size, width)
            self.wait([self.transport.all_gather(self._gpu_parts.flatten(), mine)])
            self._gather(b"")
        return encoded

    def _finish(self, encoded: list[bytes], own: RoundMessage | None = None) -> list[RoundMessage]:
        parts, self._gpu_parts = self._gpu_parts, None
        notes = [
            note_codec.decode(
                data,
                parts[rank] if parts is not None and note_codec.bytes_on_gpu(data) else None,
                self._device,
                own if rank == self.rank else None,
            )
            for rank, data in enumerate(encoded)
        ]
        return self._count(notes, encoded)

    def _count(self, notes: list[RoundMessage], encoded: list[bytes]) -> list[RoundMessage]:
        self.rounds += 1
        self.progress.rounds = self.rounds
        self._last, self._script_seconds = encoded, self.progress.spent("script")
        self.park_agreed |= any(note.facts["park"] for note in notes)
        return notes

    def _break(self, cause: Interrupted) -> None:
        self._working, self._opening = False, None
        if not self.outdated:
            self._channel.send(m.Broken(self.generation, str(cause)))
        if len(self._members) > 1:
            with self.progress.doing("communication"):
                self.transport.abort()

    def _abort_if_outdated(self, _: m.Regroup) -> None:
        with self._switching:
            if self.outdated and len(self._members) > 1:
                # On a thread, so that the link stays alive even if this blocks.
                threading.Thread(target=self.transport.abort, daemon=True).start()

    def _regroup(self, parked: bool) -> _Roll:
        """For a start, a resize and a failure alike: connect, see who is ahead, catch up."""
        channel, network = self._channel, self._network
        with self.progress.doing("waiting"):
            channel.wait(lambda: self.outdated)
            old = self.transport if len(self._members) > 1 else None
            self._abort_if_outdated(
                channel.latest(m.Regroup)
            )  # the link's own call may come too late
            with self._switching:
                plan: m.Regroup = channel.latest(m.Regroup)
                name = f"generation{plan.generation}"
                self.generation = self.progress.generation = plan.generation
                self.rank, self.size = plan.members.index(channel.worker), len(plan.members)
                if self.size > 1:
                    self.transport = network.new_transport(name, self.rank, self.size)
                self._members, self._working, self._opening = plan.members, True, None
                self.balance, self.shares_memory = Balance(self.size, self._balancing), False
            if old is not None:  # the GPU may have no room for two sets of buckets
                old.wait_for_gpu_memory(network.timeout / 2)
            channel.send(m.Arrived(self.generation))
            rows = [(self.rounds, parked)]
            if self.size > 1:
                channel.wait(
                    lambda: self.outdated or channel.generation(m.Connect) == self.generation
                )
                self.check()
                network.connect(self.transport, name, plan.members, nccl=True)
                self.shares_memory = share_memory(self.transport, self.rank, self.size)
                rows = [json.loads(row) for row in self._gather(json.dumps(rows[0]).encode())]
            rounds = [count for count, _ in rows]
            if max(rounds) == _STATELESS:
                channel.send(m.Stateless(self.generation))
                channel.wait(lambda: self.outdated)
                self.check()
            return _Roll(rounds, all(there for _, there in rows), self._catch_up(rounds))

    def _catch_up(self, rounds: list[int]) -> list[bytes] | None:
        ahead = max(rounds)
        if all(count in (ahead, _STATELESS) for count in rounds):
            return None
        assert all(count >= ahead - 1 for count in rounds), rounds
        source = rounds.index(ahead)
        mine = pack(self._last, "notes") if self.rank == source else None
        notes = broadcast_bytes(self.transport, source, mine)
        return unpack(notes) if self.rounds < ahead else None

    def _transfer(
        self, rounds: list[int], capture: Callable[[], Snapshot], received: Snapshot | None
    ) -> Snapshot | None:
        """A newcomer that has `received` the state in an earlier try may now be its source."""
        chain = [rounds.index(max(rounds)), *(r for r, n in enumerate(rounds) if n == _STATELESS)]
        if self.rank not in chain:
            return received
        place = chain.index(self.rank)
        source, _, target = [None, *chain, None][place : place + 3]
        transfer = StateTransfer(self.transport, source, target, self._device, self.progress.tick)
        own = None if source is not None else received or capture()
        with self.progress.doing("communication"):
            if own is None:
                received = transfer.receive()
            else:
                transfer.send(own)
        self.rounds = max(rounds)
        return received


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
