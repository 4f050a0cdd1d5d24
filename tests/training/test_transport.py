"""Real Gloo groups, with a thread for each member."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from surefoot.training.errors import Interrupted
from tests.support.transports import connected


@pytest.mark.parametrize("size", [5, 8, 11])
def test_gathers_and_a_sum_that_are_under_way_at_once_keep_apart(size):
    started = []
    with connected(size) as members, torch.inference_mode():
        for rank, member in enumerate(members):
            first, second = torch.empty(size * 3, dtype=torch.int64), torch.empty(size, 3)
            total = torch.ones(2)
            transfers = [
                member.all_gather(first, torch.arange(3) + 3 * rank),
                member.all_reduce(total),
                member.all_gather(second, torch.full([3], float(rank))),
            ]
            started.append((member, transfers, first, second, total))
        for member, transfers, first, second, total in started:
            for transfer in transfers:
                member.wait(transfer)
            assert first.tolist() == list(range(3 * size)) and total.tolist() == [size] * 2
            assert second.tolist() == [[rank] * 3 for rank in range(size)]


def test_a_gather_fails_on_all_if_one_member_leaves_without_it():
    with connected(7) as (leaving, *members):
        gathers = [member.all_gather(torch.empty(7), torch.ones(1)) for member in members]
        leaving.abort()

        def wait(member, gather):
            with pytest.raises(Interrupted):
                member.wait(gather)
            member.abort()

        with ThreadPoolExecutor(6) as pool:
            list(pool.map(wait, members, gathers, timeout=30))
