"""One attention layer of Llama 3 8B."""

from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

import planner
from benchmarks.lone_rank import lone_rank, with_backward
from benchmarks.one_gpu import whole
from benchmarks.one_gpu.clock import those_that_run
from benchmarks.sizes import near

HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
LONG_DOCUMENTS = (8, 1.5)


class Case(NamedTuple):
    """lengths: mu and sigma of the documents' log-normal lengths. None is one document."""

    target: float
    lengths: tuple[float, float] | None = None
    window: int | None = None
    softcap: float | None = None


CASES = {
    "causal": Case(0.92),
    "long documents": Case(0.92, LONG_DOCUMENTS),
    "window": Case(0.92, window=near(4096)),
    "window, softcap": Case(0.75, window=near(4096), softcap=50.0),
    "chats": Case(0.85, (6.7, 0.8)),
    "short documents": Case(0.60, (4.8, 0.5)),
    "narrow window": Case(0.60, window=near(128)),
}


def draw_pack(tokens, mu, sigma, seed=0):
    """The last document is cut to fit."""
    ends = np.ceil(np.random.default_rng(seed).lognormal(mu, sigma, tokens)).cumsum().astype(int)
    return np.diff([0, *ends[ends < tokens], tokens]).tolist()


@contextmanager
def contenders(name, options):
    """The ways to run the whole layer on one device, and the ranks."""
    _, lengths, window, softcap = CASES[name]
    documents = draw_pack(options.tokens, *lengths) if lengths else [options.tokens]
    noise = torch.randn(2 * options.tokens * HEADS, HEAD_DIM, device=options.device, dtype=torch.bfloat16).sigmoid()

    def plan(cp, strategy):
        layer = {"heads": HEADS, "kv_heads": KV_HEADS, "head_dim": HEAD_DIM, "window": window}
        spec = {"sequences": {"text": {"documents": documents}}, "attention": {"decoder": layer}}
        return planner.compile(spec | {"topology": {"cp": cp, "strategy": strategy}})

    kernels = {"flex": whole.flex(documents, window, softcap, options.device)}
    kernels |= whole.installed(documents, window, softcap, options.device, HEAD_DIM)
    if not softcap:
        kernels["flash"] = whole.flash(documents, window, options.device)
    if not (softcap or window or lengths):
        kernels["cuDNN"] = whole.cudnn
    sizes = (options.tokens, (HEADS, KV_HEADS))
    alone = those_that_run({kernel: with_backward(attend, noise, *sizes) for kernel, attend in kernels.items()})
    alone["seqplan"] = lone_rank(plan(1, "auto"), 0, noise, softcap=softcap)
    split = plan(options.cp, options.strategy)
    yield alone, {rank: lone_rank(split, rank, noise, softcap=softcap) for rank in range(options.cp)}
