"""A snapshot's memory is used again only once it has been written."""

import threading
from queue import Queue
from types import SimpleNamespace

import torch

from surefoot.checkpoints import catalog
from surefoot.checkpoints.snapshot import Snapshot
from surefoot.storage import Storage
from surefoot.training.state.training_state import TrainingState
from surefoot.workers.elastic.blobs import Listing
from surefoot.workers.elastic.checkpoint_writer import CheckpointWriter, Draft
from surefoot.workers.elastic.publisher import Publisher


def test_each_checkpoint_holds_its_own_step_though_memory_is_reused(tmp_path, monkeypatch):
    job, sent, let_write = Storage(str(tmp_path)).job("job"), Queue(), threading.Event()
    write = catalog.write_file
    monkeypatch.setattr(catalog, "write_file", lambda *args: let_write.wait(30) and write(*args))
    channel, weight = SimpleNamespace(send=sent.put, latest=lambda _: None), torch.zeros(100)
    writer = CheckpointWriter(job, channel, Publisher(job, channel, str))
    state = TrainingState(torch.device("cpu"), values={"weight": weight})

    def save(step):
        weight.fill_(step)
        snapshot = state.capture(copy=True, spares=writer.take_spares())
        writer.save(Draft(str(step), step, "test", snapshot, Listing("", {})))
        return snapshot.tensors[0]

    first, second = save(1), save(2)
    let_write.set()
    writer.finish(30)
    third, fourth = save(3), save(4)
    assert first is not second and third is second and fourth is not first
    for step in (1, 2, 3, 4):
        read = Snapshot.read(job, f"checkpoints/{step}", sent.get(timeout=30).manifest)
        assert read.part("values")["weight"].tolist() == [step] * 100
