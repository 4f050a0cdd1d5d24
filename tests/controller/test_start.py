"""A server that cannot start says what to change, before it starts anything."""

import socket

import pytest

from surefoot.settings import ServerSettings
from surefoot_api import server


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    monkeypatch.setattr(
        server, "ControllerProcess", lambda *_: pytest.fail("it would have started Ray")
    )
    monkeypatch.setattr(server.logging, "basicConfig", lambda **_: None)

    def refusal(**settings):
        with pytest.raises(server.CannotStart) as refused:
            server.serve(ServerSettings(**{"home": tmp_path, "port": 0, **settings}))
        return str(refused.value)

    return refusal


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"ray_address": "ray://127.0.0.1:10001"}, "HOST:PORT"),
        ({"ray_address": "127.0.0.1:6379", "cpus": 2}, "size embedded Ray"),
        ({"database": "mysql://127.0.0.1/surefoot"}, "postgresql://"),
    ],
)
def test_bad_flags(refusal, settings, advice):
    assert advice in refusal(**settings)


@pytest.mark.parametrize(
    ("groups", "advice"),
    [("[", "not valid JSON"), ('[{"name": "a", "cpus": 1}]', "SUREFOOT_NODE_GROUPS.0.max_nodes")],
)
def test_bad_node_groups(refusal, monkeypatch, groups, advice):
    monkeypatch.setenv("SUREFOOT_NODE_GROUPS", groups)
    assert advice in refusal()


def test_a_port_or_a_home_that_cannot_be_used(refusal, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --host or --port" in refusal(port=taken.getsockname()[1])
    (tmp_path / "file").touch()
    assert "as --home" in refusal(home=tmp_path / "file")
