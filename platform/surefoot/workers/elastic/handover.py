"""The step boundary at which workers join and leave, or all stop with a checkpoint."""

from dataclasses import dataclass

from surefoot.checkpoints.codec import Spares
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.protocol import messages as m
from surefoot.text import size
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
        self._holding: m.Holding | None = None

    def report_holding(self) -> bool:
        """Returns whether the job must have more workers before it trains."""
        holding = self.strategy.holding()
        if holding is not None and holding != self._holding:
            self._holding = holding
            self.channel.send(holding)
        return holding is not None and not holding.placed

    def prepare(self) -> None:
        """What a joiner can do while the others still train."""
        self._known.prepare()
        if self.strategy.config.shard is None:
            self._spares = self._spares or self._known.reserve()

    def run(self) -> Snapshot | None:
        """Returns the job's state to a joiner. One that leaves returns only for a spot check."""
        try:
            self.group.change_members(self._park, self._hand_over)
        except _Leaving:
            self.spot_checks.leave()
        else:
            if (moved := self.strategy.commit_moves()) and self.group.rank == 0:
                text = f"Shards of {size(moved)} have moved to their new holders."
                self.channel.event("shards_moved", text, bytes=moved)
            self.report_holding()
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
                checks = self.spot_checks
                if name := self.checkpointer.save_as_ordered(order):
                    checks.owe(name)
                holding = self.strategy.holding()
                needed = checks.owed is not None or (holding is not None and holding.placed)
                checks.owed_on_leaving = needed and self.strategy.state.position.data is not None
                channel.wait(
                    lambda: group.outdated or (checks.owed_on_leaving and channel.latest(m.Leave))
                )
                if not group.outdated:
                    raise _Leaving
                checks.owed_on_leaving = False

    def _hand_over(self, source: int, joiners: list[int]) -> None:
        if joiners:
            self._pass_state(source, joiners)
        self.strategy.start_moves()

    def _pass_state(self, source: int, joiners: list[int]) -> None:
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
            snapshot = self._received or self.strategy.export_for_joiners()
            with group.doing("communication"):
                transfer.send(snapshot, {} if self._received else self._known.label(snapshot))
        else:
            with group.doing("communication"):
                self._received = transfer.receive(self._known.find, self._spares or Spares())
            self.strategy.receive(self._received)
