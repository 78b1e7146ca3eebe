"""A hand-written model with a vision tower."""

import torch
import torch.nn.functional as F
from torch import nn

IMAGES, TEXT, FIRST = [12, 4, 8], 20, 7


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x, attend):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return x + self.out(attend(q, k, v).transpose(1, 2).flatten(2))


def within_images(q, k, v):
    image = torch.arange(len(IMAGES)).repeat_interleave(torch.tensor(IMAGES))
    return F.scaled_dot_product_attention(q, k, v, image[:, None] == image)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.merger, self.head = nn.Embedding(61, 8), nn.Linear(32, 8), nn.Linear(8, 61)
        self.tower, self.decoder = Block(), Block()

    def fused(self, ids, seen):
        features, x = self.merger(seen.reshape(1, -1, 32)), self.embed(ids)
        return torch.cat([x[:, :FIRST], features, x[:, FIRST + features.shape[1] :]], dim=1)

    def forward(self, ids, patches):
        x = self.decoder(self.fused(ids, self.tower(patches, within_images)), causal)
        return F.cross_entropy(self.head(x)[0], ids[0].roll(-1))
