"""Runs a script that uses the training library, on a worker."""

import atexit
import errno
import threading
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from surefoot.protocol import messages as m
from surefoot.protocol.reports import MetricPoint
from surefoot.storage import Storage
from surefoot.training import devices
from surefoot.training.run import hosting
from surefoot.training.session import Setup
from surefoot.workers.elastic.group import ElasticGroup
from surefoot.workers.elastic.network import Network
from surefoot.workers.elastic.start_state import StartState, find_start_state
from surefoot.workers.elastic.worker_session import WorkerSession
from surefoot.workers.script import run_script

if TYPE_CHECKING:
    from surefoot.workers.worker import Worker


def train(worker: "Worker") -> None:
    launch, channel, host, spec = worker.launch, worker.channel, worker.host, worker.launch.spec
    gpu = devices.open_gpu() if worker.needs_real_gpu else None
    setup = Setup(
        job_id=launch.job_id,
        device=gpu or devices.CPU,
        output_dir=worker.folder / "output",
        cache_dir=Path(launch.cache_dir).expanduser(),
        verifying=host.verifying,
        **Setup.settings_in(spec),
    )
    setup.configure_torch()
    network = Network(
        channel, host.new_transport, host.address, gpu, spec.heartbeat_timeout, spec.exact
    )
    channel.handlers[m.Probe] = lambda order: threading.Thread(
        target=network.probe, args=[order], daemon=True
    ).start()

    channel.wait(lambda: channel.latest(m.Begin))
    founder = channel.latest(m.Begin).founder
    group = ElasticGroup(worker.progress, network, spec, setup.device, founder)
    worker.heartbeat.more_usage = partial(_usage, group, setup.device)
    session = WorkerSession(launch, setup, group, channel, _origin(worker) if founder else None)
    worker.before_exit.append(partial(session.leader.saver.finish, spec.step_timeout))
    try:
        with hosting(session):
            run_script(spec.command, worker.import_paths)
            worker.before_exit.append(atexit._run_exitfuncs)
            worker.capture.flush()
            session.finish()
    except BaseException:
        worker.joining = not session.has_trained
        if session.leader.leading:
            session.leader.publish()
        raise


def _origin(worker: "Worker") -> StartState:
    launch = worker.launch
    try:
        origin = find_start_state(Storage(launch.storage_url), launch.job_id, launch.spec)
    except ValueError:
        raise
    except Exception as error:
        raise OSError(errno.EIO, f"The storage cannot be read: {error}") from error
    rows: list[Any] = origin.metrics
    worker.channel.record(*(MetricPoint(*row) for row in rows))
    return origin


def _usage(group: ElasticGroup, device: torch.device) -> dict[str, float]:
    usage: dict[str, float] = {}
    if group.progress.micro_batches:
        usage["speed"] = group.balance.speed(group.rank)
        usage["micro_batches"] = len(group.share(group.progress.micro_batches))
    return usage | devices.usage(device)
