"""A character-level LSTM that reads Python's language reference, its state carried across steps."""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import surefoot

WINDOW = 32  # characters that a gradient flows back through


class LanguageModel(nn.Module):
    def __init__(self, characters, width):
        super().__init__()
        self.embed = nn.Embedding(characters, width)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(width, characters))

    def forward(self, ids, state):
        hidden, state = self.lstm(self.embed(ids), state)
        return self.head(hidden), state


run = surefoot.init()

text = " ".join(" ".join(topics.values()).split())[: run.params.get("limit")]
number = {character: index for index, character in enumerate(sorted(set(text)))}
windows = torch.tensor([number[character] for character in text]).unfold(0, WINDOW + 1, WINDOW)
train_set, test_set = (
    TensorDataset(part[:, :-1], part[:, 1:]) for part in windows.split(len(windows) * 9 // 10)
)

model = LanguageModel(len(number), run.params.get("width", 128)).to(run.device)
opt = torch.optim.AdamW(model.parameters(), lr=run.params.get("lr", 5e-3))
run.track(model=model, opt=opt)


def loss_fn(batch, carry):
    """`carry` is what this micro-batch's rows ended the last step with, on whichever worker."""
    inputs, targets = batch
    logits, carry = model(inputs, carry)
    return {"loss": F.cross_entropy(logits.flatten(0, 1), targets.flatten()), "carry": carry}


# Each of the 32 rows reads its own stretch of the text, in order.
rows = {"batch_size": 32, "micro_batch_size": 8, "contiguous": True}
for step in run.steps(train_set, **rows, epochs=run.params.get("epochs", 3)):
    opt.zero_grad()
    loss = step.backward(loss_fn, carry=True)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    step.log(loss=loss)
    if step.ends_epoch:
        step.log(test_loss=run.evaluate(test_set, loss_fn, **rows, carry=True)["loss"])

if run.is_leader:
    torch.save(model.state_dict(), run.output_dir / "model.pt")
