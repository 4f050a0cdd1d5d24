"""How a job's state reaches the workers that join it."""

import json
from dataclasses import replace

import pytest

from tests.support.cases import script
from tests.support.jobs import Job, run

TRAIN = """
model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1))
opt = torch.optim.AdamW(model.parameters())
run.track(model=model, opt=opt)
for step in run.steps(torch.randn(16, 256), batch_size=16, micro_batch_size=4, epochs=6):
    opt.zero_grad(); step.backward(lambda batch: model(batch).square().mean()); opt.step()
    report()
"""
STATE = 4 * 8 * (256 * 257 + 257)  # bytes of weights, gradients and two moments
REPORTING = """
import json
from tests.support.fake_gpu import kernels, nccl
torch.fake.free = run.params["free"]

def report():
    if step.index == 3:
        print(json.dumps({"to host": kernels.bytes_to_host.total(), **nccl.bytes_moved}))
"""


@pytest.mark.parametrize("room", [True, False], ids=["with room", "on a full GPU"])
def test_it_goes_from_gpu_to_gpu_and_to_newcomers_alone(tmp_path, room):
    spec = {"device": "fake", "exact": True, "params": {"free": 2 * STATE if room else STATE}}
    text = script(REPORTING, TRAIN)
    with Job(tmp_path, text, 2, [3], **spec) as job:
        job.run_to(3)
        job.resize(4)
        job.succeed()
    assert job.report.digest == run(tmp_path, text, **spec).report.digest
    figures = [json.loads(line) for line in job.lines()]
    states = sorted(
        tuple(round(each.get(name, 0) / STATE) for name in ("send", "recv", "to host"))
        for each in figures
    )
    # What the second worker got before step 0, the weights alone, rounds to 0.
    assert states == [(0, 0, 0), (0, 1, not room), (1, 0, 0), (1, 1, not room)]
    assert not any("broadcast" in each for each in figures)


def test_a_newcomer_that_has_it_passes_it_on_when_the_source_dies(tmp_path):
    dying = """
    import time
    from surefoot.workers.elastic.state_transfer import StateTransfer
    receive, report = StateTransfer.receive, lambda: None
    marked = lambda name: os.path.exists(os.path.join(os.environ["MARKS"], name))

    def receive_or_lose_it(transfer):
        snapshot = receive(transfer)
        if transfer.source == 1 and once("lost"):  # the end of the chain
            while not marked("killed"):
                time.sleep(0.01)
            transfer.transport.abort()
            transfer.transport.wait(transfer.transport.all_reduce(torch.ones(1)))
        return snapshot

    StateTransfer.receive = receive_or_lose_it
    """
    text = script(dying, TRAIN)
    with Job(tmp_path, text, 1, [3], exact=True) as job:
        (source,) = job.run_to(3).workers
        job.resize(3)
        job.orders = replace(job.orders, released=3)
        job.until(lambda _: (job.marks / "lost").exists())
        job.kill(source)
        (job.marks / "killed").touch()
        job.succeed()
    assert job.report.digest == run(tmp_path, text, exact=True).report.digest
    assert len(job.events("worker_lost")) == 1 and not job.events("resumed"), job.story()
