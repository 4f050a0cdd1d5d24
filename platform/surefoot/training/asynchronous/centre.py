"""The centre as the library sees it, and the one that a lone process keeps for itself."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol, TypeVar

from surefoot.jobs.methods import Sync
from surefoot.protocol import ledger
from surefoot.protocol.centre import Open
from surefoot.protocol.ledger import Lease, Leased, Ledger, Push, Standing
from surefoot.training.asynchronous.store import Contents, Pulled, Pushed, Store

T = TypeVar("T")


class Centre(Protocol):
    def open(self, opening: Open, model: Callable[[], Contents]) -> None:
        """Returns once it holds this loop's model. Only one worker is asked for that."""

    def lease(self, asked: Lease) -> Future[Leased]: ...

    def push(self, push: Push, tensors: Pushed, since: int) -> Future[tuple[ledger.Pushed, Pulled]]:
        """And pull what has changed after the version `since`. One at a time."""

    def release(self, length: int | None, urgent: bool, stop: bool) -> int:
        """Give back all that is leased and not pushed. Returns `meetings` as it is by then."""

    def look(self, keep: bool) -> tuple[Standing, Contents]:
        """One version of it. `keep` is needed unless nobody pushes meanwhile."""

    def result(self, future: Future[T]) -> T:
        """Waits."""

    @property
    def meetings(self) -> int:
        """How often the workers have been asked to meet."""


class LocalCentre:
    meetings = 0

    def __init__(self, sync: Sync) -> None:
        self._sync, self._store, self._ledger = sync, Store(sync), Ledger(Standing())

    def open(self, opening: Open, model: Callable[[], Contents]) -> None:
        self._store.contents, self._ledger = model(), Ledger(opening.standing)

    def lease(self, asked: Lease) -> Future[Leased]:
        return _done(self._ledger.lease("", asked, [""]))

    def push(self, push: Push, tensors: Pushed, since: int) -> Future[tuple[ledger.Pushed, Pulled]]:
        pushed, store = self._ledger.push("", push, self._sync.most_stale(1)), self._store
        store.apply("", tensors, version := pushed.standing.version, pushed.staleness, 1)
        return _done((pushed, store.pull("", store.contents, since, version)))

    def release(self, length: int | None, urgent: bool, stop: bool) -> int:
        self._ledger.shorten(length)
        self._ledger.release("", stop)
        return 0

    def look(self, keep: bool) -> tuple[Standing, Contents]:
        return self._ledger.standing, self._store.copy(self._store.contents)

    def result(self, future: Future[T]) -> T:
        return future.result()


def _done(value: T) -> Future[T]:
    future = Future[T]()
    future.set_result(value)
    return future
