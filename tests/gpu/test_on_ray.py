"""The one test of this folder that needs Ray: its actors, and Surefoot's collective backend."""

import pytest

from tests.support import devices
from tests.support.examples import calm_and_disturbed
from tests.support.ray_attempts import RayDriver

pytest.importorskip("ray")


@pytest.mark.ray
def test_the_demo_trains_through_a_grow_a_kill_and_a_shrink_on_ray(tmp_path):
    from surefoot_harness.ray_cluster import RayCluster

    with RayCluster(devices.ray_node_env(), cpus=4, gpus=2) as cluster:
        ray = RayDriver(cluster, cluster.head.id)
        try:
            more = {"begin": ray.begin, "resources": {"cpu": 1, "gpu": 1}}
            _, job = calm_and_disturbed("demo", tmp_path, ["params.steps=12"], (2, 4, 6, 9), **more)
        finally:
            ray.close()
    logical = ["logical" in event.message for event in job.events("warning")]
    assert logical == ([True] if devices.chosen == "cpu" else []), job.story()
