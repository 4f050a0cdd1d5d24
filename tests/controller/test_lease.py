"""The lease, on both databases, with a clock that the test turns."""

import pytest

from surefoot.store.control import Lease, LeaseLost
from surefoot.store.database import Database

pytest_plugins = ["tests.support.servers"]


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def lease_of(database_url, clock):
    database = Database(database_url)
    yield lambda server: Lease(database, server, 15, clock)
    database.close()


def renew(lease):
    with lease.write():
        pass


def test_it_passes_on_only_once_it_was_seen_unrenewed_for_its_whole_time(lease_of, clock):
    first, second, third = map(lease_of, "abc")
    assert first.try_to_take() and not second.try_to_take()
    clock.now = 14
    renew(first)
    for clock.now in (16, 30):
        assert not second.try_to_take()
    clock.now = 31
    assert not third.try_to_take()  # it has only begun to watch
    assert first.age > first.seconds and second.try_to_take()
    assert second.installation == first.installation
    with pytest.raises(LeaseLost):
        renew(first)
    first.release()
    renew(second)


def test_a_successor_in_the_same_home_or_after_a_release_need_not_wait(lease_of):
    old, new, other = map(lease_of, "aab")
    assert old.try_to_take() and new.try_to_take()
    with pytest.raises(LeaseLost):
        renew(old)
    assert not other.try_to_take()
    new.release()
    assert other.try_to_take()
