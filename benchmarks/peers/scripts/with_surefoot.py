import sys

from torch.utils.data import TensorDataset
from work import Work, read_plan

import surefoot

run = surefoot.init()
work = Work(read_plan(sys.argv[1]), run.device)
run.track(model=work.model, opt=work.opt)

for step in run.steps(
    TensorDataset(work.inputs, work.labels),
    batch_size=work.batch_size,
    micro_batch_size=work.micro_batch_size,
    shuffle=False,
):
    began = work.clock()
    work.opt.zero_grad()
    loss = step.backward(work.loss)
    work.opt.step()
    step.log(loss=loss)
    work.finished(step.index, began, loss)
