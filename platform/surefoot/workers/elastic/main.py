"""Runs a script that uses the training library, on a worker."""

import atexit
import os
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from surefoot.adapters.imports import adapting
from surefoot.protocol import messages as m
from surefoot.protocol.reports import MetricPoint
from surefoot.storage import Storage, StorageOutage
from surefoot.training import devices
from surefoot.training.config import Config
from surefoot.training.params import read_in
from surefoot.training.run import hosting
from surefoot.workers import memory_limit, process
from surefoot.workers.elastic.finishing import complete_writes, finish
from surefoot.workers.elastic.group import ElasticGroup
from surefoot.workers.elastic.network import Network
from surefoot.workers.elastic.start_state import StartState, find_start_state
from surefoot.workers.elastic.worker_session import WorkerSession
from surefoot.workers.open_files import flush_all
from surefoot.workers.script import run_script
from surefoot.workers.worker import Worker

_LAST_UPLOAD = 2.0  # seconds for a leader that leaves; its successor has the files too
_LAST_WORDS = 5.0  # seconds for the supervisor to hear of a call to `os._exit`


def train(worker: Worker) -> None:
    spec, session = worker.launch.spec, _open_session(worker)
    os._exit = partial(_exit, worker, session, os.getpid())
    try:
        with hosting(session):
            with adapting(session, spec):
                run_script(spec, worker.import_paths, session.config.output_dir)
            worker.before_exit.append(atexit._run_exitfuncs)
            worker.capture.flush()
            complete_writes()
            _finish(worker, session)
    except BaseException:
        checks = session.spot_checks
        worker.joining = checks.others_passed if checks.failed else not session.has_trained
        # Its files may show what went wrong.
        if session.leader.leading and not checks.failed:
            with suppress(OSError):
                session.files.sync_alone()
            session.files.publisher.finish(spec.step_timeout)
        raise


def _finish(worker: Worker, session: WorkerSession) -> None:
    if session.leading:
        worker.report_unread(name for it in session.params_readers for name in read_in(it))
    finish(session, worker.channel, worker.launch.spec.step_timeout)


def _exit(worker: Worker, session: WorkerSession, pid: int, status: int) -> NoReturn:
    """Stands in for `os._exit`, of which Ray would tell only that the process has died."""
    if os.getpid() != pid:
        process.exit_now(status)
    between_loops = session.on_script_thread() and session.has_trained and session.loop is None
    if status == 0 and between_loops:  # as in a script that will not wait for its threads
        worker.capture.flush()
        flush_all()
        _finish(worker, session)
        threading.Event().wait()  # for `Leave`
    try:
        worker.capture.flush()
        worker.channel.send(m.Exiting(status))
        worker.channel.flush(_LAST_WORDS)
    finally:
        process.exit_now(status)


def _open_session(worker: Worker) -> WorkerSession:
    launch, channel, host, spec = worker.launch, worker.channel, worker.host, worker.launch.spec
    gpu = devices.open_gpu() if worker.needs_real_gpu else None
    config = Config(
        job_id=launch.job_id,
        device=gpu or devices.CPU,
        output_dir=worker.folder / "output",
        cache_dir=Path(launch.cache_dir).expanduser(),
        verifying=host.verifying,
        **Config.settings_in(spec),
    )
    config.configure_torch()
    all_to_all = spec.exact or spec.shard is not None
    network = Network(
        channel, host.new_transport, host.address, gpu, spec.heartbeat_timeout, all_to_all
    )
    channel.wait(lambda: channel.latest(m.Begin))
    begin: m.Begin = channel.latest(m.Begin)
    group = ElasticGroup(worker.progress, network, launch, begin.founder)
    group.node = begin.node
    if spec.memory_limit is not None and gpu is None:
        memory_limit.watch(spec.memory_limit, channel)
    session = WorkerSession(launch, config, group, worker.progress, channel, worker.folder / "code")
    worker.heartbeat.more_usage = partial(_usage, session, config.device)
    worker.before_exit.append(session.spot_checks.wait_before_exit)
    worker.before_exit.append(partial(session.checkpointer.writer.finish, spec.step_timeout))
    worker.before_exit.append(partial(session.files.publisher.finish, _LAST_UPLOAD))
    if begin.founder:
        session.joining.found(_start_state(worker, session))
    return session


def _start_state(worker: Worker, session: WorkerSession) -> StartState:
    launch = worker.launch
    try:
        storage = Storage(launch.storage_url)
        start = find_start_state(storage, launch.job_id, launch.spec, session.files.download)
    except ValueError:
        raise
    except Exception as error:
        raise StorageOutage(error) from error
    rows: list[Any] = start.metrics
    worker.channel.record(*(MetricPoint(*row) for row in rows))
    return start


def _usage(session: WorkerSession, device: torch.device) -> dict[str, float]:
    usage: dict[str, float] = {}
    if micro_batches := session.progress.micro_batches:
        usage["speed"] = session.group.balance.speed(session.group.rank)
        usage["micro_batches"] = len(session.group.share(micro_batches))
    return usage | devices.usage(device)
