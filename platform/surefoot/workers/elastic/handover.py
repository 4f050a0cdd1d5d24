"""The step boundary at which workers join and leave, or all stop with a checkpoint."""

from dataclasses import dataclass

from surefoot.checkpoints.codec import Spares
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.protocol import messages as m
from surefoot.training.strategies.base import Strategy
from surefoot.workers.elastic.checkpointer import Checkpointer
from surefoot.workers.elastic.group import ElasticGroup
from surefoot.workers.elastic.known_tensors import KnownTensors
from surefoot.workers.elastic.leader import Leader
from surefoot.workers.elastic.output_files import OutputFiles
from surefoot.workers.elastic.spot_checks import SpotChecks
from surefoot.workers.elastic.state_transfer import StateTransfer
from surefoot.workers.supervisor_channel import SupervisorChannel


class _Leaving(Exception):
    """The job has stopped with a checkpoint, whose spot check this worker is still to take."""


@dataclass
class Handover:
    group: ElasticGroup
    channel: SupervisorChannel
    strategy: Strategy
    files: OutputFiles
    leader: Leader
    checkpointer: Checkpointer
    spot_checks: SpotChecks
    _received: Snapshot | None = None
    _spares: Spares | None = None

    def __post_init__(self) -> None:
        self._known = KnownTensors(self.strategy.state)

    def prepare(self) -> None:
        """What a joiner can do while the others still train."""
        self._known.prepare()
        self._spares = self._spares or self._known.reserve()

    def run(self) -> Snapshot | None:
        """Returns the job's state to a joiner. One that leaves returns only for a spot check."""
        try:
            self.group.change_members(self._park, self._hand_over)
        except _Leaving:
            self.spot_checks.leave()
        self.spot_checks.due = True
        received, self._received, self._spares = self._received, None, None
        return received

    def _park(self) -> None:
        group, channel = self.group, self.channel
        with group.doing("parked"):
            channel.send(m.Parked(group.generation, self.strategy.state.position.step))
            channel.wait(lambda: group.outdated or channel.generation(m.Save) == group.generation)
            if not group.outdated:
                order: m.Save = channel.latest(m.Save)
                self.leader.take_over()
                checkpointer, checks = self.checkpointer, self.spot_checks
                if name := checkpointer.save(
                    checkpointer.capture(), order.reason, order.generation
                ):
                    checks.owe(name)
                checks.owed_on_leaving = (
                    checks.owed is not None and self.strategy.state.position.data is not None
                )
                channel.wait(
                    lambda: group.outdated or (checks.owed_on_leaving and channel.latest(m.Leave))
                )
                if not group.outdated:
                    raise _Leaving
                checks.owed_on_leaving = False

    def _hand_over(self, source: int, joiners: list[int]) -> None:
        group, chain = self.group, [source, *joiners]
        self.files.hand_over(source)  # first, so that whoever has the state has its files
        if group.rank not in chain:
            return
        place = chain.index(group.rank)
        before, _, after = [None, *chain, None][place : place + 3]
        device = self.strategy.state.device
        transfer = StateTransfer(group.transport, before, after, device, group.tick)
        if before is None:
            # A joiner that got the state in an earlier try has not loaded it yet.
            snapshot = self._received or self.strategy.export_state(copy=False)
            with group.doing("communication"):
                transfer.send(snapshot, {} if self._received else self._known.label(snapshot))
        else:
            with group.doing("communication"):
                self._received = transfer.receive(self._known.find, self._spares or Spares())
