"""A transformer of 50 M parameters, whose state of 0.8 GB fits on none of its workers."""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import surefoot

CONTEXT, WIDTH, HEADS, LAYERS = 32, 512, 8, 16


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.byte, self.position = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, ids):
        x = self.byte(ids) + self.position.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, ids.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(self.norm(x))


run = surefoot.init()

text = " ".join(" ".join(topics.values()).split()).encode()
windows = torch.tensor(list(text)).unfold(0, CONTEXT + 1, CONTEXT)

model = run.build(Transformer)  # never whole in memory
opt = torch.optim.AdamW(model.parameters(), lr=run.params.get("lr", 2e-4))
run.track(model=model, opt=opt)


def loss_fn(batch):
    return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


for step in run.steps(windows, batch_size=8, micro_batch_size=1, max_steps=run.params["steps"]):
    opt.zero_grad()
    loss = step.backward(loss_fn)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    step.log(loss=loss, gradient_norm=norm)

run.save(model, run.output_dir / "model.safetensors")
