"""Leading: the first member sends the metrics, owns the output files and takes the checkpoints.

Any member can take that over. Even the script's own `if run.is_leader:` block survives its leader:
the others wait at that line until the leader's next round, and if it dies one of them runs it.
"""

import time
from collections import deque
from contextlib import suppress
from typing import Any

from surefoot import media
from surefoot.protocol.reports import MediaItem, MetricPoint
from surefoot.training.comm.rounds import Call, Withdrawn
from surefoot.training.state.training_state import TrainingState
from surefoot.workers.elastic.group import ElasticGroup
from surefoot.workers.elastic.leaders_variables import LeadersVariables
from surefoot.workers.elastic.output_files import OutputFiles
from surefoot.workers.supervisor_channel import SupervisorChannel


class Leader:
    """Every worker has one. `leading` says whether it is this worker's turn."""

    def __init__(
        self,
        group: ElasticGroup,
        channel: SupervisorChannel,
        files: OutputFiles,
        state: TrainingState,
    ) -> None:
        self.leading = False
        self._group = group
        self._channel = channel
        self._files = files
        self._state = state
        self._changes: LeadersVariables | None = None  # in the block that has begun
        # Kept until the leader has delivered its own, as it may die first.
        self._unsent: deque[MetricPoint | MediaItem] = deque(maxlen=100_000)
        self._answer: bool | None = None  # to `run.is_leader`, until the next round
        self._awaited_at: Call | None = None  # where the others wait for this worker
        self._warned = False
        self._block_ended = -1  # the count of rounds after the last block's

    @property
    def apart(self) -> bool:
        """The leader is ahead of the others in the script, or will be until the next round."""
        waited_for = self._awaited_at is not None and self._group.size > 1
        return waited_for or self._block_ended == self._group.rounds

    @property
    def following_a_block(self) -> bool:
        return self._answer is False and self._changes is not None

    def take_over(self) -> None:
        if not self.leading:
            self.leading = True
            self._channel.record(*self._unsent)
            self._unsent.clear()
            self._files.take_over()

    def take_over_if_first(self) -> None:
        if self._group.rank == 0:
            self.take_over()

    def log(self, values: dict[str, float], step: int, own: bool = False) -> None:
        """A step that is this worker's `own` is one that no other runs."""
        now = time.time()
        self._send([MetricPoint(now, name, step, value) for name, value in values.items()], own)

    def log_media(self, values: dict[str, Any], step: int, own: bool = False) -> None:
        now = time.time()
        self._send(
            [MediaItem(now, name, step, *media.encode(it)) for name, it in values.items()], own
        )

    def warn_of_leased_steps(self, line: str) -> None:
        if self.leading and not self._warned:
            self._warned = True
            text = (
                f"run.is_leader at {line} is inside a loop, and with an asynchronous sync the "
                "leader runs only some of the steps. What must not be skipped, such as saving the "
                "model, belongs between loops."
            )
            self._channel.event("warning", text)

    def _send(self, records: list[MetricPoint | MediaItem], own: bool) -> None:
        if self.leading or own:
            self._channel.record(*records)
        else:
            self._unsent.extend(records)

    def forget_metrics(self, before_step: int) -> None:
        while self._unsent and self._unsent[0].step < before_step:
            self._unsent.popleft()

    def begin_block(self, line: str, in_step: bool) -> bool:
        """`run.is_leader`. The others return False only once they have the block's files."""
        if self._answer is not None:
            return self._answer
        # In a step, a script may ask on some workers only, as when it prints every few seconds.
        group, call = self._group, Call("run.is_leader", line, tentative=2 if in_step else 0)
        changes = LeadersVariables(self._state, group, line) if group.size > 1 else None
        try:
            message = self._files.sync(call, block=True, unless=lambda: group.rank == 0)
        except Withdrawn:
            self._answer = self.leading
            return self._answer
        self._answer, self._changes = message is None, changes
        if message is None:
            self.take_over()
            if changes is not None:
                changes.lead()
            self._awaited_at = None if in_step and group.size == 1 else call
            return True
        assert changes is not None
        self._block_ended = group.rounds
        changes.receive(message.tensors, in_step)
        if not in_step or changes.opens_files:
            self._files.restore()
        return False

    def close_block(self) -> None:
        """The script's part of it is over. This waits for nobody."""
        if self._changes is not None:
            self._changes.close(leading=bool(self._answer))

    def end_block(self) -> None:
        """Comes before every other round, and at each step's end."""
        self.close_block()
        call, changes = self._awaited_at, self._changes
        self._awaited_at = self._answer = self._changes = None
        with suppress(Withdrawn):
            if call is not None:
                self._files.sync(call, block=True, attached=changes and changes.message)
                self._block_ended = self._group.rounds
            if changes is not None:
                changes.send_large()
