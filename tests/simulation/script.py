"""The simulated job, with state and files for a failure to tear, and the same as a plain loop."""

import torch
from torch import nn

import surefoot

LOOPS = (4, 2)  # steps
STEPS = sum(LOOPS)
X = torch.linspace(-1, 1, 24, dtype=torch.float64).view(8, 3) ** 3


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(size, dtype=torch.float64) for size in (2, 1))

    @property
    def weight(self):
        return torch.cat(list(self.weights))

    def forward(self, x):
        return ((x @ self.weight).sin() - 0.3).square().mean()


def build():
    model = Model()
    return model, torch.optim.SGD(model.parameters(), momentum=0.9)


def update(opt, rate):
    opt.param_groups[0]["lr"] = rate
    opt.step()
    opt.zero_grad()


def train(pause):
    """`pause(what)` takes some time, and is a point at which a fault may strike."""
    run, (model, opt) = surefoot.init(), build()
    run.track(model=model, opt=opt)
    if run.is_leader:
        (run.output_dir / "config").write_text("config")
    pause("sets up", run)

    def loss_fn(batch):
        pause("computes", run)
        return model(batch)

    def draw():
        pause("draws", run)
        return model.weight.detach().repeat(50)

    rate, saved, ends = 0.1, [], []
    for steps in LOOPS:
        for step in run.steps(X, batch_size=8, micro_batch_size=2, max_steps=steps, shuffle=False):
            step.log(loss=step.backward(loss_fn))
            update(opt, rate)
            if step.index % 2:
                run.state["best"] = step.index
                if run.is_leader:
                    pause("is about to save", run)
                    (run.output_dir / "best").write_text(str(step.index))
                    with (run.output_dir / "log").open("a") as log:
                        log.write(f"{step.index} ")
                    saved.append(step.index)
                    pause("has saved", run)
        assert (run.output_dir / "best").exists(), "the loop's files are missing"
        rate = run.evaluate(X, lambda batch: {"loss": model(batch)}, micro_batch_size=4)["loss"]
        ends.append((run.once(draw)[:3], model.weight.detach().clone()))
    assert saved == list(range(1, STEPS, 2)), "the leader's variable is not everyone's"
    assert all(torch.equal(*pair) for pair in ends), "a replay has lacked a loop's weights"
    if run.is_leader:
        pause("is about to save", run)
        (run.output_dir / "weights").write_text(repr(model.weight.tolist()))


def plain_weights():
    (model, opt), rate = build(), 0.1
    for steps in LOOPS:
        for _ in range(steps):
            model(X).backward()
            update(opt, rate)
        rate = model(X).item()
    return model.weight.tolist()


def files_after(steps):
    """What the output folder must hold, but for the final weights."""
    saved = [str(index) for index in range(steps) if index % 2]
    rows = {"best": saved[-1], "log": " ".join(saved) + " "} if saved else {}
    return {"config": "config", **rows}
