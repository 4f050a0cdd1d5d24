"""The simulated job, with state and files for a failure to tear, and the same as a plain loop."""

import torch
from torch import nn

import surefoot

LOOPS = (4, 2)  # steps
STEPS = sum(LOOPS)
X = torch.linspace(-1, 1, 24, dtype=torch.float64).view(8, 3) ** 3


class Model(nn.Module):
    """It steps itself: the check for untracked optimisers would see other workers' here."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3, dtype=torch.float64))
        self.register_buffer("momentum", torch.zeros(3, dtype=torch.float64))

    def forward(self, x):
        return ((x @ self.weight).sin() - 0.3).square().mean()

    @torch.no_grad()
    def update(self, rate):
        if self.weight.grad is not None:  # a periodic replica may have had no micro-batch
            self.weight -= rate * self.momentum.mul_(0.9).add_(self.weight.grad)
            self.weight.grad = None


def train(pause):
    """`pause(what)` takes some time, and is a point at which a fault may strike."""
    run, model = surefoot.init(), Model()
    run.track(model=model)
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
            model.update(rate)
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
    model, rate = Model(), 0.1
    for steps in LOOPS:
        for _ in range(steps):
            model(X).backward()
            model.update(rate)
        rate = model(X).item()
    return model.weight.tolist()


def files_after(steps):
    """What the output folder must hold, but for the final weights."""
    saved = [str(index) for index in range(steps) if index % 2]
    rows = {"best": saved[-1], "log": " ".join(saved) + " "} if saved else {}
    return {"config": "config", **rows}
