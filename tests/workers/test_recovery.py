"""What survivors keep when a worker is lost."""

import pytest

from tests.support import cases
from tests.support.jobs import Job, run

# Sparse gradients and buffers take other ways through a step than dense gradients do.
MIXED = """
ids, y = torch.arange(48), torch.randn(48, 1)
model = nn.Sequential(nn.Embedding(48, 4, sparse=True), nn.BatchNorm1d(4), nn.Linear(4, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
run.track(model=model, opt=opt)

def loss_fn(batch):
    number = int(batch[0][0]) % 24 // 4
    in_probe() or print("computed", step.index, number)
    if step.index == 1 and number == run.params.get("fatal"):
        while not os.path.exists(os.environ["MARKS"] + "/survivor"): pass
        die_once()
    if step.index == 1 and number == run.params.get("survivor's last"):
        once("survivor")
        while run.params["early"] and not run._session.group.outdated: pass
    return F.mse_loss(model(batch[0]), batch[1])

data = TensorDataset(ids, y)
for step in run.steps(data, batch_size=24, micro_batch_size=4, epochs=1, shuffle=False):
    opt.zero_grad()
    step.backward(loss_fn)
    opt.step()
"""


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run(tmp_path_factory.mktemp("alone"), cases.script(MIXED), exact=True)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    ("fatal", "kept", "shared"),
    [
        pytest.param(3, [0, 1, 2], 1, marks=pytest.mark.cpu),
        pytest.param(0, [3, 4, 5], 1, marks=pytest.mark.cpu),
        (0, [3, 4], 0),
    ],
)
def test_a_survivor_does_not_compute_its_micro_batches_again(
    tmp_path, alone, exact, fatal, kept, shared
):
    # Without shared memory the sum sets out in the last micro-batch, so the news must come earlier.
    params = {"fatal": fatal, "survivor's last": kept[-1], "early": not shared}
    env = {"SUREFOOT_SHARED_MEMORY": str(shared)}
    job = run(tmp_path, cases.script(MIXED), 2, exact=exact, params=params, env=env)
    assert len(job.events("worker_lost")) == 1
    computed = [int(line.split()[2]) for line in job.lines() if line.startswith("computed 1 ")]
    assert [computed.count(number) for number in kept] == [1] * len(kept)
    cases.assert_close(job.load(), alone.load())
    assert not exact or job.report.digest == alone.report.digest


def test_a_worker_that_missed_a_rounds_end_keeps_the_notes_tensors_on_its_gpu(tmp_path):
    """Its peers have finished that step, and one of them dies, so that the ranks change."""
    missing = """
    from surefoot.training.errors import Interrupted
    from surefoot.workers.elastic import group as elastic
    gather = elastic.gather_bytes

    def gather_and_miss(group, size, data):
        found = gather(group, size, data)
        if not data and "step" in globals() and step.index == 0 and run._session.group.rank == 1:
            if once("missed"):
                raise Interrupted("the last transfer failed here only")
        return found

    elastic.gather_bytes = gather_and_miss
    """
    dying = MIXED + "    if run.is_leader and run._session.group.size == 3: die_once()\n"
    spec = {"device": "fake", "exact": True}
    job = run(tmp_path, cases.script(missing, dying), 3, **spec)
    assert {mark.name for mark in job.marks.iterdir()} == {"missed", "died"}
    assert sum(line.startswith("computed 0") for line in job.lines()) <= 6 + 3  # spot checks
    assert job.report.digest == run(tmp_path, cases.script(MIXED), **spec).report.digest


def test_the_old_group_is_aborted_however_late_the_links_handler_runs(tmp_path):
    train = """
    from surefoot.protocol.messages import Regroup
    group, groups = run._session.group, set()
    del run._session._channel.handlers[Regroup]
    run.track(model=model)
    for step in run.steps(data, batch_size=8, micro_batch_size=2, epochs=1):
        step.backward(loss_fn)
        groups.add(group.transport)
    result = lambda: sorted(group._aborted for group in groups)
    """
    with Job(tmp_path, cases.script(cases.REGRESSION, train), 2, [2]) as job:
        job.run_to(2)
        job.resize(3)
        job.succeed()
    assert job.load() == [False, True]


def test_a_dead_leaders_metrics_arrive_however_many_it_had_not_sent(tmp_path):
    train = """
    run.track(model=model)
    link = run._session._channel
    for step in run.steps(data, batch_size=8, micro_batch_size=4, epochs=1):
        step.backward(loss_fn)
        if run.is_leader and step.index == 1 and once("holding"):
            link.record = lambda *records, soon=False: None
        step.log(**{f"m{number}": step.index for number in range(6000)})
        if run.is_leader and step.index == 3:
            die_once()
    """
    with Job(tmp_path, cases.script(cases.REGRESSION, train), 2) as job:
        job.succeed()
    assert job.metric("m0") == job.metric("m5999") == {step: step for step in range(5)}
