"""Ray imports this in each worker of a node, as `ray_node_env` in devices.py asks."""

import os

if os.environ["TEST_DEVICE"] == "fake":
    from tests.support import fake_gpu

    fake_gpu.install()
if len(set(os.environ["TEST_GPUS"].split(","))) == 1:
    os.environ["NCCL_HOSTID"] = str(os.getpid())
