import random

import pytest
import torch

from surefoot.checkpoints.codec import pack
from surefoot.training.state.delta import apply, delta


def test_any_bytes_come_back():
    draw = random.Random(0)
    for _ in range(500):
        old = bytes(draw.choices(b"ab\0", k=draw.choice([0, 1, 40, 3000])))
        new = bytearray(old)
        for _ in range(draw.choice([0, 1, 5, 400])):
            at = draw.randint(0, len(new))
            new[at : at + draw.choice([0, 1, 200])] = draw.randbytes(draw.choice([0, 1, 50]))
        assert apply(old, delta(old, bytes(new))) == new


@pytest.mark.parametrize(
    "history",
    [
        lambda n: [i / 7 for i in range(n)],
        lambda n: {"loss": [i / 7 for i in range(n)], "seen": n, "top1": [i / 3 for i in range(n)]},
        lambda n: [{"epoch": i, "loss": i / 7} for i in range(n)],
        lambda n: {i: i / 7 for i in range(n)},
        lambda n: [torch.tensor(i / 7) for i in range(n)],
        lambda n: torch.arange(n) / 7,
    ],
    ids=["floats", "two lists", "dicts", "a dict", "tensors", "a tensor"],
)
def test_one_more_item_takes_the_same_room_however_many_there_are(history):
    old, new = pack(history(3000), "old"), pack(history(3001), "new")
    change = delta(old, new)
    assert apply(old, change) == new and len(pack(change, "the change")) < 700 < len(new) / 10
