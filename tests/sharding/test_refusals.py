"""What would read a part as the whole gets the right answer, or an error that names the remedy."""

import pytest

from surefoot.jobs.methods import Shard
from surefoot.jobs.spec import JobSpec
from tests.support import cases
from tests.support.cases import REGRESSION
from tests.support.local import locally, refusal

FULL = {"shard": Shard(level="full")}
SGD = "opt = torch.optim.SGD(model.parameters(), 0.1, 0.9)"
LOOP = """
run.track(model=model, opt=opt)
for step in run.steps(data, batch_size=8, micro_batch_size=2, max_steps=3, shuffle=False):
    opt.zero_grad(); step.backward(loss_fn); opt.step(); BODY
"""


def loop(body="pass"):
    return LOOP.replace("BODY", body)


@pytest.mark.parametrize(
    "read",
    [
        "copy.deepcopy(model).state_dict()",
        "[p.detach().numpy().copy() for p in model.parameters()]",
        "nn.utils.parameters_to_vector(model.parameters())",
        "[model[0].weight.tolist(), f'{model[2].bias[0]:.9f}' == f'{model[2].bias.item():.9f}']",
        "torch.cat([p.grad.flatten() for p in model.parameters()]).norm()",
        "[it.clone() for it in model[0].weight.t()[1:].unbind()]",
        "[it.clone() for it in model.float().state_dict().values()] + [model[0].bias.grad * 1]",
        "torch.inference_mode()(model)(x).clone()",
        "torch.autograd.grad(model(x).sum(), model[0].weight)",
        "(nn.init.normal_(model[0].weight).clone(), torch.rand(2))",
    ],
)
def test_a_read_gives_what_it_gives_unsharded(read):
    parts = REGRESSION, SGD, loop(), f"result = lambda: {read}"
    cases.assert_close(locally(*parts, exact=True, **FULL), locally(*parts, exact=True), 0)


@pytest.mark.parametrize(
    ("setup", "body", "message"),
    [
        ("import safetensors.torch as st", "st.save(model.state_dict())", "use run.save(model, p"),
        ("kept = []", "kept.append(model[0].bias.grad); kept[0].sum()", "call .clone() on it"),
        ("", "model[0].weight.detach().t_()", "cannot change the shape of model.0.weight"),
        (
            "from concurrent.futures import ThreadPoolExecutor",
            "ThreadPoolExecutor().submit(model[0].weight.clone).result()",
            "only the script's own thread",
        ),
        (
            "model[0].register_forward_pre_hook(lambda m, _: m.bias.data.zero_() is None or None)",
            "pass",
            "model.0.bias is changed in loss_fn",
        ),
        ("model[2].bias.data = model[0].bias.data[:1]", "pass", "shares its memory with another"),
        ("", "model[2].bias.data = model[0].bias.data[:1]", "shares its memory with model.0.bias"),
        (
            "model[0].bias.grad = (flat := torch.zeros(9))[:8]",
            "pass",
            "model.0.bias.grad shares its memory with another tensor, such as a flat buffer",
        ),
    ],
)
def test_what_cannot_be_right_is_refused(setup, body, message):
    assert message in refusal(REGRESSION, setup, SGD, loop(body), **FULL)


OWN = """
class Own(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure=None):
        params = self.param_groups[0]["params"]
        for p in params:
            p.sub_(p.grad * RATE)
opt = Own(model.parameters(), {})
"""


@pytest.mark.parametrize("level", ["optimizer", "full"])
@pytest.mark.parametrize(
    "optimizer",
    [
        "opt = torch.optim.LBFGS(model.parameters())",
        OWN.replace("RATE", "min(1, 5 / sum(it.grad.norm() for it in params))"),
        OWN.replace("RATE", "torch.rand(())"),
        OWN.replace("RATE", "1 / params[3].numel()"),
    ],
    ids=["L-BFGS", "clips by the whole norm", "draws numbers", "needs all its tensors"],
)
def test_an_optimiser_that_does_not_treat_tensors_separately_is_refused(level, optimizer):
    text = refusal(REGRESSION, optimizer, loop(), shard=Shard(level=level))
    assert "which cannot be sharded" in text and "remove shard" in text


def test_a_closure_and_the_scripts_own_hooks_see_all_parameters(tmp_path):
    train = """
    counts = []
    count = lambda *_: counts.append(len(opt.param_groups[0]["params"]))
    run.track(model=model, opt=opt)
    for step in run.steps(data, batch_size=8, micro_batch_size=2, max_steps=2, shuffle=False):
        if not step.index:
            hooks = opt.register_step_post_hook(count)
        opt.step(lambda: (count(), opt.zero_grad(), step.backward(loss_fn)))
    result = lambda: (counts, model.state_dict())
    """
    text = cases.script(REGRESSION, SGD, train)
    job = cases.run(tmp_path, text, 3, shard={"level": "full", "copies": 1})
    cases.assert_close(job.load(), locally(REGRESSION, SGD, train))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("run.is_leader and model[0].bias.data.zero_()", "Only some workers reach a change to"),
        ("model[0].bias.data.add_(os.getpid())", "model.0.bias differs between its holders"),
        (
            "once('reads') and model[0].bias.clone(); model[0].bias.data.add_(1)",
            "Some workers use a sharded tensor where the others have gone on",
        ),
    ],
)
def test_workers_that_treat_a_shard_differently_are_stopped(tmp_path, body, message):
    job = cases.failure(tmp_path, REGRESSION, SGD, loop(body), workers=3, shard="full")
    assert message in job.report.reason


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"shard": "optimizer", "sync": "diloco"}, "cannot be used with sync: diloco"),
        ({"shard": "optimizer", "scaling": {"factor": 2}}, "does not measure the gradient noise"),
        ({"shard": "optimizer", "kind": "torchrun"}, "needs the Surefoot library"),
        ({"shard": "full", "kind": "trainer"}, "write shard: optimizer"),
        ({"shard": "full", "compress": "bf16"}, "cannot be used with compress"),
        ({"shard": True}, "write optimizer or full"),
        ({"memory_limit": 2}, "write one like 900MiB"),
    ],
)
def test_what_cannot_be_combined_is_refused_at_submission(spec, message):
    with pytest.raises(ValueError, match=message):
        JobSpec(entrypoint="train.py", **spec)


def test_the_spec_takes_what_people_write():
    spec = JobSpec(entrypoint="train.py", shard="Optimiser", memory_limit="1.5 Gi")
    assert (spec.shard, spec.memory_limit) == (Shard(level="optimizer", copies=2), 3 << 29)
    assert JobSpec.model_validate_json(spec.model_dump_json()) == spec
    assert JobSpec(entrypoint="train.py", shard="off", memory_limit="2GB").memory_limit == 2e9
