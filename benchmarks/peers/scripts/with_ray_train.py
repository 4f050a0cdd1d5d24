"""Ray Train's elastic trainer, on a cluster of its own. The harness sets `loopback_env`."""

import os
import sys
import tempfile
import time
from pathlib import Path

import ray.train
import torch
from ray.train.torch import TorchTrainer, get_device
from with_ddp import train
from work import Work, read_plan

from surefoot_actors.cluster import LocalNode


def on_each_worker():
    def save(state):
        checkpoint = None
        if ray.train.get_context().get_world_rank() == 0:
            folder = tempfile.mkdtemp(dir=plan.folder)
            torch.save(state, Path(folder, "checkpoint.pt"))
            checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report(
            {}, checkpoint, checkpoint_upload_mode=ray.train.CheckpointUploadMode.ASYNC
        )

    last = ray.train.get_checkpoint()
    train(Work(plan, get_device()), last and Path(last.path, "checkpoint.pt"), save)


plan = read_plan(sys.argv[1])
if plan.checkpoint_every:
    # How soon a death is seen, and a checkpoint taken in. The default is 2 s.
    os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.2"
gpus = plan.workers * plan.cuda
LocalNode(Path(os.environ["RAY_TMPDIR"], "ray"), cpus=plan.workers, gpus=gpus).connect()
(plan.folder / "submitted").write_text(str(time.monotonic()))
TorchTrainer(
    on_each_worker,
    scaling_config=ray.train.ScalingConfig(
        num_workers=(1, plan.workers),
        use_gpu=plan.cuda,
        resources_per_worker={"CPU": 1} | ({"GPU": 1} if plan.cuda else {}),
    ),
    run_config=ray.train.RunConfig(
        storage_path=str(plan.folder / "storage"),
        failure_config=ray.train.FailureConfig(max_failures=-1),
        checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
    ),
).fit()
