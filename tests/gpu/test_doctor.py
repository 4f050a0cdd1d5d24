import pytest

from tests.support import devices

pytest.importorskip("ray")


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.long
def test_the_doctor_passes_on_two_nodes_with_a_gpu_each(tmp_path):
    from surefoot.doctor.examination import examine
    from surefoot_harness.ray_cluster import RayCluster
    from surefoot_harness.server import Server
    from surefoot_harness.waiting import until

    env = devices.ray_node_env()
    with RayCluster(env) as cluster:
        for name in env.get("CUDA_VISIBLE_DEVICES", "0,1").split(","):
            assert cluster.add_node(1, 1, env={"CUDA_VISIBLE_DEVICES": name}).id
        with Server(tmp_path / "home", cluster=cluster) as server:
            until(lambda: len(server.client.cluster()["nodes"]) == 3)
            found = examine(server.client, print)
    assert not [it for it in found if it.status == "fault"] and found[-1].status == "ok"
    links = [it.detail for it in found if it.check.startswith("link")]
    assert ["NCCL" in it for it in links] == [devices.chosen != "cpu"] * 2
