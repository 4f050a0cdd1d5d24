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
        config.hook.pytest_deselected(items=list(filter(_is_for_cpu, items)))
        items[:] = [it for it in items if not _is_for_cpu(it)]


def _is_for_cpu(item):
    """Marked so, or run in this process by `tests.support.local`."""
    in_process = {"locally", "refusal"} & set(item.function.__code__.co_names)
    return bool(item.get_closest_marker("cpu") or in_process)


def pytest_configure(config):
    from tests.support import devices

    devices.chosen = config.getoption("device")
    if devices.chosen == "cuda" and not devices.cuda_devices():
        raise pytest.UsageError("torch finds no GPU here. `make test-fake` needs none.")
