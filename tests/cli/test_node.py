import socket

import pytest

from tests.support.verbs import cli


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Give --head ADDRESS on the first machine"),
        ("--head 127.0.0.1 --join 127.0.0.1", "Give --head ADDRESS on the first machine"),
        ("--join ray://127.0.0.1:10001", "is no address"),
        ("--join 127.0.0.1:99999", "is no address"),
        ("--join 127.0.0.1 --label spot", "write KEY=VALUE"),
        ("--join 127.0.0.1", "cluster-token is missing. Copy it from the head"),
        ("--head 0.0.0.0", "the one address at which the other machines reach this one"),
        ("--head 127.0.0.1:{taken}", "Cannot listen on 127.0.0.1"),
    ],
)
def test_mistakes_are_named_before_ray_starts(tmp_path, monkeypatch, words, message):
    monkeypatch.setattr("os.execv", lambda *_: pytest.fail("it went on to start Ray"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        words = words.format(taken=listener.getsockname()[1]).split()
        env = {"SUREFOOT_HOME": str(tmp_path), "RAY_AUTH_TOKEN": None}
        ran = cli("node", *words, code=2, env=env)
    assert message in " ".join(ran.output.split())
