"""Each learns, and ends with the same weights through a kill and two resizes."""

import math
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.examples import calm_and_disturbed, example
from tests.support.needs import need


def test_the_lstm(tmp_path):
    small = ["params.limit=20000", "params.width=32", "params.epochs=2", "params.lr=2e-2"]
    calm, job = calm_and_disturbed("lstm", tmp_path, small, [3, 9, 12, 24])
    first, second = job.metric("test_loss").values()
    assert second < first < math.log(30)  # guessing among its characters would give about 4.4
    assert job.metric("test_loss") == calm.metric("test_loss")


@pytest.mark.slow
def test_fashion_mnist(tmp_path):
    need(Path("/usr/share/datasets/fashion-mnist").exists(), "Debian's dataset-fashion-mnist")
    small = ["params.limit=2000", "params.epochs=2"]
    calm, job = calm_and_disturbed("fashion_mnist", tmp_path, small, [3, 9, 12, 24])
    assert job.metric("accuracy") == calm.metric("accuracy")
    assert job.metric("accuracy")[31] > 0.6


def test_the_contrastive_encoders(tmp_path):
    small = ["params.steps=40", "params.batch_size=96", "params.width=24", "params.lr=1e-2"]
    calm, job = calm_and_disturbed("contrastive", tmp_path, small, [3, 9, 12, 24])
    assert job.metric("in_top_10") == calm.metric("in_top_10")
    assert job.metric("in_top_10")[40] > 1.5 * job.metric("by_chance")[40]


@pytest.mark.slow
@pytest.mark.long
def test_the_sharded_transformer_trains_under_a_limit_that_it_fails_under_unsharded(tmp_path):
    with example("sharded", tmp_path, 1, ["shard=off"]) as job:
        assert "past the memory_limit of 1.00 GiB" in job.fail().reason
    with example("sharded", tmp_path, 5, ["params.steps=6"], breakpoints=[2, 4]) as job:
        job.orders = replace(job.orders, most=8)
        job.kill(job.run_to(2).workers[0])
        job.run_to(4)
        job.resize(6)
        job.succeed()
    assert len(job.events("worker_lost")) == 1 and len(job.events("worker_joined")) == 7
    assert not job.events("rollback") and job.metric("loss")[5] < 0.8 * job.metric("loss")[0]
    assert len(job.artifact("model.safetensors")) > 200e6
