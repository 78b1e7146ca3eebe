"""The table of `runtime check`: how fast the device runs each candidate kernel."""

from collections.abc import Iterator

import torch

from planner.backend import Compiled
from runtime.attn.selection import Selection
from runtime.attn.selection.timing import KINDS
from runtime.kernels.base import Traits

_USUAL_HEAD_DIM = 128


def rate_lines(compiled: Compiled, device: torch.device) -> Iterator[str]:
    """Time every candidate anew, for the spec's dtype and head dims. Training then finds these verdicts on disk."""
    dims = {(layer.head_dim or _USUAL_HEAD_DIM, layer.value_dim) for layer in compiled.spec.attention.values()}
    for head_dim, value_dim in sorted(dims, key=str) or [(_USUAL_HEAD_DIM, None)]:
        traits = Traits.plain(device, getattr(torch, compiled.spec.dtype), head_dim, value_dim)
        selection = Selection(traits, compiled.spec.topology.kernel, afresh=True)
        selection.choose()
        if selection.verdicts:
            yield f"TFLOP/s forward / backward, in {compiled.spec.dtype} at head dim {head_dim}:"
            yield "".join(f"{kind:>20}" for kind in KINDS)
        for verdict in selection.verdicts.values():
            pairs = zip(verdict.forward or (), verdict.backward or (), strict=True)
            rates = "".join(f"{f'{forward:.3g} / {backward:.3g}':>20}" for forward, backward in pairs)
            yield f"{rates or verdict.fault}  {verdict.candidate}"
