import os

import pytest

pytest.register_assert_rewrite("tests.support")


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("cuda"):
        import torch

        needed = marker.kwargs.get("devices", 1)
        if torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} CUDA device(s)")


@pytest.fixture(scope="session")
def need():
    """Skips a test that lacks something outside Python. In CI nothing may be missing."""

    def check(found, what):
        if not found:
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")

    return check
