"""The codec, and the stored form that every later release must open."""

import math
import shutil
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch

from surefoot.checkpoints import catalog
from surefoot.checkpoints.codec import Encoder, Spares, UnsupportedState, pack, save_tensors, unpack
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.storage import Storage
from tests.support.cases import assert_close, reference, script
from tests.support.jobs import Job, run

FORMAT_1 = Path(__file__).parent / "format-1"

PLAIN = [
    None,
    [True, 2**80, -0.0, "é\ud800", b"\0\xff", b"", 1 - 2j, range(1, 9, 2)],
    [math.inf, -math.inf, math.nan],
    {(1, "a"): {2.5: frozenset([3])}, None: {4}, "tensor": [0, None, False]},
    OrderedDict(b=1, a=(2,)),
    Counter(a=2),
    defaultdict(list, {1: [2]}),
    deque([1, 2], maxlen=3),
    [torch.Size([2, 3]), torch.bfloat16, torch.device("cpu"), Path("a/b")],
    [np.float32(0.1), np.arange(6).reshape(2, 3).T, np.array(["ab", "c"]), np.zeros((0, 2))],
]
TENSORS = [
    torch.tensor(1.5),
    torch.zeros(0, 3),
    torch.arange(6).view(2, 3).T,
    torch.arange(10.0)[::3],
    torch.ones(1).expand(2, 2),
    torch.arange(24.0).view(1, 2, 3, 4).to(memory_format=torch.channels_last),
    torch.tensor([True, False]),
    torch.tensor([math.nan, 1], dtype=torch.bfloat16),
    torch.tensor([1 + 2j]).conj(),
    torch.eye(3).to_sparse(),
]


@pytest.mark.parametrize("value", PLAIN, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_with_its_types(value):
    assert repr(unpack(pack(value, "it"))) == repr(value)


@pytest.mark.parametrize("tensor", TENSORS)
def test_a_tensor_comes_back(tensor):
    torch.testing.assert_close(unpack(pack(tensor, "it")), tensor, rtol=0, atol=0, equal_nan=True)


def test_ties_and_memory_order_are_kept():
    images = TENSORS[5]
    first, second, row = unpack(pack([images, images.detach(), images[0, 0]], "it"))
    assert first is second and first.stride() == images.stride()
    assert torch.equal(row, images[0, 0])


@pytest.mark.parametrize("value", [print, object(), np.array([None]), defaultdict(lambda: 0)])
def test_anything_else_is_refused_by_its_path(value):
    with pytest.raises(UnsupportedState, match=r"run.state\['a'\]\[1\] is a"):
        pack({"a": [0, value]}, "run.state")


def test_a_copy_is_safe_from_later_steps():
    live = [torch.full((20,), float(n)) for n in range(23)]
    taken = Snapshot.of(live, "all")
    for tensor in live:
        tensor.zero_()
    assert [int(tensor[0]) for tensor in taken.part("value")] == list(range(23))


def test_a_copy_takes_each_spare_of_its_shape_and_type_once():
    with torch.inference_mode():
        first = Encoder(copy=True)
        first.encode([torch.zeros(2, 3), torch.zeros(4)], "first")
    live = [torch.rand(3, 2).T, torch.rand(2, 6)[:, ::2], torch.rand(2, 3), torch.arange(4)]
    second = Encoder(copy=True, spares=Spares(first.tensors))
    taken = Snapshot({"all": second.encode(live, "all")}, second.tensors)
    assert [any(new is old for old in first.tensors) for new in second.tensors] == [0, 1, 0, 0]
    torch.testing.assert_close(taken.part("all"), live, rtol=0, atol=0)


def test_a_state_that_was_read_is_freed_without_a_collection():
    encoder = Encoder(copy=True)
    taken = Snapshot({"it": encoder.encode(torch.ones(3), "it")}, encoder.tensors)
    stored = weakref.ref(taken.tensors[0])
    taken.part("it")
    del taken, encoder
    assert stored() is None


def test_the_safetensors_library_can_map_a_shard(tmp_path):
    tensors = [torch.ones(3, dtype=kind) for kind in (torch.bool, torch.float16, torch.float64)]
    (tmp_path / "shard").write_bytes(b"".join(save_tensors(dict(enumerate(tensors, 9)))))
    loaded = safetensors.torch.load_file(tmp_path / "shard")
    torch.testing.assert_close(loaded, dict(zip(["9", "10", "11"], tensors, strict=True)))


# Stopped at step 7 of 10, in its second loop. It holds each kind of state that the format has.
SETUP = """
x, y = torch.linspace(-1, 1, 120).view(20, 3, 2), torch.linspace(0, 1, 60).view(20, 3, 1)
model = nn.GRU(2, 1, batch_first=True)
for number, parameter in enumerate(model.parameters()):
    nn.init.constant_(parameter, 0.1 * number - 0.1)
opt = torch.optim.Adam(model.parameters(), lr=0.05)
schedule = torch.optim.lr_scheduler.MultiStepLR(opt, [3, 8])
"""
TRAIN = """
def loss_fn(batch, state):
    outputs, state = model(batch[0], state)
    return {"loss": F.mse_loss(outputs, batch[1]), "carry": state}

run.track(model=model, opt=opt, schedule=schedule)
data, cut = TensorDataset(x, y), dict(batch_size=4, micro_batch_size=2, contiguous=True)
for epoch in range(2):
    for step in run.steps(data, epochs=1, **cut):
        opt.zero_grad(); step.backward(loss_fn, carry=True); opt.step(); schedule.step()
        run.state[epoch, "last"] = step.index
        if step.index == 1 and run.is_leader:
            (run.output_dir / "note.txt").write_text("kept")
    run.log(**run.evaluate(data, loss_fn, carry=True, **cut))
assert run.state == {(0, "last"): 4, (1, "last"): 9}
"""
REFERENCE = """
for epoch in range(2):
    state = None
    for t in range(5):
        outputs, state = model(x[t::5], state)
        opt.zero_grad(); F.mse_loss(outputs, y[t::5]).backward(); opt.step(); schedule.step()
        state = state.detach()
"""


def test_a_new_job_starts_from_a_checkpoint_of_format_1(tmp_path):
    source = SimpleNamespace(storage=Storage(str(FORMAT_1)))
    job = run(tmp_path, script(SETUP, TRAIN), 2, source=source, start_from={"job": "old"})
    assert job.artifact("note.txt") == b"kept"
    assert_close(job.load(), reference(SETUP, REFERENCE))


def test_format_1_cannot_tell_a_changed_setting_and_so_the_spec_must_choose(tmp_path):
    source = SimpleNamespace(storage=Storage(str(FORMAT_1)))
    changed = SETUP.replace("lr=0.05", "lr=0.02").replace("[3, 8]", "[3, 9]")
    text = script(changed, TRAIN, "result = lambda: opt.param_groups[0]['lr']")
    with Job(tmp_path, text, source=source, start_from={"job": "old"}) as job:
        reason = job.fail().reason
    assert "initial_lr is 0.05 there and 0.02 here" in reason and "milestones" in reason
    assert "last_epoch" not in reason and "start_from.settings" in reason
    for choice, rate in {"new": 0.0002, "saved": 0.0005}.items():
        job = run(tmp_path, text, source=source, start_from={"job": "old", "settings": choice})
        assert job.load() == pytest.approx(rate)


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    with Job(tmp_path, script(SETUP, TRAIN), 2) as job:
        shutil.copytree(FORMAT_1, job.storage.url, dirs_exist_ok=True)
        assert [(m.format, m.step) for m in catalog.list_checkpoints(job.storage)] == [(1, 7)]
        job.resume(2)
        job.succeed()
    assert [event.step for event in job.events("resumed")] == [7]
    assert job.artifact("note.txt") == b"kept"
    assert_close(job.load(), reference(SETUP, REFERENCE))
