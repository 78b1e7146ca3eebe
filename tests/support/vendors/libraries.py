"""cuDNN's ops, and the private functions of FlashAttention 3 and 4, on the CPU and by their published contracts."""

from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch

from tests.support.vendors import dense, signatures
from tests.support.vendors.cuda import HALVES, sequences
from tests.support.vendors.dense import Problem, require


@cache
def register_cudnn():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_cudnn_attention", cudnn_forward, "CPU")
    library.impl("_scaled_dot_product_cudnn_attention_backward", cudnn_backward, "CPU")
    library.impl("_cudnn_attention_forward", cudnn_varlen_forward, "CPU")
    library.impl("_cudnn_attention_backward", cudnn_varlen_backward, "CPU")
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


class _Varlen:
    """A call on [tokens, heads, dim]. Each diagonal ends at the bottom right. left, right: None for no limit."""

    def __init__(self, name, q, k, v, lengths, scale, causal, left=None, right=None, softcap=0):
        dense.require_dtype(HALVES, q, k, v)
        require(q.ndim == 3 and lengths[0] is not None, "tensors are [T, N, D], with boundaries")
        self.name, self.tensors, self.ranges = name, (q, k, v), sequences(q, k, *lengths)
        self.scale, self.softcap, right = scale, softcap, 0 if causal else right
        # A side of the window that passes the longest keys is taken for no limit.
        self.sides = [1 << 30 if side is None or side >= lengths[3] else side for side in (left, right)]

    def forward(self):
        dense.CALLS.append((self.name, len(self.ranges)))
        q, k, v = self.tensors
        scores = self._scores(q, k)
        out = torch.einsum("hqk,khd->qhd", scores.softmax(-1), self._repeated(v))
        return out, scores.logsumexp(-1).to(dense.statistics_dtype(q))

    def backward(self, dout, out, lse):
        dense.CALLS.append((f"{self.name} backward", len(self.ranges)))
        require(lse.shape == out.shape[1::-1] and lse.is_contiguous(), "the lse must be contiguous [N, T]")
        with torch.enable_grad():
            q, k, v = (tensor.detach().requires_grad_() for tensor in self.tensors)
            weights = (self._scores(q, k) - lse[..., None]).exp()
            products = torch.einsum("qhd,khd->hqk", dout, self._repeated(v))
            return torch.autograd.grad((weights * (products - (dout * out).sum(-1).T[..., None])).sum(), (q, k, v))

    def _repeated(self, tensor):
        return tensor.repeat_interleave(self.tensors[0].shape[1] // tensor.shape[1], 1)

    def _scores(self, q, k):
        visible = torch.zeros(len(q), len(k), dtype=torch.bool)
        for queries, keys in self.ranges:
            offset = dense.offsets(*visible[queries, keys].shape, bottom_right=True)
            visible[queries, keys] = (offset >= -self.sides[0]) & (offset <= self.sides[1])
        scores = torch.einsum("qhd,khd->hqk", q, self._repeated(k)) * self.scale
        capped = self.softcap * torch.tanh(scores / self.softcap) if self.softcap else scores
        return capped.masked_fill(~visible, -torch.inf)


def _cudnn_varlen(q, k, v, bias, lengths, dropout, causal, scale):
    require(bias is None and not dropout and lengths[2] > 128, "the call is not supported")
    require(not causal or torch.equal(*lengths[:2]), "its diagonal would start at the top left")
    return _Varlen("cudnn varlen", q, k, v, lengths, scale, causal)


def cudnn_varlen_forward(q, k, v, bias, cu_q, cu_k, max_q, max_k, with_lse, dropout=0.0, causal=False, *, scale):
    seed = torch.zeros((), dtype=torch.int64)
    out, lse = _cudnn_varlen(q, k, v, bias, (cu_q, cu_k, max_q, max_k), dropout, causal, scale).forward()
    return out, lse, cu_q, cu_k, max_q, max_k, seed, seed, torch.empty(0)


def cudnn_varlen_backward(dout, q, k, v, out, lse, seed, offset, bias, *rest, scale):
    # Autograd is off inside an op, so this goes by the formula.
    call, parts = _cudnn_varlen(q, k, v, bias, rest[:4], *rest[4:], scale), []
    dense.CALLS.append(("cudnn varlen backward", len(call.ranges)))
    require(lse.shape == out.shape[1::-1] and lse.is_contiguous(), "the lse must be contiguous [N, T]")
    for queries, keys in call.ranges:
        tensors = [t.transpose(0, 1)[None] for t in (q[queries], k[keys], v[keys], dout[queries], out[queries])]
        visible = dense.offsets(len(q[queries]), len(k[keys]), bottom_right=False) <= call.sides[1]
        parts.append(Problem(*tensors[:3], visible, scale).backward(*tensors[3:], lse[:, queries])[:3])
    return tuple(torch.cat(column, 2)[0].transpose(0, 1) for column in zip(*parts, strict=True))


def _flash_call(name, no_limit, *, q, k, v, softmax_scale, softcap, **given):
    lengths = [given[key] for key in ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")]
    sides = given.get("window_size") or (given["window_size_left"], given["window_size_right"])
    require(all(side == no_limit or (side is not None and side >= 0) for side in sides), f"no limit is {no_limit}")
    sides = [None if side == no_limit else side for side in sides]
    return _Varlen(
        name, q, k, v, lengths, softmax_scale, given.get("causal") or given.get("is_causal"), *sides, softcap
    )


def _module(name, **functions):
    module = ModuleType(name)
    vars(module).update(functions, __spec__=ModuleSpec(name, None), __path__=[], __file__=__file__)
    return module


def flash3_modules(parameters=signatures.FLASH3):
    def forward(**given):
        return *_flash_call("flash3", -1, **given).forward(), None, None

    def backward(*, dout, out, softmax_lse, dq, dk, dv, **given):
        torch._foreach_copy_([dq, dk, dv], list(_flash_call("flash3", -1, **given).backward(dout, out, softmax_lse)))

    forward, backward = map(signatures.with_signature, parameters, (forward, backward))
    name = "flash_attn_interface"
    return {name: _module(name, _flash_attn_forward=forward, _flash_attn_backward=backward)}


def flash4_modules():
    def forward(*, return_lse, **given):
        require(return_lse, "it returns the lse only if asked")
        return *_flash_call("flash4", None, **given).forward(), None, None, None

    def backward(*, out, dout, lse, **given):
        return _flash_call("flash4", None, **given).backward(dout, out, lse)

    forward, backward = map(signatures.with_signature, signatures.FLASH4, (forward, backward))
    interface = _module("flash_attn.cute.interface", _flash_attn_fwd=forward, _flash_attn_bwd=backward)
    return {module.__name__: module for module in (_module("flash_attn"), _module("flash_attn.cute"), interface)}
