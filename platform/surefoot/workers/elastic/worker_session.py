"""A script's run on a worker: what happens at each of the library's hooks, and in which order."""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from surefoot.checkpoints.codec import unpack
from surefoot.protocol import messages as m
from surefoot.protocol.reports import Launch
from surefoot.storage import Storage
from surefoot.training.batch_scaling import BatchScaling
from surefoot.training.comm.rounds import Body, Call, RoundMessage, no_work
from surefoot.training.config import Config
from surefoot.training.data.batching import Batch, Source
from surefoot.training.gradients.request import BackwardRequest
from surefoot.training.nested import fingerprints
from surefoot.training.once import Once
from surefoot.training.progress import Progress
from surefoot.training.session import OpenLoop, Session
from surefoot.training.state import guards
from surefoot.training.state.journal import Recorded
from surefoot.training.strategies.asynchronous import Asynchronous
from surefoot.training.strategies.sharded import Sharded
from surefoot.training.variables.script_variables import Watch
from surefoot.workers.centre.client import CentreClient
from surefoot.workers.elastic.advice import MicroBatchAdvice
from surefoot.workers.elastic.checkpoint_writer import CheckpointWriter
from surefoot.workers.elastic.checkpointer import Checkpointer
from surefoot.workers.elastic.group import ElasticGroup
from surefoot.workers.elastic.handover import Handover
from surefoot.workers.elastic.joining import Joining
from surefoot.workers.elastic.leader import Leader
from surefoot.workers.elastic.output_files import OutputFiles
from surefoot.workers.elastic.periodic_parking import PeriodicParking
from surefoot.workers.elastic.profiles import Profiles
from surefoot.workers.elastic.replay import Replay
from surefoot.workers.elastic.round_codec import Requests
from surefoot.workers.elastic.sharded_checkpointer import ShardedCheckpointer
from surefoot.workers.elastic.spot_checks import SpotChecks
from surefoot.workers.elastic.stamps import stamper
from surefoot.workers.elastic.throughput import ThroughputMeter
from surefoot.workers.elastic.tracing import Tracing
from surefoot.workers.supervisor_channel import SupervisorChannel
from surefoot.workers.time_budget import TimeBudget

_CURSOR_BYTES = 256 << 10


@dataclass
class _Fingerprints:
    weights: list[int]


@dataclass(frozen=True)
class _LoopEnd:
    """As it was before the code after the loop could change anything."""

    line: str
    fingerprints: list[int]
    save: Callable[[], str | None]  # the checkpoint that was taken then
    data: Watch | None  # if this worker led


class WorkerSession(Session):
    group: ElasticGroup

    def __init__(
        self,
        launch: Launch,
        config: Config,
        group: ElasticGroup,
        progress: Progress,
        channel: SupervisorChannel,
        working: Path,
    ) -> None:
        super().__init__(config, group, progress)
        job = Storage(launch.storage_url).job(launch.job_id)
        strategy, stamp = self.strategy, stamper(launch.attempt, channel)
        self.state.variables.folder = str(working.parent)
        self.files = files = OutputFiles(config.output_dir, working, job, group, channel, stamp)
        # Such a script resumes from what it finds there, which a replay must not.
        files.outputs_appear_in_time = launch.spec.kind == "trainer"
        self.leader = Leader(group, channel, files, self.state)
        parts = files, self.leader, CheckpointWriter(job, channel, files.publisher), channel, stamp
        self.checkpointer = checkpointer = (
            ShardedCheckpointer(launch.spec.checkpoint, strategy, *parts)
            if isinstance(strategy, Sharded)
            else Checkpointer(launch.spec.checkpoint, strategy, *parts)
        )
        self.spot_checks = checks = SpotChecks(self, checkpointer.writer.save_spot_check)
        self._replay = Replay(channel, files, job, config.shard is not None)
        self._handover = Handover(
            group, channel, strategy, files, self.leader, checkpointer, checks
        )
        self.joining = Joining(self._handover, self._replay, self.journal)
        self.tracing = Tracing(self.state, channel) if config.verifying else None
        self.loop_end_weights: list[int] | None = None  # their fingerprints, of the last loop
        self._alone = False  # the founder makes this call before it has the job's state
        self.live = False  # this worker's state is the job's
        self.has_trained = False  # its script and data have proved to be the job's too
        self._breakpoints = launch.breakpoints
        self._channel = channel
        self._script_thread = os.getpid(), threading.current_thread()
        self._calls = 0
        self._line = ""  # of the call in progress
        self._streaming = False
        self._loop_end: _LoopEnd | None = None
        self._rounds_at_boundary = 0
        self._files_changed, self._files_budget = False, TimeBudget()
        self._timed_generation = 0
        self._stepped_at: float | None = None
        self._meter = ThroughputMeter(progress)
        self._profiles = Profiles(channel, config.output_dir)
        say = partial(self.event, "advice")
        self._advice = MicroBatchAdvice(self, launch.spec.workers.max, say)
        self._parking = PeriodicParking(channel, self.run_round)
        self._reported_step = 0
        group.own_requests = self._requests
        if isinstance(strategy, Asynchronous):
            strategy.centre = CentreClient(channel, progress, 3 * launch.spec.heartbeat_timeout)

    def _requests(self) -> Requests:
        own = Requests(sync_files=self._files_changed, writing=self.checkpointer.writer.busy)
        if not self.leader.leading:
            return own
        return own._replace(
            checkpoint=self.checkpointer.due_by_clock(),
            best=self.checkpointer.wants_best(),
            forget_metrics_before=self._channel.delivered_step,
        )

    def run_round(
        self, call: Call, work: Callable[[], RoundMessage[Body]]
    ) -> list[RoundMessage[Body]]:
        self._before_round()
        return super().run_round(call, work)

    def run_once(self, call: Call, once: Once) -> None:
        self.spot_checks.owed = None  # after a resume, it may rightly give another result
        if self._alone:
            with self.sharing_out(reseed_own=False):
                once.call()
            return
        self._before_round()
        self.leader.take_over_if_first()
        super().run_once(call, once)

    def _before_round(self) -> None:
        self.spot_checks.stop_if_leaving()
        self.has_trained = True
        self.leader.end_block()

    def before_backward(self, request: BackwardRequest) -> None:
        if self.spot_checks.leaving:
            self.spot_checks.take_on_leaving(request)
        self._before_round()
        if self.tracing and self.group.rank == 0 and not request.ordinal:
            self.tracing.variables(at_end=False)
        self.spot_checks.before_backward(request)
        if self.leader.leading:
            self._advice.before_backward(request)

    def sync_files(self, call: Call) -> None:
        self.has_trained, self._files_changed = True, False
        self.leader.end_block()
        self.files.sync(call)
        if self.tracing:
            self.tracing.not_kept(self.files.not_kept())
        self.leader.take_over_if_first()

    def close_loop(self) -> None:
        super().close_loop()
        self.leader.end_block()

    def begin_call(self, call: str, line: str, stream: Source | None = None) -> Recorded | None:
        self.spot_checks.stop_if_leaving()
        self.close_loop()
        number, self._calls = self._calls, self._calls + 1
        self._line, self._streaming, loop = line, stream is not None, call == "steps"
        self.state.position.call, self.files.moment = number, 2 * number
        if loop:
            self.files.end_setup(by_loop=True)
            if self.tracing:
                self.tracing.begin_loop()
        self._alone = not self.live and call == "once" and self.joining.put_off_loading()
        if self.live and loop:
            self.state.variables.begin_loop()
            self.spot_checks.begin_loop()
        elif not self.live and not self._alone:
            if (recorded := self.joining.catch_up(number, stream, loop)) is not None:
                return recorded
            self.live, self._rounds_at_boundary = True, self.group.rounds
            self.progress.step = self.state.position.step
            self.leader.take_over_if_first()
            if number < len(self.state.journal):  # the state is that of this loop's end
                self._replay.announce(number, self.state.journal[number])
                self.loop_end_weights, self.files.moment = self._fingerprints(), 2 * number + 1
                return Recorded(unpack(self.state.journal[number]), {}, just_loaded=True)
        return None

    def after_replayed_loop(self) -> None:
        self.joining.keep_new_settings()
        super().after_replayed_loop()

    def record(self, entry: Callable[[], bytes]) -> None:
        self.state.journal.append(entry())
        self.files.moment += 1
        self._announce_last_call()

    def _fingerprints(self) -> list[int]:
        return fingerprints(tensor for _, tensor in self.strategy.replicated_weights())

    def _announce_last_call(self) -> None:
        if self.group.rank == 0:
            self._replay.announce(len(self.state.journal) - 1, self.state.journal[-1])

    def before_step(self, opening: Call | None) -> None:
        group, position = self.group, self.state.position
        if not self._begin_step(opening):
            return
        self.checkpointer.watch_slices(group.generation, group.requests.writing)
        if self.checkpointer.due(group.requests.checkpoint or group.requests.best == position.step):
            with self.strategy.global_model():
                self.sync_files(Call("a checkpoint"))
                if name := self.checkpointer.save_periodic():
                    self.spot_checks.owe(name)
        else:
            self._sync_files_if_cheap()
        self.leader.forget_metrics(group.requests.forget_metrics_before)
        if self.leader.leading and self._streaming and not self.config.sync.asynchronous:
            place = position.epoch, position.offset, position.loop_batches
            # A joiner gets a large one with the state, and has nothing to read ahead for.
            small = sum(len(it[2]) for it in position.bookmarks.values()) <= _CURSOR_BYTES
            self.progress.cursor = (
                m.Cursor(position.call, place, position.bookmarks) if small else None
            )
        needs_workers = self._handover.report_holding()
        if group.requests.park or needs_workers or position.step in self._breakpoints:
            with self.strategy.global_model():
                self.sync_files(Call("a change of workers"))
                self._handover.run()
            self.leader.take_over_if_first()
        self._rounds_at_boundary, group.requests = group.rounds, Requests()
        self._profiles.before_step()

    def _begin_step(self, opening: Call | None) -> bool:
        """Returns False if the others have passed this boundary, and wait at a later one."""
        group, onward, sync = self.group, Call("the next step", self._line), self.config.sync
        step, apart = self.state.position.step, sync.periodic and not sync.asynchronous
        self.leader.end_block()
        if opening is not None:
            self.run_round(opening, no_work)
        elif apart and group.size > 1 and not self.checkpointer.best:
            if step % sync.every == 0 and step % guards.REPLICA_CHECK_EVERY < sync.every:
                self._compare_replicas(onward, self._fingerprints())
            if self._parking.is_behind(step, group.requests.park):
                return False
        elif group.size > 1 and guards.replica_check_due(step):
            self._compare_replicas(onward, self._fingerprints())
        elif group.rounds == self._rounds_at_boundary or self.checkpointer.best:
            # Requests travel only in rounds, and one for the best weights cannot wait a step.
            self.run_round(onward, no_work)
        self.leader.take_over_if_first()
        return True

    def next_breakpoint(self) -> int | None:
        return min((it for it in self._breakpoints if it > self.state.position.step), default=None)

    def wants_checkpoint_alone(self) -> bool:
        self._profiles.before_step()
        if self._channel.latest(m.Regroup).members[0] == self._channel.worker:
            self.leader.take_over()
        return self.leader.leading and self.checkpointer.due_alone(self.progress.step or 0)

    def checkpoint_alone(self) -> None:
        self.files.sync_alone()
        self.checkpointer.save_alone()

    def _sync_files_if_cheap(self) -> None:
        """For files that were not written under `run.is_leader`, or by a lone worker."""
        if self.group.requests.sync_files:
            with self._files_budget.spending():
                self.sync_files(Call("a copy of the output files"))
        elif not self._files_budget.delay:
            with self._files_budget.spending():
                self._files_changed = self.files.changed()
                if self._files_changed and self.group.size == 1:
                    self.sync_files(Call("a copy of the output files"))

    def _compare_replicas(self, call: Call, weights: list[int]) -> None:
        messages = self.run_round(call, lambda: RoundMessage(_Fingerprints(weights)))
        names = (name for name, _ in self.strategy.replicated_weights())
        replicas = (message.body.weights for message in messages)
        guards.compare_replicas(names, replicas, self.state.position.step)

    def compare_replicas(self, call: Call) -> None:
        self._before_round()
        self._compare_replicas(call, self._fingerprints())

    def event(self, kind: str, text: str) -> None:
        if self.leader.leading:
            self._channel.event(kind, text)

    def after_step(self, batch: Batch, scaling: BatchScaling) -> None:
        self.spot_checks.stop_if_leaving()
        if self.spot_checks.failed:
            return
        self.leader.close_block()
        self._profiles.after_step()
        group, position, self.has_trained = self.group, self.state.position, True
        before, self._stepped_at = self._stepped_at, time.monotonic()
        # Replicas go on without the worker that was lost, and form their new group only later.
        apart = self.config.sync.periodic
        generation = self._channel.generation(m.Regroup) if apart else group.generation
        step, steps = self.progress.step or 0, 1
        if self.config.sync.asynchronous:  # those of all workers, since this one's last
            steps, self._reported_step = step - self._reported_step, step
        if self._timed_generation != generation:  # the supervisor times recoveries
            self._timed_generation = generation
            gap = None if before is None else self._stepped_at - before
            self._channel.send(m.Stepped(generation, step, gap))
            self._meter.restart()
        else:
            workers = len(self._channel.latest(m.Regroup).members) if apart else group.size
            series = self._meter.add_steps(steps, batch.samples, workers, scaling, position.noise)
            if series and self.leader.leading:
                self.leader.log(series, (step if self.in_leased_step else position.step) - 1)
        if self.tracing and self.loop and group.rank == 0:
            self.tracing.after_step(self.loop)

    def cuts_short(self, loop: OpenLoop, ahead: int = 0) -> bool:
        return self.tracing is not None and self.tracing.cuts_short(loop, ahead)

    def end_loop(self, loop: OpenLoop) -> None:
        # A loop also ends when its body raises, so its end is announced only after a round.
        state = self.state
        self._profiles.after_step(last=True)
        self.loop_end_weights = weights = self._fingerprints()
        save = self.checkpointer.at_loop_end(
            lambda spares: state.journal.append(self.journal.of_loop(loop.site, weights, spares))
        )
        data = Watch(state.variables.data) if self.group.rank == 0 else None
        self._loop_end = _LoopEnd(loop.line, weights, save, data)

    def after_loop(self) -> None:
        super().after_loop()
        if self._loop_end is None or not self.on_script_thread():
            return
        end, self._loop_end = self._loop_end, None
        self._compare_replicas(Call("the end of the loop", end.line), end.fingerprints)
        self.sync_files(Call("the loop's output files"))
        self._announce_last_call()
        self.files.moment += 1
        if name := end.save():
            self.spot_checks.owe(name, end.data)
        self.state.records.release()
        if not self.leader.leading:
            self.files.restore()

    def on_script_thread(self) -> bool:
        return (os.getpid(), threading.current_thread()) == self._script_thread

    @property
    def leading(self) -> bool:
        return self.leader.leading and not self.spot_checks.leaving

    @property
    def alone(self) -> bool:
        return not self.live or self.group.size == 1 or self.spot_checks.leaving

    def end_leaders_block(self) -> None:
        if self.on_script_thread() and not self.in_round:
            following = self.leader.following_a_block
            self.leader.end_block()
            if following:
                self.restore_files()

    def apart(self) -> bool:
        self.spot_checks.stop_if_leaving()
        return self.leader.apart

    def rejoin(self) -> bool:
        if not self.live or self.spot_checks.leaving:
            return False
        self.leader.end_block()
        return self.leader.apart

    def restore_files(self) -> None:
        self.files.restore(keep_newer=False)

    def is_leader(self, line: str) -> bool:
        in_step = self.loop is not None
        if self.spot_checks.leaving:
            return False
        if self.in_leased_step:
            self.leader.warn_of_leased_steps(line)
            return self.leader.leading
        may_wait = self.on_script_thread() and self.in_script()
        if may_wait and not self.live and not self.leader.leading:
            self.files.restore_for_replay(self._calls - 1, in_block=True)
        may_wait &= self.live
        if not may_wait or self.in_round or (in_step and self.locks_held):
            return self.leader.leading
        self.after_loop()
        return self.leader.begin_block(line, in_step)

    @property
    def _logs(self) -> bool:
        return (self.live or self.leader.leading) and not self.spot_checks.leaving

    def log_media(self, values: dict[str, Any]) -> None:
        if self._logs:
            self.leader.log_media(values, self.state.position.step, self.in_leased_step)

    def log(self, values: dict[str, float]) -> None:
        if self._logs:
            self.leader.log(values, self.state.position.step, self.in_leased_step)
            if not self.in_leased_step:  # whose numbers are of one replica
                self.checkpointer.note_metrics(values, self.loop is not None, self.leader.leading)
