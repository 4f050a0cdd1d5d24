"""A worker that joins or resumes shows that it gets the job's samples and loss."""

from dataclasses import replace

import pytest

from surefoot.checkpoints import catalog
from tests.support.cases import REGRESSION, ends_as_calm, script, upset
from tests.support.jobs import Job

LOOP = """
opt = torch.optim.SGD(model.parameters(), 0.1)
run.track(model=model, opt=opt)
for epoch in range(3):
    for step in run.steps(data, batch_size=8, micro_batch_size=2, epochs=1):
        print("begins", step.index)
        opt.zero_grad(); step.backward(loss_fn); opt.step()
"""
CHANGED = "changed = os.path.exists(os.environ['MARKS'] + '/changed')"
DIFFERENCES = {
    "other samples": "data = TensorDataset(*(it.flip(0) if changed else it for it in (x, y)))",
    "another loss": "loss_fn = lambda b, inner=loss_fn: inner(b) * (1.05 if changed else 1)",
}
differences = pytest.mark.parametrize("what", DIFFERENCES)


def differing(what):
    return script(REGRESSION, CHANGED, DIFFERENCES[what], LOOP)


def refuse_a_joiner(job):
    job.run_to(2)
    (job.marks / "changed").touch()
    job.resize(2)
    job.orders = replace(job.orders, released=2)
    job.until(lambda _: job.events("worker_lost"))
    job.resize(1)
    return job.succeed()


@differences
def test_a_joiner_that_differs_is_refused_and_the_others_train_on(tmp_path, what):
    with Job(tmp_path, differing(what), 1, [2, 14], exact=True) as job:
        digest = refuse_a_joiner(job).digest
    lost = job.events("worker_lost")[0]
    assert lost.data["cause"] == "refused" and f"step 2 gets {what} here" in lost.message
    with Job(tmp_path, differing(what), exact=True) as calm:
        assert calm.succeed().digest == digest


@differences
def test_a_resume_that_differs_fails_with_its_checkpoints_whole(tmp_path, what):
    with Job(tmp_path, differing(what), 1, [7]) as job:
        job.run_to(7)
        job.stop()
        kept = catalog.list_checkpoints(job.storage)
        (job.marks / "changed").touch()
        job.resume(2)
        assert f"step 7 gets {what} here than it did before its checkpoint" in job.fail().reason
        assert catalog.list_checkpoints(job.storage) == kept
        (job.marks / "changed").unlink()
        job.resume(1)
        job.succeed()
    assert job.lines().count("begins 6") == 1


@pytest.mark.parametrize(("policy", "step"), [({"every_steps": 6}, 6), ({}, 5)])
@pytest.mark.slow
def test_a_job_that_goes_back_to_a_checkpoint_is_checked_too(tmp_path, policy, step):
    with Job(tmp_path, differing("other samples"), 1, [8], checkpoint=policy) as job:
        job.run_to(8)
        job.until(lambda _: step in [event.step for event in job.events("checkpoint")])
        newest = catalog.list_checkpoints(job.storage)[0]
        job.until(lambda _: newest.name in job.storage.names(catalog.SPOT_CHECKS))
        (job.marks / "changed").touch()
        job.kill(*job.report.workers)
        assert f"step {step} gets other samples" in job.fail().reason


def test_a_joiner_whose_loss_fn_raises_is_refused(tmp_path):
    raising = "loss_fn = None if changed else loss_fn"
    with Job(tmp_path, script(REGRESSION, CHANGED, raising, LOOP), 1, [2, 14]) as job:
        refuse_a_joiner(job)
    assert "not callable" in job.events("worker_lost")[0].message


def test_a_split_above_init_is_the_same_on_every_worker(tmp_path):
    split = "import torch\norder = torch.randperm(40)\n"
    ends_as_calm(
        tmp_path, split + script(REGRESSION, "data = TensorDataset(x[order], y)", LOOP), 2, 6, 11
    )


@pytest.mark.slow
def test_samples_that_are_random_by_design_stop_nothing(tmp_path):
    noisy = """
    class Noisy(list):
        def __getitem__(self, index):
            return x[index] + np.random.default_rng().normal(), y[index]
    data = Noisy(range(40))
    """
    upset(tmp_path, script(REGRESSION, noisy, LOOP), 2, 6, 11)
