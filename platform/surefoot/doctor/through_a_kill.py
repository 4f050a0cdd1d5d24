"""The job that trains one model twice: undisturbed, and through its leader's death."""

import copy
import os
import signal
import socket

import torch
from torch import nn

import surefoot
from surefoot.doctor.findings import PREFIX

_STEPS, _KILLED_AT = 12, 6


def main() -> None:
    run = surefoot.init()
    data = torch.randn(32, 16)
    calm = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16)).to(run.device)
    models = nn.ModuleList([calm, copy.deepcopy(calm)])
    opt = torch.optim.AdamW(models.parameters())
    run.track(models=models, opt=opt)

    def loss_fn(batch: torch.Tensor) -> torch.Tensor:
        return (models[step.index // _STEPS](batch) - batch.sin()).square().mean()

    steps = run.steps(data, batch_size=32, micro_batch_size=8, epochs=2 * _STEPS, shuffle=False)
    for step in steps:
        if step.index == _STEPS + _KILLED_AT and run.once(_process) == _process():
            os.kill(os.getpid(), signal.SIGKILL)
        opt.zero_grad()
        step.backward(loss_fn)
        opt.step()
    if run.is_leader:
        pairs = zip(*(model.parameters() for model in models), strict=True)
        print(PREFIX + ("same" if all(torch.equal(*pair) for pair in pairs) else "different"))


def _process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()
