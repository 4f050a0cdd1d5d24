"""A script's run on a worker: what happens at each of the library's hooks, and in which order."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass

from surefoot.checkpoints.snapshot import Snapshot
from surefoot.protocol import messages as m
from surefoot.protocol.reports import Launch
from surefoot.storage import Storage
from surefoot.training.batch_scaling import BatchScaling
from surefoot.training.comm.rounds import Body, Call, RoundMessage, no_work
from surefoot.training.config import Config
from surefoot.training.data.batching import Batch, Source
from surefoot.training.progress import Progress
from surefoot.training.session import Session
from surefoot.training.state import guards
from surefoot.workers.elastic.checkpointer import Checkpointer
from surefoot.workers.elastic.group import ElasticGroup
from surefoot.workers.elastic.handover import Handover
from surefoot.workers.elastic.joining import Joining
from surefoot.workers.elastic.leader import Leader
from surefoot.workers.elastic.output_files import OutputFiles
from surefoot.workers.elastic.replay import Replay
from surefoot.workers.elastic.round_codec import Requests
from surefoot.workers.elastic.stamps import stamper
from surefoot.workers.elastic.throughput import ThroughputMeter
from surefoot.workers.elastic.time_budget import TimeBudget
from surefoot.workers.elastic.tracing import trace
from surefoot.workers.supervisor_channel import SupervisorChannel


@dataclass
class _Fingerprints:
    weights: list[int]


@dataclass(frozen=True)
class _LoopEnd:
    """As it was before the code after the loop could change anything."""

    line: str
    fingerprints: list[int]
    snapshot: Snapshot | None
    captured: bool  # this worker led, and so has tried to take that snapshot


class WorkerSession(Session):
    group: ElasticGroup

    def __init__(
        self,
        launch: Launch,
        config: Config,
        group: ElasticGroup,
        progress: Progress,
        channel: SupervisorChannel,
    ) -> None:
        super().__init__(config, group, progress)
        job = Storage(launch.storage_url).job(launch.job_id)
        strategy, stamp = self.strategy, stamper(launch.attempt, channel)
        self.files = files = OutputFiles(config.output_dir, job, group, channel, stamp)
        self.leader = Leader(group, channel, files)
        self.checkpointer = Checkpointer(
            launch.spec.checkpoint, strategy, files, job, channel, stamp
        )
        self._replay = Replay(channel, files)
        self._handover = Handover(group, channel, strategy, files, self.leader, self.checkpointer)
        self.joining = Joining(self._handover, self._replay)
        self.live = False  # this worker's state is the job's
        self.has_trained = False  # its script and data have proved to be the job's too
        self._breakpoints = launch.breakpoints
        self._channel = channel
        self._script_thread = os.getpid(), threading.current_thread()
        self._calls = 0
        self._line = ""  # of the call in progress
        self._in_evaluation = self._streaming = False
        self._loop_end: _LoopEnd | None = None
        self._rounds_at_boundary = 0
        self._files_changed, self._files_budget = False, TimeBudget()
        self._timed_generation = 0
        self._meter = ThroughputMeter(progress)
        group.own_requests = self._requests

    def _requests(self) -> Requests:
        if not self.leader.leading:
            return Requests()
        return Requests(
            checkpoint=self.checkpointer.due_by_clock(),
            sync_files=self._files_changed,
            forget_metrics_before=self._channel.delivered_step,
        )

    def run_round(
        self, call: Call, work: Callable[[], RoundMessage[Body]]
    ) -> list[RoundMessage[Body]]:
        self.has_trained = True
        self.leader.end_block()
        return super().run_round(call, work)

    def sync_files(self, call: Call) -> None:
        self.has_trained, self._files_changed = True, False
        self.leader.end_block()
        self.files.sync(call)
        self.leader.take_over_if_first()

    def close_loop(self) -> None:
        super().close_loop()
        self.leader.end_block()

    def begin_call(self, call: str, line: str, stream: Source | None = None) -> bytes | None:
        self.close_loop()
        number, self._calls = self._calls, self._calls + 1
        self._line, self._streaming = line, stream is not None
        self.state.position.call, self._in_evaluation = number, call == "evaluate"
        if not self.live:
            if (entry := self.joining.catch_up(number, stream)) is not None:
                return entry
            self.live, self._rounds_at_boundary = True, self.group.rounds
            self.progress.step = self.state.position.step
            self.leader.take_over_if_first()
            if number < len(self.state.journal):  # the state is that of this loop's end
                self._replay.announce(number, self.state.journal[number])
        return self.state.journal[number] if number < len(self.state.journal) else None

    def record(self, entry: bytes) -> None:
        self.state.journal.append(entry)
        # A loop also ends when its body raises, so its end is announced only after a round.
        if self._in_evaluation:
            self._announce_last_call()

    def _announce_last_call(self) -> None:
        if self.group.rank == 0:
            self._replay.announce(len(self.state.journal) - 1, self.state.journal[-1])

    def before_step(self, opening: Call | None) -> None:
        group, position = self.group, self.state.position
        self._begin_step(opening)
        if self.checkpointer.due(group.requests.checkpoint):
            with self.strategy.global_model():
                self.sync_files(Call("a checkpoint"))
                if self.leader.leading:
                    self.checkpointer.save(self.checkpointer.capture(), "periodic")
        else:
            self._sync_files_if_cheap()
        self.leader.forget_metrics(group.requests.forget_metrics_before)
        if self.leader.leading and self._streaming:
            self.progress.cursor = m.Cursor(position.call, position.epoch, position.offset)
        if group.requests.park or position.step in self._breakpoints:
            with self.strategy.global_model():
                self.sync_files(Call("a change of workers"))
                self._handover.run()
            self.leader.take_over_if_first()
        self._rounds_at_boundary, group.requests = group.rounds, Requests()

    def _begin_step(self, opening: Call | None) -> None:
        group, onward = self.group, Call("the next step", self._line)
        self.leader.end_block()
        if opening is not None:
            self.run_round(opening, no_work)
        elif group.size > 1 and guards.replica_check_due(self.state.position.step):
            self._compare_replicas(onward, guards.fingerprints(self.strategy.replicated_weights()))
        elif group.rounds == self._rounds_at_boundary:  # requests travel only in rounds
            self.run_round(onward, no_work)
        self.leader.take_over_if_first()

    def _sync_files_if_cheap(self) -> None:
        """For files that were not written under `run.is_leader`, or by a lone worker."""
        if self.group.requests.sync_files:
            with self._files_budget.spending():
                self.sync_files(Call("a copy of the output files"))
        elif self.leader.leading and not self._files_budget.delay:
            with self._files_budget.spending():
                self._files_changed = self.files.changed()
                if self._files_changed and self.group.size == 1:
                    self.sync_files(Call("a copy of the output files"))

    def _compare_replicas(self, call: Call, fingerprints: list[int]) -> None:
        messages = self.run_round(call, lambda: RoundMessage(_Fingerprints(fingerprints)))
        names = (name for name, _ in self.strategy.replicated_weights())
        replicas = (message.body.weights for message in messages)
        guards.compare_replicas(names, replicas, self.state.position.step)

    def after_step(self, batch: Batch, scaling: BatchScaling) -> None:
        group, position, self.has_trained = self.group, self.state.position, True
        if self._timed_generation != group.generation:  # the supervisor times recoveries
            self._timed_generation = group.generation
            self._channel.send(m.Stepped(group.generation, self.progress.step or 0))
            self._meter.restart()
        else:
            series = self._meter.add_step(sum(batch.sizes), group.size, scaling, position.noise)
            if series and self.leader.leading:
                self.leader.log(series, position.step - 1)
        if self.config.verifying and group.rank == 0:
            self._channel.send(m.Trace(position.step, trace(self.state)))

    def end_loop(self, line: str) -> None:
        first = self.group.rank == 0
        fingerprints = guards.fingerprints(self.strategy.replicated_weights())
        snapshot = self.checkpointer.capture() if first else None
        self._loop_end = _LoopEnd(line, fingerprints, snapshot, first)

    def after_loop(self) -> None:
        super().after_loop()
        if self._loop_end is None or not self._on_script_thread():
            return
        end, self._loop_end = self._loop_end, None
        self._compare_replicas(Call("the end of the loop", end.line), end.fingerprints)
        self.sync_files(Call("the loop's output files"))
        self._announce_last_call()
        if end.captured:
            self.checkpointer.save(end.snapshot, "end of a loop")
        if not self.leader.leading:
            self.files.restore()

    def _on_script_thread(self) -> bool:
        return (os.getpid(), threading.current_thread()) == self._script_thread

    def is_leader(self, line: str) -> bool:
        in_step = self.loop is not None
        may_wait = self.live and self._on_script_thread() and self.in_script()
        if not may_wait or self.in_round or (in_step and self.locks_held):
            return self.leader.leading
        self.after_loop()
        return self.leader.begin_block(line, in_step)

    def log(self, values: dict[str, float]) -> None:
        if self.live or self.leader.leading:
            self.leader.log(values, self.state.position.step)
