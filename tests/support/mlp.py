"""A small job, and the same training as a plain PyTorch loop that shares no code with Surefoot."""

import torch
import torch.nn.functional as F

STEPS = 12

# Hooks such as BEFORE_BACKWARD are comments that a test replaces with a fault.
SCRIPT = """
import os, torch, surefoot
import torch.nn.functional as F
from faults import die_once, once
# SETUP
run = surefoot.init()
data = torch.Generator().manual_seed(1)
x = torch.randn(90, 8, generator=data, dtype=torch.float64)
y = torch.randint(3, (90,), generator=data)
torch.manual_seed(2)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 3))
model = model.double().to(run.device)
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
run.track(model=model, opt=opt)

def loss_fn(batch):
    # IN_LOSS
    return F.cross_entropy(model(batch[0]), batch[1])

def penalty_fn(batch):
    # IN_SECOND_LOSS
    return 0.1 * model(batch[0]).square().mean()

dataset = torch.utils.data.TensorDataset(x, y)
for step in run.steps(dataset, batch_size=24, micro_batch_size=5, epochs=3, shuffle=False):
    opt.zero_grad()
    # BEFORE_BACKWARD
    loss = step.backward(loss_fn)
    step.backward(penalty_fn)
    opt.step()
    run.state["applied"] = run.state.get("applied", []) + [step.index]
    step.log(loss=loss)
    # AFTER_STEP

if run.is_leader:
    # IN_TAIL
    torch.save(model.cpu().state_dict(), run.output_dir / "model.pt")
    torch.save(run.state["applied"], run.output_dir / "applied.pt")
"""


def script(**hooks):
    text = SCRIPT
    for name, code in hooks.items():
        before, marker, after = text.partition(f"# {name.upper()}\n")
        assert marker, name
        indent = before.rpartition("\n")[2]
        text = before + code.strip("\n").replace("\n", "\n" + indent) + "\n" + after
    return text


def reference():
    """The final weights, and each step's loss."""
    data = torch.Generator().manual_seed(1)
    x = torch.randn(90, 8, generator=data, dtype=torch.float64)
    y = torch.randint(3, (90,), generator=data)
    torch.manual_seed(2)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 3))
    opt = torch.optim.AdamW(model.double().parameters(), lr=0.01)
    losses = []
    for _ in range(3):
        for inputs, targets in zip(x.split(24), y.split(24), strict=True):
            opt.zero_grad()
            outputs = model(inputs)
            loss = F.cross_entropy(outputs, targets)
            (loss + 0.1 * outputs.square().mean()).backward()
            opt.step()
            losses.append(loss.item())
    return model.state_dict(), losses


def assert_matches_reference(job):
    """Each step was applied once, the files are there, and no metric is missing."""
    weights, losses = reference()
    torch.testing.assert_close(job.load(), weights, rtol=1e-9, atol=1e-11)
    assert job.load("applied.pt") == list(range(STEPS))
    assert list(job.metric("loss")) == list(range(STEPS))
    torch.testing.assert_close(list(job.metric("loss").values()), losses, rtol=1e-9, atol=0)
