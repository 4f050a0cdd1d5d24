"""Two encoders learn which half of a passage of Python's language reference follows which.

Every other passage of the batch is a negative, so the loss needs the whole batch. `encode` runs on
one micro-batch at a time, and only its outputs are joined.
"""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import surefoot

HALF = 64  # characters


class Encoder(nn.Module):
    def __init__(self, characters, width):
        super().__init__()
        self.embed = nn.Embedding(characters, width)
        self.layers = nn.Sequential(
            nn.Conv1d(width, width, 5), nn.GELU(), nn.Dropout(0.1), nn.Conv1d(width, width, 5)
        )

    def forward(self, ids):
        return F.normalize(self.layers(self.embed(ids).transpose(1, 2)).amax(2))


run = surefoot.init()

text = " ".join(" ".join(topics.values()).split())
number = {character: index for index, character in enumerate(sorted(set(text)))}
passages = torch.tensor([number[character] for character in text]).unfold(0, 2 * HALF, 2 * HALF)
held_out = torch.arange(len(passages)) % 16 == 0
train_set, test_set = (TensorDataset(*passages[it].split(HALF, 1)) for it in (~held_out, held_out))

width = run.params.get("width", 64)
model = nn.ModuleDict({side: Encoder(len(number), width) for side in ("first", "second")})
model.log_scale = nn.Parameter(torch.tensor(2.5))
model.to(run.device)
opt = torch.optim.AdamW(model.parameters(), lr=run.params.get("lr", 3e-3))
run.track(model=model, opt=opt)


def encode(batch):
    return model["first"](batch[0]), model["second"](batch[1])


def loss_fn(encoded):
    """It gets the rows of the whole batch, in order."""
    first, second = encoded
    scores = first @ second.T * model.log_scale.exp()
    partners = torch.arange(len(scores), device=scores.device)
    return (F.cross_entropy(scores, partners) + F.cross_entropy(scores.T, partners)) / 2


batch_size, length = run.params.get("batch_size", 256), run.params.get("steps", 200)
for step in run.steps(train_set, batch_size=batch_size, micro_batch_size=32, max_steps=length):
    opt.zero_grad()
    loss = step.backward(loss_fn, encode=encode)
    opt.step()
    step.log(loss=loss)

first, second = run.predict(test_set, encode, micro_batch_size=64)
scores = first @ second.T
ranks = (scores > scores.diagonal()[:, None]).sum(1)
run.log(in_top_10=(ranks < 10).float().mean(), by_chance=10 / len(ranks))
