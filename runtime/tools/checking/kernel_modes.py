"""One small problem for each way in which a kernel is called. Each rank solves it alone, with no traffic."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

import planner
from planner.backend import Attention
from runtime.attn.api import attention
from runtime.kernels import kernels_used
from runtime.tools.checking.dense import dense_attention, visible_pairs
from runtime.tools.checking.report import difference

_HEADS, _KV_HEADS, _DROPOUT = 4, 2, 0.25
_PACK = (150, 1, 33, 70)


@dataclass(frozen=True)
class KernelMode:
    """general: a dense mask as well, which hides all keys from some queries."""

    documents: tuple[int, ...] = (200,)
    mask: Literal["causal", "full"] = "causal"
    window: int | None = None
    rows: int = 1
    head_dim: int = 128
    value_dim: int = 128
    general: bool = False
    bias: Literal["fixed", "learned"] | None = None
    sinks: bool = False
    softcap: float | None = None
    dropout: bool = False


KERNEL_MODES = {
    "full": KernelMode(mask="full"),
    "causal, two rows": KernelMode(rows=2),
    # Ascend's causal mask is a table of 2,048 tokens, whatever the length.
    "causal, 2,200 tokens": KernelMode((2200,), head_dim=16, value_dim=16),
    "window": KernelMode(window=37),
    "two-sided window": KernelMode(mask="full", window=37),
    "packed, full": KernelMode(_PACK, "full"),
    "packed, causal": KernelMode(_PACK),
    "packed, window": KernelMode(_PACK, window=20),
    "packed, window of 1": KernelMode(_PACK, window=1),
    "general mask": KernelMode(mask="full", general=True),
    # The keys come in two blocks, so partial results are merged, some of them from rows that saw no key.
    "general mask, merged": KernelMode((2100,), "full", head_dim=16, value_dim=16, general=True),
    "bias": KernelMode(bias="fixed"),
    "learned bias": KernelMode(bias="learned"),
    "sinks": KernelMode(sinks=True),
    "softcap": KernelMode(softcap=5.0),
    "keys of 192, values of 128": KernelMode(head_dim=192),
    "heads of 512": KernelMode(head_dim=512, value_dim=512),
    # The values are one-hot, so the output shows which weights were dropped.
    "dropout": KernelMode((128,), dropout=True),
    "dropout, packed": KernelMode((70, 19, 39), dropout=True),
    "dropout with a bias": KernelMode((128,), bias="fixed", dropout=True),
}


def run_mode(mode: KernelMode, device: torch.device, dtype: torch.dtype) -> tuple[dict[str, float], str]:
    """How far each result is from dense attention, and which kernels ran."""
    generator, length = torch.Generator().manual_seed(0), sum(mode.documents)
    layer = {"mask": mode.mask, "window": mode.window}
    plan = planner.compile({"topology": {"cp": 1}, "attention": {"decoder": layer}})
    plan = plan.bind({"text": list(mode.documents)})
    shapes = [
        (_HEADS, mode.head_dim),
        (_KV_HEADS, mode.head_dim),
        (_KV_HEADS, mode.value_dim),
        (_HEADS, mode.value_dim),
    ]
    q, k, v, dout = (torch.randn(mode.rows, n, length, dim, generator=generator).to(dtype) for n, dim in shapes)
    if mode.dropout:
        v = torch.eye(length, dtype=dtype).repeat(mode.rows, _KV_HEADS, 1, 1)
    visible, extras = visible_pairs(Attention.model_validate(layer), list(mode.documents)), {}
    options: dict[str, Any] = {"softcap": mode.softcap, "dropout": _DROPOUT * mode.dropout}
    if mode.general:
        visible = visible & _general_mask(length, generator)
        options["mask"] = visible.to(device)
    if mode.bias:
        extras["bias"] = torch.randn(length, length, generator=generator).to(dtype)
    if mode.sinks:
        extras["sinks"] = torch.randn(_HEADS, generator=generator).to(dtype)
    learned = [name for name in extras if name == "sinks" or mode.bias == "learned"]

    local = [tensor.detach().to(device).requires_grad_() for tensor in (q, k, v)]
    options |= {name: tensor.detach().to(device).requires_grad_(name in learned) for name, tensor in extras.items()}
    with warnings.catch_warnings():
        # The report names the kernel, so the warning of a fall back adds nothing.
        warnings.simplefilter("ignore")
        out = attention(plan, *local, **options)
        got = [out, *torch.autograd.grad(out, [*local, *(options[name] for name in learned)], dout.to(device))]
        again = attention(plan, *local, **options) if mode.dropout else None

    exact = {name: tensor.double().requires_grad_(name in learned) for name, tensor in extras.items()}
    dropout_scale = None if again is None else _dropout_scale(out, again, visible)
    expected = dense_attention([q, k, v], dout, visible, softcap=mode.softcap, dropout_scale=dropout_scale, **exact)
    expected += [grad for name in learned if (grad := exact[name].grad) is not None]
    labels = ["out", "dq", "dk", "dv", *(f"d{name}" for name in learned)]
    # Under a window of 1 the true dq and dk are 0, so the inputs' size is the least that an error is held against.
    differences = {name: difference(a, b, floor=1.0) for name, a, b in zip(labels, got, expected, strict=True)}
    return differences, " and ".join(kernels_used(plan)["decoder"])


def _general_mask(length: int, generator: torch.Generator) -> Tensor:
    """Of each 8 queries one sees no key, one only the first keys, and one only the last."""
    visible = torch.rand(length, length, generator=generator) < 0.5
    visible[0::8], visible[1::8, 16:], visible[2::8, :-16] = False, False, False
    return visible


def _dropout_scale(out: Tensor, again: Tensor, visible: Tensor) -> Tensor:
    """What dropout made of each weight, read from the output. again: the output of a second call."""
    kept = out.detach().cpu() != 0
    share = float(kept.sum() / visible.expand_as(kept).sum())
    if not math.isclose(share, 1 - _DROPOUT, abs_tol=0.03):
        raise RuntimeError(f"dropout of {_DROPOUT} kept {share:.2f} of the weights")
    if torch.equal(kept, again.detach().cpu() != 0):
        raise RuntimeError("two calls dropped the same weights")
    return kept / (1 - _DROPOUT)
