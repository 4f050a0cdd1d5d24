import pytest

from surefoot.doctor import findings

NODE = {"gpus": 0}
SOUND = {
    "versions": {"Python": "3.11.7", "torch": "2.13.0"},
    "python": "/opt/surefoot/bin/python",
    "driver": None,
    "gpu": None,
    "logical": False,
    "shm": 8 << 30,
    "links": {"1": {"Gloo": 9e9}},
}


def problems(node=NODE, **changes):
    reports = {0: SOUND | changes, 1: SOUND, 2: SOUND}
    found = findings.of_node("a", node, reports[0], reports, {0: "a", 1: "b", 2: "c", 3: "d"})
    return [(it.check, it.status) for it in found if it.status != "ok"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"versions": {"Python": "3.11.7", "torch": "2.11.0"}}, [("versions", "fault")]),
        ({"driver": "driver 550"}, [("GPU", "warning")]),
        ({"node": {"gpus": 2}, "logical": True}, [("GPU", "warning")]),
        ({"node": {"gpus": 2}}, [("GPU", "skipped")]),
        ({"node": {"gpus": 2}, "gpu": "H100", "driver": "driver 580"}, []),
        ({"shm": 64 << 20}, [("/dev/shm", "fault")]),
        ({"links": {"1": {"Gloo": 1e8}}}, [("link to b", "warning")]),
        ({"links": {"1": {"error": "no answer"}}}, [("link to b", "fault")]),
        ({"links": {"3": {"error": "no answer"}}}, []),  # d's own job has failed
    ],
)
def test_what_a_report_means(changes, expected):
    assert problems(**changes) == expected
