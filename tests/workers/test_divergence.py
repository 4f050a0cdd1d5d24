"""The state decides whether training has diverged, and the last finite checkpoint stays."""

import pytest
import torch

from surefoot.checkpoints import catalog
from surefoot.checkpoints.snapshot import Snapshot
from tests.support.cases import REGRESSION, failure, script, upset
from tests.support.jobs import run

SETUP = """
model.insert(0, nn.BatchNorm1d(4))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
run.track(model=model, opt=opt)
"""
LOOP = """
for step in run.steps(data, batch_size=8, micro_batch_size=4, max_steps=STEPS):
    opt.zero_grad()
    loss = step.backward(loss_fn)
    opt.step()
"""
EVERY_STEP = {"every_steps": 1, "keep": 1}


@pytest.mark.parametrize(
    ("steps", "tensor", "named"),
    [
        (6, "model[1].bias.data", "model.1.bias is NaN"),
        (20, "model[0].running_var", "model.0.running_var is NaN"),
        (1000, "model[0].running_mean", "model.0.running_mean is NaN or infinite after 50 steps"),
        (6, "opt.state[model[1].bias]['exp_avg']", "opt's exp_avg of model.1.bias is NaN"),
    ],
)
def test_a_nan_that_no_loss_shows_fails_the_job_and_reaches_no_checkpoint(
    tmp_path, steps, tensor, named
):
    loop = f"STEPS = {steps}" + LOOP + f"    if step.index == 5: {tensor}.fill_(math.nan)"
    job = failure(tmp_path, REGRESSION, SETUP, loop, checkpoint=EVERY_STEP)
    assert job.report.reason.startswith(named) and job.report.step <= 60
    (kept,) = catalog.list_checkpoints(job.storage)
    weights = Snapshot.read(job.storage, kept.folder, kept).part("object/model")
    assert kept.step == 5 and all(torch.isfinite(it).all() for it in weights.values())


def test_a_script_that_skips_its_bad_steps_goes_on_with_checkpoints(tmp_path):
    skipping = LOOP.replace("(loss_fn)", "(lambda b: loss_fn(b) * (math.nan if step.index else 1))")
    skipping = "STEPS = 14" + skipping.replace("opt.step()", "loss.isfinite() and opt.step()")
    job = run(tmp_path, script(REGRESSION, SETUP, skipping), 2, checkpoint=EVERY_STEP)
    assert catalog.list_checkpoints(job.storage)[0].step == 14
    assert ["since step 1." in it.message for it in job.events("warning")] == [True]


@pytest.mark.parametrize("recovers", [True, False])
def test_a_script_that_leaves_its_loop_must_end_with_finite_weights(tmp_path, recovers):
    loop = "STEPS, good = 9, copy.deepcopy(model.state_dict())" + LOOP
    loop += "    if step.index == 3: model[1].bias.data.fill_(math.nan); break\n"
    if recovers:
        run(tmp_path, script(REGRESSION, SETUP, loop, "model.load_state_dict(good)"))
    else:
        assert "model.1.bias is NaN" in failure(tmp_path, REGRESSION, SETUP, loop).report.reason


def test_what_was_not_finite_before_training_is_by_design_on_a_joiner_too(tmp_path):
    masks = """
    model.register_buffer("unset", torch.tensor(math.nan))
    model.register_buffer("least", torch.zeros(()))
    model.mask = nn.Parameter(torch.tensor([0, -math.inf]), requires_grad=False)
    """
    loop = "STEPS = 8" + LOOP + "    model.least.fill_(math.inf)"
    job = upset(tmp_path, script(REGRESSION, masks, SETUP, loop), 2, 4, 6)
    assert not job.events("storage_failed")
