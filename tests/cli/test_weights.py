"""`download --weights` gives a file that plain PyTorch loads."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from surefoot.checkpoints import catalog
from surefoot.checkpoints.snapshot import Snapshot
from tests.support.cases import assert_close, reference, script
from tests.support.jobs import run
from tests.support.verbs import cli

pytest_plugins = ["tests.support.service"]

MODEL = """
model = nn.ModuleDict({"conv": nn.Conv2d(2, 3, 2), "norm": nn.BatchNorm2d(3), "a": nn.Linear(3, 3)})
model["tied"] = model["a"]
model.to(memory_format=torch.channels_last)
model.register_buffer("half_sized", torch.ones(3, dtype=torch.bfloat16))
"""
TRAIN = """
opt = torch.optim.Adam(model.parameters())
run.track(net=model, opt=opt)
for step in run.steps(torch.randn(8, 2, 2, 2), batch_size=4, micro_batch_size=2, max_steps=3):
    step.backward(lambda b: model["a"](model["norm"](model["conv"](b)).flatten(1)).square().mean())
    opt.step()
    step.log(score=-abs(step.index - 1))
model["a"].bias.data += 1
"""


def copied_in(api, folder):
    shutil.copytree(folder, api.service.storage.job(job := api.submit()).url, dirs_exist_ok=True)
    return job


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    policy = {"keep_best": {"metric": "score", "goal": "maximize"}}
    return run(tmp_path_factory.mktemp("trained"), script(MODEL, TRAIN), checkpoint=policy)


def test_the_file_has_the_weights_that_the_script_ended_with(api, trained, tmp_path):
    job = copied_in(api, trained.storage.url)
    assert "after step 3" in cli("download", job, "--weights", "net", "-o", tmp_path / "out").stderr
    (file,) = (tmp_path / "out").iterdir()
    model = reference(MODEL, "result = lambda: model")
    model.load_state_dict(safetensors.torch.load_file(file))
    assert_close(model.state_dict(), trained.load(), 0)

    best = "download", job, "--weights", "net", "-o", tmp_path / "out", "--checkpoint", "best"
    assert "--overwrite" in cli(*best, code=1).stderr
    assert "after step 2" in cli(*best, "--overwrite").stderr
    assert safetensors.torch.load_file(file)["norm.num_batches_tracked"] == 2
    assert "the best, with" in cli("checkpoints", job).stdout


def test_a_name_that_has_no_weights_is_refused(api, trained, tmp_path):
    job, folder = copied_in(api, trained.storage.url), tmp_path / "out"
    assert (
        "holds: net, opt" in cli("download", job, "--weights", "model", "-o", folder, code=1).stderr
    )
    assert "not a module" in cli("download", job, "--weights", "opt", "-o", folder, code=1).stderr
    assert not list(folder.iterdir())


def test_a_checkpoint_of_format_1_has_weights_too(api, tmp_path):
    job = copied_in(api, Path(__file__).parents[1] / "checkpoints" / "format-1")
    cli("download", job, "--weights", "model", "-o", tmp_path)
    (manifest,) = catalog.list_checkpoints(storage := api.service.storage.job(job))
    expected = Snapshot.read(storage, manifest.folder, manifest).part("object/model")
    torch.testing.assert_close(
        safetensors.torch.load_file(tmp_path / "model.safetensors"), expected
    )


def test_a_damaged_newest_checkpoint_is_refused_at_submission(api):
    job = api.submit()
    api.checkpoint(job, 5), api.checkpoint(job, 9)
    api.service.storage.job(job).write("shared/00000009-weights", b"damaged")
    refused = api.post_job(start_from=job)
    assert refused.status_code == 422 and "set start_from.step to 5" in refused.text
    started = api.submit(start_from={"job": job, "step": 5})
    assert catalog.read_manifest(api.service.storage.job(started), catalog.START).step == 5
    assert (
        "needs checkpoint.keep_best" in api.post_job(start_from={"job": job, "step": "best"}).text
    )
