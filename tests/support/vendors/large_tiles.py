"""cuDNN's ops, and the private functions of FlashAttention 3 and 4, on the CPU and by their published contracts."""

from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch

from tests.support.vendors import dense
from tests.support.vendors.cuda import HALVES
from tests.support.vendors.dense import Problem, require


@cache
def register_cudnn():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_cudnn_attention", cudnn_forward, "CPU")
    library.impl("_scaled_dot_product_cudnn_attention_backward", cudnn_backward, "CPU")
    return library


def _cudnn_problem(q, k, v, bias, dropout, causal, scale):
    dense.require_dtype(HALVES, q, k, v)
    require(bias is None and not dropout and q.shape[3] % 8 == 0 and k.shape[2] > 1, "the call is not supported")
    offset = dense.offsets(q.shape[2], k.shape[2], bottom_right=False)
    return Problem(q, k, v, (offset <= 0) | (not causal), scale)


def cudnn_forward(q, k, v, bias, with_lse, dropout=0.0, causal=False, debug=False, *, scale):
    dense.CALLS.append(("cudnn", causal, *((tuple(t.shape), t.stride()) for t in (q, k, v))))
    out, peak, total = _cudnn_problem(q, k, v, bias, dropout, causal, scale).forward()
    lse, seed = (peak + total.log()).to(dense.statistics_dtype(q))[..., None], torch.zeros((), dtype=torch.int64)
    unused = torch.empty(0)
    return torch.empty_like(q).copy_(out), lse, unused, unused, q.shape[2], k.shape[2], seed, seed, unused


def cudnn_backward(dout, q, k, v, out, lse, seed, offset, bias, cu_q, cu_k, max_q, max_k, dropout, causal, *, scale):
    dense.CALLS.append(("cudnn backward", causal, *((tuple(t.shape), t.stride()) for t in (q, k, v))))
    # Its cache of plans does not look at these strides.
    require(out.stride() == dout.stride() == q.stride(), "out and its gradient must be laid out as the queries are")
    require(lse.shape == (*q.shape[:3], 1) and lse.is_contiguous(), "the log-sum-exp must be contiguous [B, N, Sq, 1]")
    require((max_q, max_k) == (q.shape[2], k.shape[2]), "the lengths are wrong")
    gradients = _cudnn_problem(q, k, v, bias, dropout, causal, scale).backward(dout, out, lse[..., 0])
    return tuple(torch.empty_like(like).copy_(gradient) for like, gradient in zip((q, k, v), gradients, strict=False))


def _flash_scores(q, k, scale, causal, left, right, softcap):
    """[batch, heads, queries, keys]. The diagonal ends at the bottom right."""
    dense.require_dtype(HALVES, q, k)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k.repeat_interleave(q.shape[2] // k.shape[2], 2)) * scale
    offset, right = dense.offsets(q.shape[1], k.shape[1], bottom_right=True), 0 if causal else right
    visible = (offset >= -(1 << 30 if left is None else left)) & (offset <= (1 << 30 if right is None else right))
    return (softcap * torch.tanh(scores / softcap) if softcap else scores).masked_fill(~visible, -torch.inf)


def _flash_forward(name, q, k, v, *options):
    dense.CALLS.append((name,))
    scores = _flash_scores(q, k, *options)
    out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v.repeat_interleave(q.shape[2] // v.shape[2], 2))
    return out, scores.logsumexp(-1).to(dense.statistics_dtype(q))


def _flash_backward(name, dout, q, k, v, out, lse, *options):
    dense.CALLS.append((f"{name} backward",))
    require(lse.shape == (len(q), q.shape[2], q.shape[1]) and lse.is_contiguous(), "the lse must be [B, N, Sq]")
    with torch.enable_grad():
        q, k, v = (tensor.detach().requires_grad_() for tensor in (q, k, v))
        weights = (_flash_scores(q, k, *options) - lse[..., None]).exp()
        products = torch.einsum("bqhd,bkhd->bhqk", dout, v.repeat_interleave(q.shape[2] // v.shape[2], 2))
        return torch.autograd.grad((weights * (products - (dout * out).sum(-1).mT[..., None])).sum(), (q, k, v))


def _module(name, **functions):
    module = ModuleType(name)
    vars(module).update(functions, __spec__=ModuleSpec(name, None), __path__=[])
    return module


def flash3_modules():
    def limits(left, right):
        return (None if side == -1 else side for side in (int(left), int(right)))

    def forward(q, k, v, *, softmax_scale, causal, window_size_left, window_size_right, softcap):
        sides = limits(window_size_left, window_size_right)
        return *_flash_forward("flash3", q, k, v, softmax_scale, causal, *sides, softcap), None, None

    def backward(*tensors, dq, dk, dv, softmax_scale, is_causal, window_size_left, window_size_right, softcap):
        sides = limits(window_size_left, window_size_right)
        gradients = _flash_backward("flash3", *tensors, softmax_scale, is_causal, *sides, softcap)
        torch._foreach_copy_([dq, dk, dv], list(gradients))

    name = "flash_attn_interface"
    return {name: _module(name, _flash_attn_forward=forward, _flash_attn_backward=backward)}


def flash4_modules():
    def forward(q, k, v, *, return_lse, softmax_scale, causal, window_size_left, window_size_right, softcap):
        require(return_lse and -1 not in (window_size_left, window_size_right), "no limit is None")
        options = (softmax_scale, causal, window_size_left, window_size_right, softcap)
        return *_flash_forward("flash4", q, k, v, *options), None, None, None

    def backward(q, k, v, out, dout, lse, *, softmax_scale, causal, window_size_left, window_size_right, softcap):
        options = (softmax_scale, causal, window_size_left, window_size_right, softcap)
        return _flash_backward("flash4", dout, q, k, v, out, lse, *options)

    interface = _module("flash_attn.cute.interface", _flash_attn_fwd=forward, _flash_attn_bwd=backward)
    return {module.__name__: module for module in (_module("flash_attn"), _module("flash_attn.cute"), interface)}
