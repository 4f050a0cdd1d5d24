"""A sharded job ends as the unsharded one does, to the bit, and that as a plain loop does."""

import pytest

from tests.support import cases, mlp
from tests.support.cases import REGRESSION, assert_close, join, reference, script
from tests.support.jobs import Job, run

levels = pytest.mark.parametrize("level", ["optimizer", "full"])

# Tied weights, a frozen layer, a head that few micro-batches use and one that none does, buffers,
# dropout, both kinds of activation checkpointing, and a block that is used twice.
MODEL = """
from torch.utils.checkpoint import checkpoint

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.frozen = nn.Embedding(11, 8), nn.Linear(8, 8).requires_grad_(False)
        self.attend = nn.TransformerEncoderLayer(8, 2, 16, DROPOUT, batch_first=True)
        self.twice, self.rare, self.never = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        h = checkpoint(self.attend, self.frozen(self.embed(tokens)), use_reentrant=False)
        for _ in range(2):
            h = checkpoint(self.twice, h, use_reentrant=True).tanh()
        if (odd := tokens[:, 0] == 3).any():
            h = h + self.rare(h) * odd[:, None, None]
        return self.head(h)

tokens = torch.randint(11, (36, 6))
data, model = TensorDataset(tokens), Model()

def loss_fn(batch):
    return F.cross_entropy(model(batch[0][:, :-1]).flatten(0, 1), batch[0][:, 1:].flatten())

matrices = [p for p in model.attend.parameters() if p.dim() == 2]
others = [p for p in model.parameters() if not any(p is it for it in matrices)]
opt, second = torch.optim.AdamW(others, lr=0.01), torch.optim.Adafactor(matrices, lr=0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 9)
norms, scores = [], []

def update():
    norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
    opt.step(); second.step(); schedule.step(); model.zero_grad()

result = lambda: (model.state_dict(), opt.state_dict()["state"], norms, scores)
"""
TRAIN = """
run.track(model=model, opt=opt, second=second, schedule=schedule)
for epoch in range(3):
    for step in run.steps(data, batch_size=12, micro_batch_size=2, epochs=1, shuffle=False):
        step.backward(loss_fn)
        update()
    scores.append(run.evaluate(data, lambda b: {"loss": loss_fn(b)}, micro_batch_size=6)["loss"])
    scores.append(run.predict(data, lambda b: model(b[0]), micro_batch_size=6).sum().item())
"""
PLAIN = """
for epoch in range(3):
    for batch in batches(tokens, size=12):
        loss_fn(batch).backward()
        update()
    with torch.no_grad():
        scores += [loss_fn([tokens]).item(), model(tokens).sum().item()]
"""


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    text = script("DROPOUT = 0.1", MODEL, TRAIN)
    return text, run(tmp_path_factory.mktemp("unsharded"), text, exact=True)


@levels
def test_an_awkward_model_keeps_the_unsharded_digest_through_every_upset(tmp_path, level, awkward):
    text, unsharded = awkward
    job = cases.disturbed(tmp_path, text, 9, exact=True, shard=level)
    assert job.report.digest == unsharded.report.digest
    assert_close(job.load(), unsharded.load(), 0)


@levels
def test_the_default_mode_with_one_copy_matches_a_plain_loop(tmp_path, level):
    shard, parts = {"level": level, "copies": 1}, ("DROPOUT = 0.0", MODEL)
    job = run(tmp_path, script(*parts, TRAIN), 4, shard=shard, env=cases.OVER_GLOO)
    assert_close(job.load(), reference(*parts, PLAIN), 1e-7)


OPTIMIZERS = {
    "fused AdamW in bfloat16": (
        "model.bfloat16(); data = TensorDataset(x.bfloat16(), y.bfloat16())\n"
        "opt = torch.optim.AdamW(model.parameters(), 0.01, fused=True)"
    ),
    "Muon": "opt = torch.optim.Muon([model[0].weight, model[2].weight], 0.01)",
    "one of the script's own": """
        class Signs(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for p in self.param_groups[0]["params"]:
                    state = self.state[p]
                    state["count"] = state.get("count", 0) + 1
                    state["seen"] = [*state.get("seen", [])[-1:], p.grad.mul_(2).clone()]
                    p.data = p.data - sum(state["seen"]).sign() / (50 + state["count"])
        opt = Signs(model.parameters(), {})
    """,
}
SCALED = """
scaler, norms = torch.amp.GradScaler(device.type, init_scale=1024.0), []
run.track(model=model, opt=opt, scaler=scaler)

def half_precision(batch):
    with torch.autocast(device.type, torch.bfloat16):
        loss = loss_fn(batch)
    return loss + model[2].bias.sum() * (math.inf if step.index == 2 else 0)

for step in run.steps(data, batch_size=8, micro_batch_size=2, epochs=1, shuffle=False):
    opt.zero_grad()
    step.backward(half_precision, scaler=scaler)
    if step.index % 2:
        scaler.unscale_(opt)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    scaler.step(opt); scaler.update()
    norms.append([p.grad.norm().nan_to_num(0, 0).item() for p in model.parameters()])
result = lambda: (model.state_dict(), scaler.get_scale(), norms)
"""
LOOP = """
run.track(model=model, opt=opt)
for step in run.steps(data, batch_size=8, micro_batch_size=2, epochs=1, shuffle=False):
    opt.zero_grad(); step.backward(loss_fn); opt.step()
result = lambda: (model.state_dict(), opt.state_dict()["state"], model[0].weight.grad)
"""
SCRIPTS = {name: join(it, LOOP) for name, it in OPTIMIZERS.items()} | {
    "a GradScaler and autocast": join(
        "model.float(); data = TensorDataset(x.float(), y.float())",
        "opt = torch.optim.AdamW(model.parameters(), 0.01, fused=True)",
        SCALED,
    ),
    "an average of the weights, kept by hand": """
        opt, average = torch.optim.SGD(model.parameters(), 0.1, 0.9), copy.deepcopy(model)
        run.track(model=model, opt=opt, average=average)
        sources, scores = model.state_dict(), []
        for step in run.steps(data, batch_size=8, micro_batch_size=2, epochs=1, shuffle=False):
            model.zero_grad(set_to_none=False); step.backward(loss_fn)
            if run.is_leader:
                print(model[0].weight.grad.norm(), f"{model[2].bias.sum():.3f}")
            for p in model.parameters():
                p.grad.data = p.grad.data + 0.01 * p.data + 0.01 * torch.randn_like(p)
            nn.utils.clip_grad_value_(model.parameters(), 0.3); opt.step()
            for name, value in average.state_dict().items():
                value.lerp_(sources[name], 0.5)
            backup = [p.data for p in model.parameters()]
            for p, other in zip(model.parameters(), average.parameters()):
                p.data = other.data.clone()
            scores.append(run.evaluate(data, loss_fn, micro_batch_size=8)["loss"])
            for p, own in zip(model.parameters(), backup):
                p.data = own
        del backup, own
        result = lambda: (model.state_dict(), average.state_dict(), scores)
    """.replace("data, loss_fn, micro", "data, lambda b: {'loss': loss_fn(b)}, micro"),
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", SCRIPTS)
def test_optimisers_scalers_and_changes_by_hand_keep_the_unsharded_bits(tmp_path, name):
    text = script(REGRESSION, SCRIPTS[name])
    unsharded = run(tmp_path, text, exact=True)
    for level in ("optimizer", "full"):
        with Job(tmp_path, text, 3, [3], exact=True, shard=level) as job:
            job.kill(job.run_to(3).workers[0])
            job.succeed()
        assert not job.events("rollback")
        assert job.report.digest == unsharded.report.digest
        assert_close(job.load(), unsharded.load(), 0)


DIES = {
    "in its forward pass": {"in_loss": "step.index == 5 and die_once()"},
    "between two backward passes": {"in_second_loss": "step.index == 5 and die_once()"},
    "in opt.step()": {
        "before_backward": """
if step.index == 5:
    hook = opt.register_step_post_hook(lambda *_: die_once())
    opt._optimizer_step_post_hooks.move_to_end(hook.id, last=False)  # before Surefoot's
"""
    },
    "as it reads the whole model": {"in_tail": "model[0].weight.clone(); die_once()"},
}


@levels
@pytest.mark.parametrize("where", DIES)
def test_a_holder_that_dies_costs_no_step(tmp_path, level, where):
    job = run(tmp_path, mlp.script(**DIES[where]), 3, shard=level)
    mlp.assert_matches_reference(job)
    assert len(job.events("worker_lost")) == 1 and not job.events("rollback")
