"""One torchft replica. Its DDP wrapper asserts when a peer dies, so this calls the manager."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta

import torch
import torchft
from torch.distributed import TCPStore
from work import Work, read_plan

plan, replica = read_plan(sys.argv[1]), int(sys.argv[2])
device = torch.device(f"cuda:{replica}" if plan.cuda else "cpu")
if plan.cuda:
    torch.cuda.set_device(device)
work = Work(plan, device)

# One reduction for all gradients, as DDP's buckets have.
parameters = list(work.model.parameters())
sizes = [parameter.numel() for parameter in parameters]
gradients = torch.zeros(sum(sizes), device=device)
for parameter, part in zip(parameters, gradients.split(sizes), strict=True):
    parameter.grad = part.view_as(parameter)

# The first replicas start together, or the quickest would train alone for a while.
(plan.folder / f"ready-{os.getpid()}").touch()
while len(list(plan.folder.glob("ready-*"))) < plan.workers:
    time.sleep(0.002)

store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
# This timeout outlasts a freeze between turns. A death is seen at once, as its connections close.
group = torchft.ProcessGroupNCCL if plan.cuda else torchft.ProcessGroupGloo
manager = torchft.Manager(
    pg=group(timeout=timedelta(seconds=60)),
    load_state_dict=work.load,
    state_dict=work.state,
    min_replica_size=1,
    rank=0,
    world_size=1,
    store_addr="127.0.0.1",
    store_port=store.port,
    hostname="127.0.0.1",
    replica_id=f"replica{replica}",
    init_sync=False,
)

leaving = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: leaving.set())
while not leaving.is_set():
    began, total = work.clock(), 0.0
    manager.start_quorum()
    gradients.zero_()
    # A replica keeps its share when others are lost, so the batch shrinks.
    share = work.share(manager.current_step(), replica, plan.most_workers)
    for batch in share:
        loss = work.loss(batch) / len(share)
        loss.backward()
        total += loss.detach()
    manager.allreduce(gradients).wait()
    if manager.should_commit():
        work.opt.step()
        part = manager.num_participants() / plan.most_workers
        work.finished(manager.current_step() - 1, began, total, part)
manager.shutdown(wait=False)
os._exit(0)
