"""torch's kernels and the installed libraries on a causal pack. Each takes and gives [1, tokens, heads, dim]."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from runtime.kernels import libraries
from runtime.kernels.base import Traits
from runtime.kernels.device.varlen import PackedRanges
from runtime.kernels.device.windows import CAUSAL, Window
from runtime.kernels.libraries.base import LibraryCall
from runtime.kernels.libraries.cudnn import Cudnn, VarlenCudnn
from runtime.kernels.libraries.flash import Flash2
from runtime.kernels.score_mod import ScoreMod


class _OneCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx, library, call, scores, *operands):
        out, lse = library.forward(operands, call, scores)
        ctx.save_for_backward(*operands, out, lse)
        ctx.given = library, call, scores
        return out

    @staticmethod
    def backward(ctx, dout):
        library, call, scores = ctx.given
        return None, None, None, *library.backward((dout, *ctx.saved_tensors), call, scores)


def installed(documents, window, softcap, device, head_dim):
    """FlashAttention 3 and 4, and cuDNN's variable-length op, each in one call with no copy or merge around it."""
    if device != "cuda":
        return {}
    stops, device = np.cumsum(documents), torch.device(device)
    ranges, scores = PackedRanges(stops - documents, stops, device), ScoreMod(scale=head_dim**-0.5, softcap=softcap)
    call = LibraryCall(ranges, ranges, Window(window - 1, 0) if window else CAUSAL, overlaps=False)
    found = libraries.candidates(replace(Traits.plain(device, torch.bfloat16, head_dim), softcap=softcap or 0.0))
    unfit = (Cudnn, Flash2, VarlenCudnn) if window else (Cudnn, Flash2)

    def attention_of(library):
        return lambda q, k, v: _OneCall.apply(library, call, scores, q.squeeze(0), k.squeeze(0), v.squeeze(0))[None]

    return {each.name.removeprefix("cuda-"): attention_of(each) for each in found if not isinstance(each, unfit)}


def cudnn(q, k, v):
    """One document only."""
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        operands = (tensor.transpose(1, 2) for tensor in (q, k, v))
        return scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True).transpose(1, 2)


def flash(documents, window, device):
    cu_seqlens = torch.tensor([0, *np.cumsum(documents)], dtype=torch.int32).to(device, non_blocking=True)
    reach = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    sizes = (cu_seqlens, cu_seqlens, max(documents), max(documents))

    def attend(q, k, v):
        return torch.ops.aten._flash_attention_forward(q[0], k[0], v[0], *sizes, 0.0, True, False, **reach)[0][None]

    return attend


def flex(documents, window, softcap, device):
    document = torch.arange(len(documents)).repeat_interleave(torch.tensor(documents)).to(device)
    tokens = len(document)

    def visible(row, head, query, key):
        return (document[query] == document[key]) & (key <= query) & (query - key < (window or tokens))

    def capped(score, *indices):
        return softcap * torch.tanh(score / softcap)

    @cache
    def blocks():
        if device != "cuda":
            raise NotImplementedError("flex_attention has a backward only on a GPU")
        return torch.compile(create_block_mask)(visible, None, None, tokens, tokens, device=device)

    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False)

    def attend(q, k, v):
        operands = (tensor.transpose(1, 2) for tensor in (q, k, v))
        return compiled(*operands, capped if softcap else None, blocks(), enable_gqa=True).transpose(1, 2)

    return attend
