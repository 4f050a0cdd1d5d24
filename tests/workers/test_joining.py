"""How a job's state reaches the workers that join it."""

import json
from dataclasses import replace

import pytest

from surefoot.protocol.reports import LogLine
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

    def receive_or_lose_it(transfer, *arguments):
        snapshot = receive(transfer, *arguments)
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


FROZEN_BASE = """
import json
from surefoot.training.comm.transport import Transport
got, receive_from = [], Transport.receive_from
Transport.receive_from = lambda it, tensor, source: (
    got.append(tensor.nbytes) or receive_from(it, tensor, source)
)
base, head = nn.Linear(256, 256).requires_grad_(False), nn.Linear(256, 256)
# Two of a joiner's rows have changed places, which no plain sum of the bits would show.
if run.params["differing"] and not once("founder") and once("first joiner") == run.params["first"]:
    base.weight[[0, 1]] = base.weight[[1, 0]]
model, opt = nn.Sequential(base, head), torch.optim.SGD(head.parameters(), 0.01)
run.track(model=model, opt=opt)
for step in run.steps(torch.randn(16, 256), batch_size=16, micro_batch_size=4, epochs=4):
    step.backward(lambda batch: model(batch).square().mean()); opt.step()
    if run.params["zeroing"]:
        opt.zero_grad(set_to_none=False)
    if step.index == 2:
        print(round(sum(got) / head.weight.nbytes))
"""


@pytest.mark.parametrize(
    ("joining_at", "params", "received"),
    [
        (2, {}, [1, 1]),
        (0, {}, [0, 0]),
        (2, {"zeroing": False}, [2, 2]),
        (2, {"differing": True}, [1, 2]),
        (2, {"differing": True, "first": False}, [1, 2]),
    ],
    ids=["the trained weights", "at the start", "gradients", "one's base", "the other's base"],
)
def test_a_joiner_is_sent_neither_zeros_nor_weights_that_it_has(
    tmp_path, joining_at, params, received
):
    spec = {"exact": True, "params": {"zeroing": True, "differing": False, "first": True} | params}
    text = script(FROZEN_BASE)
    with Job(tmp_path, text, 1 if joining_at else 3, [2], **spec) as job:
        job.run_to(2)
        job.resize(3)
        job.succeed()
    assert sorted(map(int, job.lines())) == [0, *received]
    assert job.report.digest == run(tmp_path, text, **spec).report.digest


def test_a_joiner_reads_up_to_its_place_in_a_stream_before_the_others_stop_for_it(tmp_path):
    text = """
    import time
    from surefoot.workers.elastic.handover import Handover

    class Numbers(torch.utils.data.IterableDataset):
        def __iter__(self):
            for number in range(10**9):
                os.environ["READ"] = str(number // 4)
                yield torch.full([4], number % 7.0)

    hand_over = Handover.run
    Handover.run = lambda it: print(os.environ.get("READ", 0)) or hand_over(it)
    model = nn.Linear(4, 1)
    opt = torch.optim.SGD(model.parameters(), 0.001)
    run.track(model=model, opt=opt)
    for step in run.steps(Numbers(), batch_size=4, micro_batch_size=2, max_steps=52):
        opt.zero_grad(); step.backward(lambda batch: model(batch).square().mean()); opt.step()
    """
    with Job(tmp_path, script(text), 1, [50]) as job:
        (first,) = job.run_to(50).workers
        job.resize(2)
        job.succeed()
    printed = [it for it in job.records if isinstance(it, LogLine) and it.worker != first.id]
    assert int(printed[0].text) >= 50
