import pytest

pytest.register_assert_rewrite("tests.support")


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("cuda"):
        import torch

        needed = marker.kwargs.get("devices", 1)
        if torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} CUDA device(s)")
