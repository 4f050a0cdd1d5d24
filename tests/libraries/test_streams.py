"""Streams of Hugging Face's `datasets` and of torchdata go on from their state."""

import pytest

from surefoot.training.data.stream_state import StreamReader
from surefoot.training.variables.script_variables import Watch
from tests.support.cases import script, upset

HUGGING_FACE = """
import datasets
def numbers(shards):
    for shard in shards:
        for number in range(shard, shard + 20):
            print("read", number)
            yield {"id": number}
shards = {"shards": list(range(0, 200, 20))}
stream = datasets.IterableDataset.from_generator(numbers, gen_kwargs=shards)
"""
NODES = """
from torchdata import nodes
def note(number):
    print("read", number)
    return {"id": number}
stream = nodes.Loader(nodes.Mapper(nodes.IterableWrapper(range(200)), note))
"""


def read(source, epoch, bookmark, batches):
    """Each batch's ids, and the last bookmark. Nothing else passes between two of these."""
    reader, found = StreamReader(source, 10, epoch, (0,), lambda: None), []
    reader.open(bookmark, bookmark[3] if bookmark else 0)
    while reader.samples and len(found) < batches:
        if not bookmark or reader.offset >= bookmark[3]:
            found.append([it["id"] for it in reader.samples])
        reader.advance()
    reader.close()
    return found, reader.bookmark()


@pytest.mark.parametrize(
    ("setup", "seeks"),
    [
        (HUGGING_FACE, True),
        (HUGGING_FACE + "stream = stream.shuffle(seed=1, buffer_size=30)", False),
        (NODES, True),
    ],
    ids=["datasets", "datasets with a shuffle buffer", "torchdata"],
)
def test_a_bookmark_gives_the_rest_of_the_epoch_and_then_all_of_it(
    setup, seeks, capsys, monkeypatch
):
    monkeypatch.setattr("surefoot.training.data.stream_state._BUDGET", 0)

    def new():
        exec(setup, names := {})
        return names["stream"]

    whole, _ = read(new(), 0, None, 99)
    _, bookmark = read(new(), 0, None, 12)
    capsys.readouterr()
    assert read(resumed := new(), 0, bookmark, 99)[0] == whole[12:]
    assert ("read 0\n" not in capsys.readouterr().out) == seeks
    assert read(resumed, 0, None, 99)[0] == whole


@pytest.mark.slow
def test_a_job_over_a_hugging_face_stream_reads_its_start_once(tmp_path):
    train = """
    from surefoot.training.data import stream_state
    stream_state._BUDGET = 0  # these steps are too short to pay for taking a state
    model = nn.ParameterDict({"tally": torch.zeros(200)})
    run.track(model=model)
    loader = torch.utils.data.DataLoader(stream, batch_size=10)
    for step in run.steps(loader, micro_batch_size=5, epochs=1):
        step.backward(lambda b: 10 * model["tally"][b["id"]].mean())
    result = lambda: model["tally"].grad.round().tolist()
    """
    job = upset(tmp_path, script(HUGGING_FACE, train), 8, 12, 16)
    assert job.load() == [1] * 200 and job.lines().count("read 0") == 1


@pytest.mark.slow
@pytest.mark.parametrize("shuffled", ["stream.shuffle(seed=1", "in_one_shard.shuffle(seed=None"])
def test_take_and_skip_of_a_shuffled_stream_do_not_overlap(tmp_path, shuffled):
    train = f"""
    in_one_shard = datasets.Dataset.from_dict({{"id": range(200)}}).to_iterable_dataset()
    stream = {shuffled}, buffer_size=30)
    held_out, rest = stream.take(40), stream.skip(40)
    model = nn.ParameterDict({{"tally": torch.zeros(200)}})
    run.track(model=model)
    for step in run.steps(rest, batch_size=10, micro_batch_size=5, epochs=1):
        step.backward(lambda b: 10 * model["tally"][b["id"]].mean())
    tested = run.predict(held_out, lambda b: b["id"], micro_batch_size=10).tolist()
    result = lambda: [model["tally"].grad.round().tolist(), tested, [it["id"] for it in held_out]]
    """
    tally, tested, plainly = upset(tmp_path, script(HUGGING_FACE, train), 4, 8, 12).load()
    assert tested == plainly and tally == [int(it not in tested) for it in range(200)]


def test_reading_a_hugging_face_stream_does_not_change_it():
    exec(HUGGING_FACE + "stream = stream.shuffle(seed=1, buffer_size=30).skip(3)", names := {})
    data = {"dataset": names["stream"]}
    next(samples := iter(names["stream"]))
    watch = Watch(data)
    assert len(list(samples)) == 196 and not watch.changes(data)
    names["stream"].set_epoch(1)
    assert watch.changes(data)
