"""Guesses the next letter of Python's language reference. Nothing here knows about the sweep."""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import surefoot

EMBEDDING = 16

run = surefoot.init()
lr, width = run.params.get("lr", 3e-3), run.params.get("width", 128)
context, steps = run.params.get("context", 4), run.params.get("steps", 1500)

text = " ".join(" ".join(topics.values()).lower().split())
number = {letter: index for index, letter in enumerate(sorted(set(text)))}
letters = torch.tensor([number[letter] for letter in text])


def examples(part):
    windows = part.unfold(0, context + 1, 1)
    return TensorDataset(windows[:, :-1], windows[:, -1])


train_set, held_out = examples(letters[4000:]), examples(letters[:4000])
model = nn.Sequential(
    nn.Embedding(len(number), EMBEDDING),
    nn.Flatten(),
    nn.Linear(context * EMBEDDING, width),
    nn.ReLU(),
    nn.Linear(width, len(number)),
).to(run.device)
opt = torch.optim.AdamW(model.parameters(), lr=lr)
run.track(model=model, opt=opt)


def loss_fn(batch):
    inputs, targets = batch
    return F.cross_entropy(model(inputs), targets)


def validate(batch):
    return {"val_loss": loss_fn(batch)}


for step in run.steps(train_set, batch_size=256, micro_batch_size=128, max_steps=steps):
    opt.zero_grad()
    step.log(loss=step.backward(loss_fn))
    opt.step()
    if step.index % 100 == 99 or step.index == steps - 1:
        step.log(**run.evaluate(held_out, validate, micro_batch_size=1000))

if run.is_leader:
    torch.save(model.state_dict(), run.output_dir / "model.pt")
