"""Each sample once an epoch, with the same random draws, whoever loads it."""

import tracemalloc
from collections import UserDict, namedtuple
from dataclasses import dataclass, replace

import pytest
import torch

from surefoot.training.data.order import Shuffle
from surefoot.training.nested import copy_to
from tests.support.cases import check, failure, script
from tests.support.jobs import Job, run

# A gradient of `tally` counts how often each sample was used.
LEDGER = """
model = nn.ParameterDict({"tally": torch.zeros(23)})
ledger = run.state["ledger"] = []
result = lambda: ledger
run.track(model=model)

def loss_fn(ids):
    return model["tally"][ids].mean()

for step in run.steps(data, batch_size=6, micro_batch_size=2, epochs=3, loader_workers=LOADERS):
    model.zero_grad()
    step.backward(loss_fn)
    used = model["tally"].grad
    ledger.append((step.epoch, step.ends_epoch, (used / used.max()).round().long()))
"""
STREAM = """
class Counting(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(23))
data = Counting()
"""


@pytest.mark.parametrize("loaders", [0, 2])
@pytest.mark.parametrize("data", ["data = list(range(23))", STREAM], ids=["indexed", "stream"])
def test_each_sample_is_used_once_an_epoch(tmp_path, data, loaders):
    ledger = check(tmp_path, data, LEDGER.replace("LOADERS", str(loaders)), steps=12).load()
    assert [(epoch, ends) for epoch, ends, _ in ledger] == [(n // 4, n % 4 == 3) for n in range(12)]
    for epoch in range(3):
        assert sum(used for number, _, used in ledger if number == epoch).tolist() == [1] * 23


def test_random_draws_differ_by_place_and_not_by_pool_or_loader(tmp_path):
    train = """
    class Drawing:
        def __len__(self):
            return 8
        def __getitem__(self, index):
            return index, torch.tensor([torch.rand(()), np.random.rand(), random.random()])

    model = nn.ParameterDict({"seen": torch.zeros(8, 4)})
    draws = run.state["draws"] = []
    result = lambda: torch.stack(draws)
    run.track(model=model)

    def loss_fn(batch):
        dropped = F.dropout(torch.arange(500.0, device=device), 0.5).sum().expand(2, 1)
        return (model["seen"][batch[0]] * torch.cat([batch[1], dropped], 1)).sum()

    cut = dict(batch_size=8, micro_batch_size=2, loader_workers=run.params["loaders"])
    for step in run.steps(Drawing(), epochs=6, **cut):
        model.zero_grad()
        step.backward(loss_fn)
        draws.append(model["seen"].grad.clone())
    """
    draws = check(tmp_path, "", train, steps=6, params={"loaders": 2}).load()
    assert torch.equal(run(tmp_path, script(train), 2, params={"loaders": 0}).load(), draws)
    assert len(draws[..., :3].unique()) == 6 * 8 * 3
    assert len(draws[..., 3].unique()) == 6 * 4


def test_a_collate_function_and_dict_batches(tmp_path):
    setup = """
    data = [{"ids": torch.randint(1, 9, (1 + n % 4,)), "label": n % 2} for n in range(20)]
    model = nn.EmbeddingBag(9, 2, padding_idx=0)
    opt = torch.optim.SGD(model.parameters(), lr=0.5)

    def pad(rows):
        ids = nn.utils.rnn.pad_sequence([row["ids"] for row in rows], batch_first=True)
        return {"ids": ids, "labels": torch.tensor([row["label"] for row in rows])}

    loss_fn = lambda batch: F.cross_entropy(model(batch["ids"]), batch.pop("labels"))
    """
    train = """
    run.track(model=model, opt=opt)
    cut = dict(batch_size=6, micro_batch_size=4, drop_last=True, shuffle=False, collate_fn=pad)
    for step in run.steps(data, epochs=2, **cut):
        opt.zero_grad(); step.backward(loss_fn); step.backward(loss_fn); opt.step()
    """
    plain = """
    for first in [0, 6, 12] * 2:
        opt.zero_grad(); (2 * loss_fn(pad(data[first : first + 6]))).backward(); opt.step()
    """
    check(tmp_path, setup, train, plain, steps=6)


def test_a_stream_that_differs_between_workers_is_refused_by_name(tmp_path):
    odd = STREAM.replace("iter(range(23))", "iter(range(23) if first else range(22, -1, -1))")
    job = failure(tmp_path, "first = once('a')", odd, LEDGER.replace("LOADERS", "0"))
    assert "The stream Counting gives different samples" in job.report.reason


def test_a_newcomer_with_another_length_of_data_is_refused_with_both(tmp_path):
    text = script("data = list(range(23 if once('a') else 21))", LEDGER.replace("LOADERS", "0"))
    with Job(tmp_path, text, 1, [2, 11]) as job:
        job.run_to(2)
        job.resize(2)
        job.orders = replace(job.orders, released=2)
        job.until(lambda _: job.events("worker_lost"))
        job.resize(1)
        job.succeed()
    message = job.events("worker_lost")[0].message
    assert "21 samples" in message and "23 samples" in message


@pytest.mark.parametrize("length", [1, 2, 7, 64, 65, 10_001])
def test_an_epochs_order_is_a_permutation(length):
    order = Shuffle(length, seed=3, epoch=1)
    parts = [order.take(range(at, min(at + 50, length))) for at in range(0, length, 50)]
    assert sorted(index for part in parts for index in part) == list(range(length))


def test_the_order_is_part_of_the_checkpoint_format():
    assert Shuffle(1000, seed=0, epoch=0).take(range(6)) == [134, 161, 843, 783, 448, 619]


def test_the_order_of_a_billion_samples_takes_little_memory():
    tracemalloc.start()
    try:
        taken = Shuffle(10**9, seed=0, epoch=0).take(range(10**9 - 4096, 10**9))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 << 20
    assert len(set(taken)) == 4096
    assert {index // 10**8 for index in taken} == set(range(10))


def test_batches_keep_their_kind_on_the_way_to_the_device():
    @dataclass(frozen=True)
    class Record:
        ids: torch.Tensor
        text: str

    class Encoding(UserDict):  # as Hugging Face's tokenizers return
        pass

    Pair, ids, meta = namedtuple("Pair", "left right"), torch.arange(3), torch.device("meta")
    batch = [Pair(Record(ids, "a"), Encoding(input_ids=ids)), {"rest": (ids, 4, None)}]
    pair, rest = copy_to(batch, meta)
    assert type(pair.right) is Encoding and pair.left.text == "a" and rest["rest"][1:] == (4, None)
    assert pair.left.ids.is_meta and pair.right["input_ids"].is_meta and rest["rest"][0].is_meta
    packed = copy_to(torch.nn.utils.rnn.pack_sequence([ids]), meta)
    assert packed.data.is_meta and not packed.batch_sizes.is_meta
    assert not batch[0].right["input_ids"].is_meta
