import pytest

pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=("cpu", "fake", "cuda"),
        default="cpu",
        help="where jobs on plain processes train",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("device") != "cpu":
        config.hook.pytest_deselected(items=[it for it in items if it.get_closest_marker("cpu")])
        items[:] = [it for it in items if not it.get_closest_marker("cpu")]


def pytest_configure(config):
    from tests.support import devices

    devices.chosen = config.getoption("device")
    if devices.chosen == "cuda" and not devices.cuda_devices():
        raise pytest.UsageError("torch finds no GPU here. `make test-fake` needs none.")
