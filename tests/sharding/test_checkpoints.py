"""A checkpoint is written by the holders, and opens at any level."""

from dataclasses import replace

import pytest
import safetensors.torch
import torch

from surefoot.checkpoints import catalog
from surefoot.checkpoints.weights import write_weights
from tests.support import cases
from tests.support.cases import assert_close, script
from tests.support.jobs import Job, run

# Two of its tensors are large enough for a file of their own, and one has another memory order.
MODEL = """
from surefoot.training.state import journal, loop_end
from surefoot.workers.elastic import start_state
journal.HELD_BYTES = start_state.HELD_BYTES = loop_end._SMALL = 0

def make():
    layers = nn.Conv2d(2, 4, 3), nn.Flatten(), nn.Linear(400, 400), nn.Tanh(), nn.Linear(400, 400)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)

model, data, seen = run.build(make), torch.randn(8, 2, 12, 12), []
opt = torch.optim.AdamW(model.parameters(), 0.001)
run.track(model=model, opt=opt)
for steps in (2, 2, run.params.get("last", 4)):
    for step in run.steps(data, batch_size=4, micro_batch_size=1, max_steps=steps):
        opt.zero_grad(); step.backward(lambda batch: model(batch).square().mean()); opt.step()
    seen.append(f"{model[2].weight.sum().item()}")
    print("after a loop", len(seen), seen[-1])
run.save(model, run.output_dir / "model.safetensors")
"""
TEXT = script(MODEL)


@pytest.fixture(scope="module")
def unsharded(tmp_path_factory):
    return run(tmp_path_factory.mktemp("unsharded"), TEXT, exact=True)


def test_a_checkpoint_resumes_at_any_level_and_on_any_number_of_workers(tmp_path, unsharded):
    with Job(tmp_path, TEXT, 3, [1, 3, 5, 7], exact=True, shard="full") as job:
        for step, level, workers in ((1, "optimizer", 2), (3, None, 1), (5, "full", 3)):
            job.run_to(step)
            assert job.stop().phase == "stopped", job.story()
            spec = job.launch.spec.model_validate(job.launch.spec.model_dump() | {"shard": level})
            job.launch = replace(job.launch, spec=spec)
            job.resume(workers)
        job.run_to(7)
        job.resize(4)
        job.succeed()
    assert job.report.digest == unsharded.report.digest
    assert not [it for it in job.events("warning") if "replayed" in it.message]
    # So each replay has had the weights of each loop's end.
    assert set(job.lines()) == set(unsharded.lines())


def test_each_holder_writes_its_part_and_all_ways_to_the_weights_agree(tmp_path, unsharded):
    tell = """
    from surefoot.checkpoints.writing import SnapshotWriter
    write = SnapshotWriter.write_slice
    SnapshotWriter.write_slice = lambda *it: print("writes", os.getpid()) or write(*it)
    """
    job = run(tmp_path, script(tell, MODEL), 3, exact=True, shard={"level": "full", "copies": 1})
    assert len({it for it in job.lines() if it.startswith("writes")}) == 3
    manifest, target = catalog.list_checkpoints(job.storage)[0], tmp_path / "weights.safetensors"
    assert not manifest.unstored

    def fetch(name):
        return job.storage.local_path / manifest.files[name].location(manifest.folder, name)

    write_weights("model", list(manifest.files), fetch, target)
    expected = unsharded.load()
    assert_close(safetensors.torch.load_file(target), expected, 0)
    assert_close(safetensors.torch.load(job.artifact("model.safetensors")), expected, 0)
    assert_close(job.load(), expected, 0)

    longer = {"exact": True, "params": {"last": 6}}
    whole = run(tmp_path, TEXT, **longer).report.digest
    for source, level in ((job, None), (unsharded, "full")):
        begun = run(
            tmp_path, TEXT, 3, source=source, start_from={"job": "it"}, shard=level, **longer
        )
        assert begun.report.digest == whole


def test_weights_that_change_after_the_loop_get_a_last_checkpoint(tmp_path):
    text = script(MODEL, "with torch.no_grad(): model[4].weight.fill_(2)")
    source = run(tmp_path, text, 3, shard="full")
    assert catalog.list_checkpoints(source.storage)[0].final
    only = {"job": "it", "only": ["model"]}
    first = script(MODEL.replace('(2, 2, run.params.get("last", 4))', "(0,)"))
    begun = run(tmp_path, first, 2, source=source, start_from=only, shard="full")
    assert begun.load()["4.weight"].eq(2).all()


def test_a_state_that_is_not_finite_on_one_holder_is_not_saved(tmp_path):
    train = """
    opt = torch.optim.Adam(model.parameters())
    run.track(model=model, opt=opt)
    for step in run.steps(data, batch_size=4, micro_batch_size=1, epochs=2):
        opt.zero_grad(); step.backward(loss_fn); opt.step()
        if step.index == 4:
            opt.state[model[2].bias]["exp_avg"].fill_(math.nan)
    """
    spec = {"shard": {"level": "full", "copies": 1}, "checkpoint": {"every_steps": 1}}
    job = cases.failure(tmp_path, cases.REGRESSION, train, workers=3, **spec)
    assert "NaN or infinite" in job.report.reason
    assert catalog.list_checkpoints(job.storage)[0].step == 4


def test_a_model_is_built_with_its_own_bits_and_without_its_memory(tmp_path):
    setup = """
    from surefoot import linux
    before = linux.own_memory()
    model = run.build(lambda: nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(32))))
    grown = linux.own_memory() - before
    result = lambda: (grown, model[31].weight, torch.rand(1))
    """
    plain, sharded = (run(tmp_path, script(setup), shard=it, device="cpu") for it in (None, "full"))
    (whole, *expected), (grown, *built) = plain.load(), sharded.load()
    assert whole > 250 << 20 and grown < 64 << 20
    assert all(map(torch.equal, built, expected))
