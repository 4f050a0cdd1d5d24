"""A `DataLoader` or a sampler gives its own batches, on any pool and after a resume."""

from itertools import islice

import pytest

from surefoot.checkpoints.codec import pack
from surefoot.training.data.stream_state import StreamReader
from tests.support.cases import REGRESSION, assert_close, check, join, reference, script, upset
from tests.support.jobs import run
from tests.support.local import locally, refusal

SETUP = join(
    REGRESSION,
    """
    from torch.utils.data import *
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    seeded = lambda: torch.Generator().manual_seed(3)

    weighted = WeightedRandomSampler(y[:, 0].abs(), 20, generator=seeded())
    doubled = lambda samples: [2 * it for it in default_collate(samples)]

    class Budget:
        '''Batches of about 20 tokens, in an order that only it knows. It has no length.'''
        def __init__(self):
            self.chance = random.Random(1)
        def __iter__(self):
            batch = []
            for index in self.chance.sample(range(40), 16):
                if sum(1 + it % 9 for it in [*batch, index]) > 20:
                    yield batch
                    batch = []
                batch.append(index)
            yield batch

    class Endless(Sampler):
        def __iter__(self):
            chance = np.random.default_rng(4)
            while True:
                yield from chance.permutation(40)
    """,
)
LOADERS = {
    "in order": "DataLoader(data, 16)",
    "shuffled": "DataLoader(data, 16, shuffle=True, generator=seeded(), drop_last=True)",
    "weighted": "DataLoader(data, 7, sampler=weighted)",
    "a token budget": "DataLoader(data, batch_sampler=Budget(), num_workers=1)",
    "a BatchSampler": "DataLoader(data, batch_sampler=BatchSampler(range(30, 0, -2), 4, False))",
    "endless": "DataLoader(data, 12, sampler=Endless())",
    "keys": "DataLoader(dict(zip(zip(range(40)), data)), 3, sampler=[(n,) for n in range(8)])",
    "a collate_fn": "DataLoader(data, 16, collate_fn=doubled)",
}
LOOP = """
run.track(model=model, opt=opt)
for step in run.steps(loader, micro_batch_size=2, max_steps=12):
    opt.zero_grad(); step.backward(loss_fn); opt.step()
"""
PLAIN = """
import itertools
for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), 12):
    opt.zero_grad(); loss_fn(batch).backward(); opt.step()
"""


@pytest.mark.parametrize("loader", LOADERS.values(), ids=LOADERS)
def test_a_loader_gives_the_batches_that_it_gives_a_plain_loop(loader):
    setup = join(SETUP, f"loader = {loader}")
    assert_close(locally(setup, LOOP), reference(setup, PLAIN))


@pytest.mark.parametrize("name", ["weighted", "a token budget"])
def test_a_samplers_order_holds_through_upsets(tmp_path, name):
    check(tmp_path, join(SETUP, f"loader = {LOADERS[name]}"), LOOP, PLAIN, steps=12)


def test_the_keywords_stand_for_a_loader():
    setup = join(SETUP, f"loader = {LOADERS['a token budget']}")
    loop = LOOP.replace("loader,", "data, batch_sampler=Budget(),")
    assert_close(locally(setup, loop), reference(setup, PLAIN))


def test_a_sampler_that_draws_from_torch_gives_each_epoch_its_own_order_on_any_pool(tmp_path):
    train = """
    model = nn.ParameterDict({"tally": torch.zeros(40)})
    run.track(model=model)
    sampler, used = WeightedRandomSampler([0] * 20 + [1] * 20, 12, replacement=False), []
    loop = run.steps(range(40), sampler=sampler, batch_size=6, micro_batch_size=2, epochs=4)
    for step in loop:
        model.zero_grad(); step.backward(lambda ids: model["tally"][ids].mean())
        used.append(model["tally"].grad.nonzero().flatten().tolist())
    result = lambda: (used, len(loop))
    """
    used, length = check(tmp_path, SETUP, train, steps=8).load()
    assert length == 8 and len(set(map(tuple, used))) == 8 and min(map(min, used)) >= 20
    assert all(len({*used[n], *used[n + 1]}) == 12 for n in range(0, 8, 2))


def test_workers_follow_one_order_even_if_the_sampler_has_no_seed(tmp_path):
    train = """
    class Unseeded:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(40))
    model = nn.ParameterDict({"tally": torch.zeros(40)})
    run.track(model=model)
    cut = dict(sampler=Unseeded(), batch_size=5, micro_batch_size=1)
    for step in run.steps(range(40), epochs=2, **cut):
        step.backward(lambda ids: 5 * model["tally"][ids].mean())
    found = run.predict(range(40), lambda ids: ids, **cut)
    result = lambda: (model["tally"].grad.round().tolist(), found.sort().values.tolist())
    """
    assert upset(tmp_path, script(train), 2, 5, 11).load() == ([2] * 40, list(range(40)))


def test_evaluate_and_predict_take_a_loader():
    train = """
    loader = DataLoader(data, batch_sampler=[[5, 1, 7], [2], [9, 8]])
    ids = run.predict(loader, lambda b: b[1], micro_batch_size=2)
    mean = run.evaluate(DataLoader(data, 7), lambda b: {"y": b[1].mean()})["y"]
    result = lambda: (ids.equal(y[[5, 1, 7, 2, 9, 8]]), math.isclose(mean, y.mean()))
    """
    assert locally(SETUP, train) == (True, True)


def test_set_epoch_and_worker_init_fn_are_called():
    train = """
    class Opened(Dataset):
        __len__, __getitem__ = lambda _: 4, lambda self, index: self.first + index
    def begin(_):
        get_worker_info().dataset.first = 10
    sampler = DistributedSampler(range(4), num_replicas=1, rank=0)
    loader = DataLoader(Opened(), 4, sampler=sampler, num_workers=1, worker_init_fn=begin)
    found = []
    for step in run.steps(loader, epochs=3):
        found.append(step._batch.micro_batch(0).tolist())
    expected = [sampler.set_epoch(n) or [10 + it for it in sampler] for n in range(3)]
    result = lambda: (found, expected)
    """
    found, expected = locally(SETUP, train)
    assert found == expected and found[0] != found[1]


def test_a_dict_of_loaders_gives_a_batch_of_each():
    train = """
    backwards = DataLoader(range(6), 4, sampler=[5, 4, 3, 2, 1, 0])
    loaders = {"a": backwards, "b": DataLoader(range(10, 15), 3)}
    found = [step._batch.micro_batch(0) for step in run.steps(loaders, epochs=1)]
    result = lambda: [{name: it.tolist() for name, it in batch.items()} for batch in found]
    """
    expected = [{"a": [5, 4, 3, 2], "b": [10, 11, 12]}, {"a": [1, 0], "b": [13, 14, 10]}]
    assert locally(SETUP, train) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("DataLoader(data, 4), batch_size=8", "Set batch_size in the DataLoader"),
        ("DataLoader(data, None)", "With batch_size=None"),
        ("type('Own', (DataLoader,), {'__iter__': lambda _: 0})(data)", "an __iter__ of its own"),
        ("DataLoader(data, 4, sampler=DistributedSampler(data, 2, 0))", "one of 2 parts"),
        ("data, sampler=iter(range(9)), batch_size=4", "must start afresh"),
        ("data, sampler=[1], batch_size=4, shuffle=True", "sampler cannot be used with shuffle"),
        ("data, batch_sampler=[[1]], batch_size=4", "cannot be used with batch_size"),
        ("data, batch_sampler=[[]]", "gives no batch"),
        ("data, sampler=Endless(), batch_size=4", "more than 1,000 samples in an epoch"),
        ("iter(x), sampler=[1], batch_size=4", "is a stream"),
        ("{'a': DataLoader(x, 4), 'b': DataLoader(x, 4, sampler=[1])}", "Only the first dataset"),
        ("data", "Give batch_size"),
    ],
)
def test_what_cannot_be_followed_is_named(arguments, message, monkeypatch):
    monkeypatch.setattr("surefoot.training.data.samplers.MOST_INDICES", 1000)
    assert message in refusal(SETUP, f"for _ in run.steps({arguments}, micro_batch_size=2): break")


def test_a_step_may_change_a_sampler_only_at_an_epochs_end():
    train = """
    class Curriculum:
        hardest = 4
        def __iter__(self):
            for _ in range(3):
                yield [self.hardest]
    sampler, found = Curriculum(), []
    for step in run.steps(range(40), batch_sampler=sampler, micro_batch_size=1, epochs=2):
        found.append(step._batch.micro_batch(0).item())
        if step.ends_epoch:
            sampler.hardest += 1
    result = lambda: found
    """
    assert locally(train) == [4, 4, 4, 5, 5, 5]
    assert "changed sampler.hardest" in refusal(train.replace("step.ends_epoch", "True"))


STREAM = """
from surefoot.training.data import stream_state
stream_state._BUDGET = 0  # these steps are too short to pay for taking a state

class Numbers(torch.utils.data.IterableDataset):
    at = start = 0
    def state_dict(self):
        return {"at": self.at}
    def load_state_dict(self, state):
        self.start = state["at"]
    def __iter__(self):
        self.at, self.start, waiting = self.start, 0, []
        print("begins at", self.at)
        while self.at < 200:
            self.at += 1
            waiting.append(self.at - 1)
            if len(waiting) > BUFFER:
                yield waiting.pop(random.randrange(len(waiting)))
        yield from waiting

model = nn.ParameterDict({"tally": torch.zeros(200)})
run.track(model=model)
for step in run.steps(DATA, batch_size=10, micro_batch_size=5, max_steps=18, **MORE):
    step.backward(lambda ids: 10 * model["tally"][ids].mean())
result = lambda: model["tally"].grad.round().tolist()
"""


@pytest.mark.parametrize(
    ("data", "more"),
    [
        ("Numbers()", {}),
        ("Numbers()", {"loader_workers": 1}),
        ("{'a': Numbers()}", {"weights": {"a": 1}}),
    ],
    ids=["plain", "in a loader process", "in a mix"],
)
def test_a_stream_with_a_state_is_joined_and_resumed_without_reading_its_start(
    tmp_path, data, more
):
    text = script(f"BUFFER, MORE = 0, {more}", STREAM.replace("DATA", data))
    job = upset(tmp_path, text, 6, 10, 15)
    assert job.load() == [1] * 180 + [0] * 20
    starts = [int(line.split()[-1]) for line in job.lines() if line.startswith("begins at")]
    assert starts[0] == 0 and len(starts) >= 4 and min(starts[1:]) > 0, job.story()


def test_a_state_that_leaves_out_a_shuffle_buffer_is_not_trusted(tmp_path):
    text = script("BUFFER, MORE = 30, {}", STREAM.replace("DATA", "Numbers()"))
    assert upset(tmp_path, text, 6, 10, 15).load() == run(tmp_path, text).load()


def test_after_a_state_that_proves_wrong_a_stream_that_has_been_read_begins_at_its_start():
    class Numbers:
        def __init__(self):
            self.at = self.start = 0

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.start = state["at"]

        def __iter__(self):
            first, self.start = self.start, 0
            for self.at in range(first, 200):
                yield self.at

    stream = Numbers()
    assert list(islice(stream, 50))[-1] == 49
    reader = StreamReader(stream, 4, 0, ("key",), lambda: None)
    reader.open((0, 5, pack({"at": 20}, "its state"), 9, -1), 10)
    assert (reader.offset, reader.samples) == (0, [0, 1, 2, 3])


@pytest.mark.parametrize("loader_workers", [0, 1])
def test_the_probe_sees_a_streams_loss_too(loader_workers):
    train = f"""
    run.track(model=model)
    stream = type("Stream", (IterableDataset,), {{"__iter__": lambda _: iter(data)}})()
    loader = DataLoader(stream, 8, num_workers={loader_workers})
    for step in run.steps(loader, micro_batch_size=4, max_steps=1):
        step.backward(lambda b: loss_fn(b).sqrt())
    """
    assert "depends on how the batch is cut" in refusal(SETUP, train)
