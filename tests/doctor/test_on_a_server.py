import pytest

from surefoot_harness.server import Server
from tests.support.verbs import as_json, cli

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(600)]


def test_it_passes_on_a_local_cpu_server(tmp_path, monkeypatch):
    with Server(tmp_path / "home", "--cpus", 1, "--gpus", 0) as server:
        monkeypatch.setenv("SUREFOOT_HOME", str(server.home))
        result = as_json("doctor")
        checks = {it["check"]: it["status"] for it in result["findings"]}
        assert checks == dict.fromkeys(
            ["versions", "GPU", "/dev/shm", "storage", "exact job"], "ok"
        )
        assert result["ok"] and not list(server.client.jobs())


@pytest.mark.long
def test_a_gpu_that_torch_cannot_use_is_a_fault(tmp_path, monkeypatch):
    real = {"SUREFOOT_LOGICAL_GPUS": "0"}  # as if the machine had a card
    with Server(tmp_path / "home", "--cpus", 1, "--gpus", 1, env=real) as server:
        monkeypatch.setenv("SUREFOOT_HOME", str(server.home))
        printed = cli("doctor", code=1).stdout
        assert "torch cannot use the GPU" in printed and ", GPU: Install" in printed
