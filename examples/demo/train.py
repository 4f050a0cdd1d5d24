"""A character-level transformer that learns the text of Python's own language reference."""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import surefoot

CONTEXT, WIDTH, HEADS, LAYERS = 48, 64, 2, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, characters):
        super().__init__()
        self.character = nn.Embedding(characters, WIDTH)
        self.position = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, characters)

    def forward(self, ids):
        return self.head(self.blocks(self.character(ids) + self.position.weight[: ids.shape[1]]))


run = surefoot.init()

text = " ".join(" ".join(topics.values()).split())
alphabet = sorted(set(text))
number = {character: index for index, character in enumerate(alphabet)}
windows = torch.tensor([number[character] for character in text]).unfold(0, CONTEXT + 1, CONTEXT)
dataset = TensorDataset(windows[:, :-1], windows[:, 1:])

length, lr = run.params.get("steps", 1200), run.params.get("lr", 1e-2)
model = Transformer(len(alphabet)).to(run.device)
opt = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(opt, lr, total_steps=length, pct_start=0.1)
run.track(model=model, opt=opt, schedule=schedule)


def loss_fn(batch):
    inputs, targets = batch
    return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())


for step in run.steps(dataset, batch_size=48, micro_batch_size=12, max_steps=length):
    opt.zero_grad()
    loss = step.backward(loss_fn)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    schedule.step()
    step.log(loss=loss)

if run.is_leader:
    ids = torch.tensor([[number[character] for character in "The "]], device=run.device)
    with torch.no_grad():
        for _ in range(240):
            odds = F.softmax(model(ids[:, -CONTEXT:])[:, -1] / 0.6, dim=-1)
            ids = torch.cat([ids, torch.multinomial(odds, 1)], dim=1)
    sample = "".join(alphabet[index] for index in ids[0].tolist())
    (run.output_dir / "sample.txt").write_text(sample, encoding="utf-8")
    torch.save(model.state_dict(), run.output_dir / "model.pt")
