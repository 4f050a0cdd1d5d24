"""The two models, each with its training data, its test data and a constant learning rate."""

import gzip
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

FASHION = Path("/usr/share/datasets/fashion-mnist")
CONTEXT, WIDTH = 32, 48


def fashion():
    def read(name, header):
        data = gzip.decompress((FASHION / f"{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header)

    def split(name, count):
        images = read(f"{name}-images-idx3", 16).view(-1, 784)
        return images[:count].clone(), read(f"{name}-labels-idx1", 8)[:count].long()

    return split("train", 60_000), split("t10k", 4000)


def text():
    """Python's language reference, by byte. Every 100th window is held out."""
    ids = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")))
    windows = ids.unfold(0, CONTEXT + 1, CONTEXT)
    held_out = torch.arange(len(windows)) % 100 == 0
    return [(part[:, :-1], part[:, 1:]) for part in (windows[~held_out], windows[held_out])]


class Mlp(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, images):
        return super().forward(images / 255 - 0.29)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.position = nn.Embedding(128, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))

    def forward(self, ids):
        hidden = self.token(ids) + self.position.weight
        for layer in self.layers:
            hidden = layer(hidden, nn.Transformer.generate_square_subsequent_mask(CONTEXT))
        return self.head(hidden)


# The model, its data, its batch size, AdamW's rate, and the seconds for a batch on a fast worker.
MODELS = {
    "fashion": (Mlp, fashion, 96, 1e-3, 0.1),
    "transformer": (Transformer, text, 12, 3e-3, 0.16),
}


def loss(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())
