"""The real DistilGPT2 on real Ray. What the examples list under `pip` is installed already."""

import json
import shutil

import pytest
from safetensors.torch import load

from surefoot_harness.ray_cluster import RayCluster
from tests.support.examples import ROOT, calm_and_disturbed, example
from tests.support.needs import need
from tests.support.ray_attempts import RayDriver

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(1200)]

HUB = ROOT / ".tools" / "huggingface"
OFFLINE = {
    "HF_HOME": str(HUB),
    "HF_HUB_OFFLINE": "1",
    "PIP_NO_INDEX": "1",
}


@pytest.fixture(scope="module")
def ray():
    need((HUB / "complete").exists(), "what .ci/setup/huggingface.sh downloads")
    with RayCluster(cpus=3) as cluster:
        driver = RayDriver(cluster, cluster.head.id)
        yield {"begin": driver.begin, "env": OFFLINE, "heartbeat_timeout": 60, "patience": 600}
        driver.close()


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # gigabytes, which pytest would keep


@pytest.mark.long
def test_the_fine_tune_is_the_same_through_a_kill_and_two_resizes(ray, folder):
    small = ["steps=6", "batch_size=4", "held_out=6", "max_length=32"]
    overrides = [f"params.{setting}" for setting in small]
    calm, job = calm_and_disturbed("finetune", folder, overrides, [1, 2, 3, 5], **ray)
    before, after = job.metric("test_loss").values()
    assert after < before
    assert job.metric("test_loss") == calm.metric("test_loss")
    weights = job.artifact("model.safetensors")
    assert weights == calm.artifact("model.safetensors")
    assert "lm_head.weight" not in load(weights)  # it is left out only while it is still tied


@pytest.mark.long
@pytest.mark.parametrize("name", ["trainer_lora", "lightning_lora"])
def test_an_unchanged_lora_script_is_the_same_through_a_kill_and_two_resizes(ray, folder, name):
    overrides = ["params.steps=6", "params.length=8"]
    calm, job = calm_and_disturbed(name, folder, overrides, [1, 2, 3, 5], **ray)
    weights = job.artifact("adapter/adapter_model.safetensors")
    assert weights == calm.artifact("adapter/adapter_model.safetensors")
    assert all(it.any() for it in load(weights).values()) and len(job.metric("loss")) == 6
    assert not job.events("warning") and not job.events("params_unread")


@pytest.mark.long
def test_a_trainer_script_goes_on_from_its_checkpoint_on_fewer_workers(ray, folder):
    command = "entrypoint=train.py --steps 6 --save-steps 3 --batch-size 2 --length 16"
    with example("hf_trainer", folder, 2, [command], **ray) as job:
        saved = job.storage.local_path / "torchrun" / "checkpoint-3" / "trainer_state.json"
        workers = job.until(lambda _: saved.exists() and saved.stat().st_size).workers
        job.resize(1)
        job.kill(workers[0])
        job.succeed()
    assert [event.data["workers"] for event in job.events("script_started")] == [2, 1]
    starts = [line.split()[-1] for line in job.lines() if line.startswith("Starting from")]
    assert starts == ["distilbert/distilgpt2", "distilbert/distilgpt2", "checkpoint-3"]
    assert json.loads(job.artifact("checkpoint-6/trainer_state.json"))["global_step"] == 6
    assert load(job.artifact("final/model.safetensors"))
