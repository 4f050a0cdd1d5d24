import random

import pytest

from surefoot.training.gradients import tree


def bracket(left, right):
    return f"({left} {right})"


def test_the_tree_of_six_leaves():
    assert tree.total([(n, 1, n) for n in range(6)], bracket) == "(((0 1) (2 3)) (4 5))"


@pytest.mark.parametrize("leaves", range(1, 20))
def test_neither_the_deal_nor_the_order_of_work_changes_the_tree(leaves):
    chance = random.Random(leaves)
    expected = tree.total([(n, 1, n) for n in range(leaves)], bracket)
    for _ in range(20):
        first, second = sorted(chance.choices(range(leaves + 1), k=2))
        pieces = []
        for share in (range(first), range(first, second), range(second, leaves)):
            partials = tree.Partials(bracket)
            for leaf in chance.sample(share, len(share)):
                partials.push(leaf, leaf)
            assert [piece[:2] for piece in partials.pieces] == tree.spans(share)
            pieces += partials.pieces
        assert tree.total(pieces, bracket) == expected
