"""The controller's calls to one supervisor. Nothing here waits for an answer."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from surefoot.protocol.reports import Launch, Orders, Report
from surefoot_actors.cluster import NAMESPACE
from surefoot_actors.supervisor import SupervisorActor

# Ray asks a killed actor to exit, and after five seconds ends the process of one that has not.
_TIME_TO_DIE = 7.0
# Even a supervisor that is well cannot answer before its process has started.
_TIME_TO_START = 60.0


@dataclass(frozen=True)
class Answer:
    orders: Orders
    report: Report


@dataclass(frozen=True)
class Lost:
    """The supervisor is dead, and can commit nothing more."""

    cause: str


class Supervisors:
    """Finds supervisors by name: the installation, the job and the attempt."""

    def __init__(self, installation: str, answered: Callable[[], None]) -> None:
        self._prefix, self._answered = f"supervisor-{installation}-", answered

    def start(self, launch: Launch, head: str) -> "SupervisorHandle":
        # On the head, since other nodes come and go.
        actor = SupervisorActor.options(  # type: ignore[attr-defined]
            name=self._name(launch.job_id, launch.attempt),
            namespace=NAMESPACE,
            lifetime="detached",
            scheduling_strategy=NodeAffinitySchedulingStrategy(head, soft=False),
        ).remote(launch)
        return SupervisorHandle(actor, launch.attempt, self._answered, silence=-_TIME_TO_START)

    def find(self, job_id: str, attempt: int) -> "SupervisorHandle | None":
        try:
            actor = ray.get_actor(self._name(job_id, attempt), NAMESPACE)
        except ValueError:
            return None
        return SupervisorHandle(actor, attempt, self._answered)

    def living(self) -> list[tuple[str, int]]:
        names = [name for name in ray.util.list_named_actors() if name.startswith(self._prefix)]
        parts = (name.removeprefix(self._prefix).rpartition("-") for name in names)
        return [(job_id, int(attempt)) for job_id, _, attempt in parts]

    def _name(self, job_id: str, attempt: int) -> str:
        return f"{self._prefix}{job_id}-{attempt}"


class SupervisorHandle:
    """`answered` is called, on a thread of Ray's, when `poll` has something."""

    def __init__(
        self, actor: Any, attempt: int, answered: Callable[[], None], silence: float = 0
    ) -> None:
        self.attempt = attempt
        self.has_run = False
        self._actor, self._answered = actor, answered
        self._call: Future[Report] | None = None
        self._awaiting_answer = False  # it has been asked, and has not answered since
        self._orders: Orders | None = None
        self._more = False
        self._asked_at = self._polled_at = time.monotonic()
        self._silence = silence
        self._lost: tuple[Lost, float] | None = None  # and from when that is certain

    def send(self, orders: Orders, interval: float) -> float:
        """Sync, if the last call is answered, and the orders changed or `interval` has passed.

        Returns how soon the next call is due.
        """
        now, last = time.monotonic(), self._orders
        if self._call is not None or self._lost is not None:
            return math.inf
        changed = last is None or replace(orders, acked=last.acked) != last
        if not changed and not self._more and now < self._asked_at + interval:
            return self._asked_at + interval - now
        call = self._actor.sync.remote(orders).future()
        call.add_done_callback(lambda _: self._answered())
        self._call, self._orders, self._asked_at = call, orders, now
        self._awaiting_answer, self._more = True, False
        return math.inf

    def poll(self, patience: float) -> Answer | Lost | None:
        now = time.monotonic()
        # Time in which the controller was held up, or asked nothing, does not count as silence.
        self._silence += min(now - self._polled_at, 1) * self._awaiting_answer
        self._polled_at = now
        if self._lost is None and self._call and self._call.done():
            call, self._call = self._call, None
            try:
                report = call.result()
            except ActorUnavailableError:
                pass  # Ray cannot say yet whether it is dead
            except RayError as error:
                self._give_up(f"Its supervisor was lost.\n{error}", wait=0)
            else:
                assert self._orders is not None
                self._silence, self._awaiting_answer, self._more = 0, False, report.more
                self.has_run |= report.phase == "running"
                return Answer(self._orders, report)
        if self._lost is None and self._silence > patience:
            self._give_up(f"Its supervisor did not answer for {patience:g} s", wait=_TIME_TO_DIE)
        return self._lost[0] if self._lost and now >= self._lost[1] else None

    def kill(self) -> None:
        """Its workers die with it."""
        ray.kill(self._actor)

    def _give_up(self, cause: str, wait: float) -> None:
        self.kill()
        self._lost = Lost(cause), time.monotonic() + wait
