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
from surefoot.workers.elastic.group import ElasticTeam
from surefoot.workers.elastic.network import Network
from surefoot.workers.elastic.start_state import Origin, find_origin
from surefoot.workers.elastic.worker_session import WorkerSession
from surefoot.workers.script import run_script

if TYPE_CHECKING:
    from surefoot.workers.worker import Worker


def train(worker: "Worker") -> None:
    launch, link, host, spec = worker.launch, worker.link, worker.host, worker.launch.spec
    gpu = devices.open_gpu() if worker.needs_real_gpu else None
    setup = Setup(
        job_id=launch.job_id,
        device=gpu or devices.CPU,
        output_dir=worker.folder / "output",
        cache_dir=Path(launch.cache_dir).expanduser(),
        rehearsal=host.rehearsal,
        **Setup.settings_in(spec),
    )
    setup.configure_torch()
    network = Network(link, host.new_group, host.address, gpu, spec.heartbeat_timeout, spec.exact)
    link.handlers[m.Probe] = lambda order: threading.Thread(
        target=network.probe, args=[order], daemon=True
    ).start()

    link.wait(lambda: link.latest(m.Begin))
    founder = link.latest(m.Begin).founder
    team = ElasticTeam(worker.pulse, network, spec, setup.device, founder)
    worker.vitals.more_usage = partial(_usage, team, setup.device)
    session = WorkerSession(launch, setup, team, link, _origin(worker) if founder else None)
    worker.before_exit.append(partial(session.chores.saver.finish, spec.step_timeout))
    try:
        with hosting(session):
            run_script(spec.command, worker.import_paths)
            worker.before_exit.append(atexit._run_exitfuncs)
            worker.capture.flush()
            session.finish()
    except BaseException:
        worker.joining = not session.has_trained
        if session.chores.leading:
            session.chores.publish()
        raise


def _origin(worker: "Worker") -> Origin:
    launch = worker.launch
    try:
        origin = find_origin(Storage(launch.storage_url), launch.job_id, launch.spec)
    except ValueError:
        raise
    except Exception as error:
        raise OSError(errno.EIO, f"The storage cannot be read: {error}") from error
    rows: list[Any] = origin.metrics
    worker.link.record(*(MetricPoint(*row) for row in rows))
    return origin


def _usage(team: ElasticTeam, device: torch.device) -> dict[str, float]:
    usage: dict[str, float] = {}
    if team.pulse.micro_batches:
        usage["speed"] = team.balance.speed(team.rank)
        usage["micro_batches"] = len(team.share(team.pulse.micro_batches))
    return usage | devices.usage(device)
