"""A hand-written model with its spec, for tensor parallelism and FSDP2."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.models import assert_same_gradients

SPEC = {"attention": {"decoder": {"heads": 4, "kv_heads": 2, "head_dim": 6}}}
TENSORS = {"tensors": {"x": {"dims": ["batch", "text", "width"]}}}


def sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


class Block(nn.Module):
    """The fused projection is laid out by KV head, as [q, q, k, v], so that a cut between rows leaves whole heads."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(24), nn.Linear(24, 48), nn.Linear(24, 24)
        self.experts, self.attend = nn.ModuleList(nn.Linear(24, 24) for _ in range(2)), sdpa

    def forward(self, x, expert):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (-1, 4, 6)).split([2, 1, 1], dim=3)
        heads = self.attend(*(part.flatten(2, 3).transpose(1, 2) for part in (q, k, v)))
        return x + self.experts[expert](self.out(heads.transpose(1, 2).flatten(2)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(24, 5)

    def forward(self, x, expert=0, blocks=(0, 1)):
        for index in blocks:
            x = self.blocks[index](x, expert)
        return self.head(x)


def made():
    model = Model().double()
    return model, copy.deepcopy(model), torch.randn(2, 11, 24, dtype=torch.float64)


def compare(model, reference, got, want):
    torch.testing.assert_close(got, want, rtol=1e-9, atol=1e-9)
    (got.sin().sum() + want.sin().sum()).backward()
    assert_same_gradients(model, reference, 1e-9)
