"""The job that the soak disturbs. Its weights depend on every kind of state that a job has."""

import os
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import surefoot


def main() -> None:
    run = surefoot.init()
    x, unseen = torch.randn(1000, 16), torch.randn(96, 16)
    data = torch.utils.data.TensorDataset(x, x.sin().sum(1, keepdim=True), torch.arange(1000))
    test = torch.utils.data.TensorDataset(unseen, unseen.sin().sum(1, keepdim=True))
    layers = nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1)
    model = nn.Sequential(*layers)
    model.register_buffer("seen", torch.zeros(1000, dtype=torch.int64))
    opt = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, run.params["steps"])
    run.track(model=model, opt=opt, schedule=schedule)
    run.merge(model, seen="sum")
    in_steps = not run.params["asynchronous"]  # whether to evaluate and to write files there

    def loss_fn(batch: list[torch.Tensor]) -> torch.Tensor:
        if model.training:
            model.get_buffer("seen").add_(torch.bincount(batch[2], minlength=1000))
        return F.mse_loss(model(batch[0]), batch[1])

    for step in run.steps(data, batch_size=48, micro_batch_size=8, max_steps=run.params["steps"]):
        opt.zero_grad()
        step.log(loss=step.backward(loss_fn))
        opt.step()
        schedule.step()
        if in_steps and step.ends_epoch:
            step.log(**run.evaluate(test, lambda b: {"test": loss_fn(b)}, micro_batch_size=24))
        if in_steps and run.is_leader and step.index % 100 == 0:
            (run.output_dir / f"step-{step.index}.txt").write_text(str(step.index))
        if Path(os.environ.get("THROTTLE_FILE", "")).is_file():
            time.sleep(0.05)

    epochs, rest = divmod(run.params["steps"], 21)
    counts = torch.bincount(model.get_buffer("seen"))[epochs:].tolist()
    assert counts == [1000 - 48 * rest, 48 * rest], "a sample was left out, or counted twice"
    if run.is_leader:
        torch.save(model.state_dict(), run.output_dir / "model.pt")


if __name__ == "__main__":
    main()
