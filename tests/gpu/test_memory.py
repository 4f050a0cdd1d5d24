"""NCCL's memory shows only in the whole GPU's figure, so nothing may run beside this."""

from tests.support.cases import OVER_GLOO, script
from tests.support.jobs import run

REGROUPING = """
import psutil
from surefoot.training.comm.transport import Transport
model = nn.Linear(1024, 1024)  # 8 MiB, in float64
opt = torch.optim.SGD(model.parameters(), lr=0.01)
run.track(model=model, opt=opt)
group, all_reduce, process = run._session.group, Transport.all_reduce, psutil.Process()

def abort_in_mid_transfer(transport, tensor):
    pending = all_reduce(transport, tensor)
    if step.index % 2 and group.rank == step.index // 2 % 2 and once(str(step.index)):
        transport.abort()
    return pending

def memory():
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info()
        return total - free
    return process.memory_info().rss if device.type == "cpu" else torch.fake.memory_allocated()

Transport.all_reduce = abort_in_mid_transfer
for step in run.steps(torch.randn(2, 1024), batch_size=2, micro_batch_size=1, max_steps=111):
    opt.zero_grad(); step.backward(lambda b: model(b).square().mean()); opt.step()
    if step.index % 2 == 0:
        files, threads = process.num_fds(), process.num_threads()
        step.log(generation=group.generation, memory=memory(), files=files, threads=threads)
"""


def test_fifty_regroupings_leave_nothing_behind(tmp_path):
    job = run(tmp_path, script(REGROUPING), 2, env=OVER_GLOO, patience=240)
    generations = list(job.metric("generation").values())
    assert generations[-1] - generations[5] == 50 and not job.events("worker_lost"), job.story()
    for name, slack in (("memory", 64 << 20), ("files", 20), ("threads", 10)):
        values = list(job.metric(name).values())
        assert min(values[-5:]) <= max(values[1:6]) + slack, (name, values)
