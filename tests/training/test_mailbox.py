import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from surefoot.training.comm.mailbox import CAPACITY, Mailbox
from surefoot.training.errors import Interrupted


def connected(size):
    boxes = [Mailbox(rank, size) for rank in range(size)]
    offers = json.loads(json.dumps([box.offer for box in boxes]))
    assert all(box.accept(offers) for box in boxes)
    return boxes


def test_members_that_run_ahead_overwrite_nothing_unread():
    chance = random.Random(0)
    lengths = [1, CAPACITY, *(chance.randrange(1, 3000) for _ in range(300))]
    rounds = [[chance.randbytes(length) for _ in range(4)] for length in lengths]

    def take_part(rank, box):
        gathered = []
        for posts in rounds:
            box.post(posts[rank])
            gathered.append(box.collect(lambda: None))
        return gathered

    boxes = connected(4)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(take_part, range(4), boxes))
    assert results == [[b"".join(posts) for posts in rounds]] * 4


def test_a_last_post_is_read_and_then_the_loss_is_seen():
    box, other = connected(2)
    other.post(b"b")
    del other
    box.post(b"a")
    assert box.collect(lambda: None) == b"ab"
    box.post(b"a")
    with pytest.raises(Interrupted, match="gone"):
        box.collect(lambda: None)


def test_a_wait_for_a_silent_member_can_be_called_off():
    box, _silent = connected(2)
    looks = iter(range(3))
    box.post(b"a")
    with pytest.raises(StopIteration):
        box.collect(lambda: next(looks))


def test_a_descriptor_that_now_names_something_else_is_not_opened():
    box, other = Mailbox(0, 2), Mailbox(1, 2)
    address, ((descriptor, inode), own) = other.offer
    assert not box.accept([box.offer, (address, [(descriptor, inode + 1), own])])
