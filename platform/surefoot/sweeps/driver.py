"""Driving sweeps: watch the trials, stop the worst early, and launch the next.

Every server does this for every sweep, and keeps nothing between turns. Optuna and storage are
only called between transactions. The same thread removes the files that interrupted uploads and
deletions left behind.
"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from sqlalchemy import Connection

from surefoot.checkpoints import catalog
from surefoot.storage import Storage
from surefoot.store import deletions, drafts, sweeps, trials
from surefoot.store.backend import Backend
from surefoot.store.database import OUTAGES
from surefoot.store.jobs import NoSuchJob, new_job_id
from surefoot.sweeps.standing import Standing, has_room, standing
from surefoot.sweeps.trials import Trial

log = logging.getLogger(__name__)

INTERVAL = 0.5
TIDY_EVERY = 600.0
_CANNOT_LAUNCH = "Cannot launch its next trial"
_UNREAD = (
    ", so trials would repeat one setting. Read it from run.params, or pass it in the entrypoint "
    "as ${params.NAME}"
)


@contextmanager
def driving(service: Backend) -> Iterator[None]:
    stop = threading.Event()
    thread = threading.Thread(target=_drive, args=(service, stop), name="sweeps", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(5)


def _drive(service: Backend, stop: threading.Event) -> None:
    logged: dict[str, str] = {}

    @contextmanager
    def logging_errors(task: str) -> Iterator[None]:
        try:
            yield
            logged.pop(task, None)
        except (NoSuchJob, *OUTAGES):
            pass  # deleted meanwhile, or the next turn tries again
        except Exception as error:
            if logged.get(task) != type(error).__name__:
                log.exception("Could not %s", task)
            logged[task] = type(error).__name__

    launched, tidy_at = False, 0.0
    while not stop.wait(0 if launched else INTERVAL):
        if time.monotonic() >= tidy_at:
            tidy_at = time.monotonic() + TIDY_EVERY
            with logging_errors("remove unfinished uploads"):
                drafts.tidy(service)
            with logging_errors("remove the files of deleted jobs"):
                deletions.tidy(service)
        busy, launched = [], False
        with logging_errors("list the sweeps"), service.database.read() as connection:
            busy = sweeps.busy_sweeps(connection)
        for sweep_id in busy:
            with logging_errors(f"advance sweep {sweep_id}"):
                launched |= not stop.is_set() and advance(service, sweep_id)


def advance(service: Backend, sweep_id: str) -> bool:
    """One turn. Returns whether it launched a trial, and so might launch another at once."""
    with service.database.read() as connection:
        sweep = sweeps.get_sweep(connection, sweep_id)
        saved, now = trials.observe(connection, sweep)
        unread = _why_unread(connection, sweep, saved, now)
    before = Standing(sweep.state, sweep.reason)
    after = Standing("failed", unread) if unread else standing(sweep.search, now)
    # A finished sweep's result follows a trial that was resumed by hand, but it launches no more.
    if before.state == "cancelled" or (before.state != "running" and after.state == "running"):
        after = before
    wants_more = after.state == "running" and has_room(sweep.search, now)
    if wants_more and before.reason.startswith(_CANNOT_LAUNCH):
        after = before
    if after != before or any(old is not new for old, new in zip(saved, now, strict=True)):
        to_stop = _to_stop_early(sweep, now) if after.state == "running" else []
        with service.database.write() as connection:
            if not sweeps.claim(connection, sweep_id, sweep.version):
                return False
            for trial, why in to_stop:
                trials.stop(connection, sweep, trial, why)
            for old, new in zip(saved, now, strict=True):
                trials.save(connection, sweep_id, old, new)
            sweeps.set_standing(connection, sweep, after)
            if before.state == "running" and after.state == "failed":
                sweeps.cancel_trials(connection, sweep_id, f"Sweep {sweep_id}")
    return wants_more and _launch(service, sweep, now)


def _why_unread(
    connection: Connection, sweep: sweeps.Sweep, saved: list[Trial], now: list[Trial]
) -> str | None:
    if sweep.reason.endswith(_UNREAD):
        return sweep.reason
    for old, new in zip(saved, now, strict=True):
        if new.job_id and new.state == "succeeded" != old.state:
            unread = tuple(f"{name}." for name in trials.unread_params(connection, new.job_id))
            if names := [name for name in new.params if f"{name}.".startswith(unread)]:
                return f"Trial {new.number} never read {', '.join(names)}{_UNREAD}"
    return None


def _to_stop_early(sweep: sweeps.Sweep, now: list[Trial]) -> list[tuple[Trial, str]]:
    from surefoot.sweeps.tuner import why_poor  # Optuna is slow to load, and many never need it

    # One that a user resumed after it was stopped is left to finish.
    eligible = [trial for trial in now if trial.state == "running" and not trial.stopped_for]
    return [(trial, why) for trial in eligible if (why := why_poor(sweep.search, trial, now))]


def _launch(service: Backend, sweep: sweeps.Sweep, now: list[Trial]) -> bool:
    from surefoot.sweeps.tuner import suggest

    job_id = new_job_id()
    with ExitStack() as stack:
        try:
            trial = Trial(len(now), job_id, suggest(sweep.search, sweep.spec.seed, now))
            _fill_trial_folder(
                service, sweep, stack.enter_context(drafts.drafting(service, "jobs", job_id))
            )
        except Exception as error:
            with service.database.write() as connection:
                if sweeps.claim(connection, sweep.id, sweep.version):
                    why = f"{_CANNOT_LAUNCH}, and keeps trying: {type(error).__name__}: {error}"
                    sweeps.set_standing(connection, sweep, Standing("running", why))
            raise
        with service.database.write() as connection:
            if launched := trials.launch(connection, sweep, trial):
                sweeps.set_standing(connection, sweep, standing(sweep.search, [*now, trial]))
    return launched


def _fill_trial_folder(service: Backend, sweep: sweeps.Sweep, trial: Storage) -> None:
    """A trial reads the sweep's code and checkpoint, but its output files become its own."""
    shared = service.storage.within(f"sweeps/{sweep.id}")  # laid out like a job's folder
    if not shared.exists(catalog.CODE):
        raise FileNotFoundError(f"the sweep's code is not at {shared.url}")
    if sweep.spec.start_from:
        for artifact in catalog.read_manifest(shared, catalog.START).artifacts.values():
            shared.copy_to(artifact.location, trial, artifact.location)
    trial.write(catalog.INPUTS, f"sweeps/{sweep.id}".encode())
