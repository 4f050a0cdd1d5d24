"""How workers that do not meet in every step come to one boundary, for a drain or a resize."""

from contextlib import suppress
from dataclasses import dataclass

from surefoot.protocol import messages as m
from surefoot.training.comm.rounds import Call, RoundMessage, RunRound, Withdrawn
from surefoot.workers.supervisor_channel import SupervisorChannel


@dataclass
class _Step:
    step: int


class PeriodicParking:
    """Between two synchronisations workers are at different steps. To park, they choose one."""

    def __init__(self, channel: SupervisorChannel, run_round: RunRound) -> None:
        self._channel, self._run_round = channel, run_round
        self._chosen: int | None = None

    def is_behind(self, step: int, parking: bool) -> bool:
        """If so, the requests of the last round are for a later boundary than this one."""
        channel = self._channel
        asked = channel.generation(m.Park) == channel.generation(m.Regroup)
        if asked and not parking and self._chosen is None:
            call = Call("the choice of a step to park at", tentative=4)
            with suppress(Withdrawn):  # another worker waits in a round that is still to come here
                messages = self._run_round(call, lambda: RoundMessage(_Step(step)))
                self._chosen = max(message.body.step for message in messages)
        if self._chosen is not None and step >= self._chosen:
            self._chosen = None
        return self._chosen is not None
