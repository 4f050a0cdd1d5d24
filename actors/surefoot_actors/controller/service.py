"""The controller's main function: connect to Ray, wait for the lease, and loop until stopped."""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from surefoot import credentials
from surefoot.home import lasting_secret
from surefoot.scheduling.settings import ControllerSettings
from surefoot.settings import ServerSettings
from surefoot.store.control import Lease, LeaseLost
from surefoot.store.database import OUTAGES, Database
from surefoot_actors import cluster
from surefoot_actors.controller import prewarm
from surefoot_actors.controller.job_store import JobStore
from surefoot_actors.controller.loop import Controller
from surefoot_actors.controller.watchdog import Watchdog

log = logging.getLogger(__name__)

RETRY = 0.5
MIN_PAUSE = 0.01  # lets the answers of many supervisors share a turn
CONNECT = 60.0
# The credentials that workers need: Ray's, those for fetching packages, and their storage's.
_NEEDED = ("RAY_", "PIP_", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
_FOR_STORAGE = {"s3": "AWS_", "gs": "GOOGLE_", "gcs": "GOOGLE_", "az": "AZURE_", "abfs": "AZURE_"}


def run(
    settings: ServerSettings,
    tuning: ControllerSettings,
    watchdog: Watchdog,
    scratch: Path,
    home: str,
) -> int:
    """Returns the exit status. `home` is the user's own, which workers on embedded Ray get."""
    database = Database(settings.database_url)
    lease = Lease(database, lasting_secret(settings.home / "server.id")[:16], tuning.lease_time)
    watchdog.explain = lambda trouble: lease.explain_absence(
        f"{trouble}; the server is trying again"
    )
    os.chdir(scratch)  # Ray puts its driver's folder on every worker's import path
    address, folder, deadline = settings.ray_address, scratch / "ray", time.monotonic() + CONNECT
    late = f"Ray at {address} does not answer" if address else "Ray did not start"
    watchdog.trouble = lambda: late if time.monotonic() > deadline else None
    try:
        if address:
            node = cluster.join(address, folder)
        else:
            cpus, gpus = settings.cpus, settings.gpus
            with _without_credentials(settings.storage_url):
                node = cluster.LocalNode(folder, cpus=cpus, gpus=gpus, worker_home=home)
        node.connect()
    except ValueError as error:
        log.error("Ray cannot start with these settings: %s", error)
        return os.EX_CONFIG
    except Exception as error:
        trouble = f"Ray cannot be reached: {str(error).strip().splitlines()[0].rstrip('.')}"
        watchdog.explain(trouble)
        log.error("%s", trouble)
        return 1

    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    # Exiting does no harm on external Ray, but on embedded Ray it ends the training too.
    watchdog.trouble = lambda: node.failure(patience=8 if address else 240)
    try:
        if _wait_for(lease, stop):
            if not address:
                prewarm.warm_workers(settings.default_cpu)
            store = JobStore(database, lease, settings)
            controller = Controller(store, lease, tuning, watchdog.wake.set)
            _turn_until(stop, watchdog.wake, store, controller, embedded=not address)
    except LeaseLost as lost:
        log.error("Stepping down: %s", lost)
        return 1
    finally:
        watchdog.trouble = lambda: None
        node.stop()
    # Only now, when nothing can still be running on embedded Ray.
    with suppress(*OUTAGES):
        lease.release()
    return 0


@contextmanager
def _without_credentials(storage_url: str) -> Iterator[None]:
    """Hide credentials, which every job would inherit from the Ray that is started meanwhile."""
    kind, remote, _ = storage_url.partition("://")
    needed = (*_NEEDED, "FSSPEC_", _FOR_STORAGE.get(kind, "FSSPEC_")) if remote else _NEEDED
    withheld = {
        name: os.environ.pop(name)
        for name, value in dict(os.environ).items()
        if credentials.in_variable(name, value) and not name.upper().startswith(needed)
    }
    try:
        yield
    finally:
        os.environ.update(withheld)  # the database may need its PGPASSWORD


def _wait_for(lease: Lease, stop: threading.Event) -> bool:
    said = False
    while not stop.is_set():
        with suppress(*OUTAGES):
            if lease.try_to_take():
                log.info("In charge of this database's jobs")
                return True
            if not said:
                log.info("Standing by: another server is in charge of this database's jobs")
                said = True
        time.sleep(RETRY)
    return False


def _turn_until(
    stop: threading.Event,
    wake: threading.Event,
    store: JobStore,
    controller: Controller,
    *,
    embedded: bool,
) -> None:
    down_since: float | None = None
    was_running = True
    while True:
        if stop.is_set():
            if not embedded or (controller.closing and not controller.running):
                return
            controller.closing = True
        wake.clear()
        began = time.monotonic()
        try:
            if down_since is not None:
                store.refresh(all_rows=True)  # a commit that seemed to fail may have gone through
                store.warn_active_jobs(
                    f"The database was out of reach for {began - down_since:.0f} s. Training went "
                    "on, and its logs and metrics follow."
                )
                log.info("The database is back")
                down_since = None
            pause = controller.turn()
            if embedded and was_running and not controller.running and not controller.closing:
                prewarm.warm_supervisor()
            was_running = controller.running
            time.sleep(MIN_PAUSE)
            wake.wait(pause - MIN_PAUSE)
            continue
        except OUTAGES as error:
            if down_since is None:
                log.warning("The database is out of reach; jobs train on. %s", error)
                down_since = began
        except LeaseLost:
            raise
        except Exception:
            log.exception("A turn failed, and will be tried again")
        time.sleep(RETRY)
