"""Each worker keeps to one core, and one of them may have to share its core with busy loops."""

import os
import subprocess
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset
from work import MODELS

import surefoot

run = surefoot.init()
try:  # the first worker to get here is the slow one
    Path(os.environ["SHARED_FOLDER"], "slow").touch(exist_ok=False)
    slow = True
except FileExistsError:
    slow = False
os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[slow]])
for _ in range(run.params["rivals"] * slow):
    subprocess.Popen(["sh", "-c", "while :; do :; done"])

model, inputs, labels = MODELS[run.params["model"]]()
opt = torch.optim.AdamW(model.parameters(), lr=1e-4)
torch.set_flush_denormal(True)
run.track(model=model, opt=opt)
size, data = len(inputs) // 16, TensorDataset(inputs, labels)

for step in run.steps(data, batch_size=size, micro_batch_size=size // 8, **run.params["steps"]):
    began = time.monotonic()
    opt.zero_grad()
    step.backward(lambda b: F.cross_entropy(model(b[0]).flatten(0, -2), b[1].flatten()))
    opt.step()
    step.log(seconds=time.monotonic() - began)
