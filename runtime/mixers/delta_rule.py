"""The gated delta rule, and Kimi's delta attention, on the caller's own scan function."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from planner import Plan
from planner.backend import compiled_of
from runtime.base.online_softmax import accum_dtype
from runtime.base.torch_internals import not_traced
from runtime.mixers.rank_pieces import check_call
from runtime.mixers.state_passing import Scanned, check_scan_options, pass_states

# Here the values and the identity are scanned apart, since FlashQLA takes no width above 128. One wider scan is
# faster elsewhere.
NARROW_SCANS = ("cuda",)


@not_traced
def delta_rule(
    plan: Plan,
    scan: Callable[..., tuple[Tensor, Tensor]],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    output_final_state: bool = False,
    sequence: str | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Run the gated delta rule over the whole sequence, from this rank's tokens to its tokens of the output.

    Each document starts from a zero state, and in a tree from its parent's. Collective over the CP group, forward and
    backward. What a rank sends does not grow with the length.

    Args:
        plan: A plan that is bound to the batch.
        scan: The scan on one device, such as flash-linear-attention's `chunk_gated_delta_rule` or `chunk_kda`. It is
            called as `scan(q, k, v, g=, beta=, initial_state=, output_final_state=True, **options)`, also with
            key_dim more columns in `v` and in the state.
        q: [batch, local tokens, key heads, key_dim].
        k: Shaped like `q`.
        v: [batch, local tokens, heads, value_dim].
        g: The log of the decay, [batch, local tokens, heads], or with key_dim last for a decay of each channel.
        beta: [batch, local tokens, heads].
        output_final_state: Also return the state after the last token. Each row must be one document.
        sequence: The sequence, where the spec has several.
        **options: Passed on to `scan`, such as `scale` and `use_qk_l2norm_in_kernel`.

    Returns:
        The output, shaped like `v`, and the final state [batch, heads, key_dim, value_dim] on every rank, or None.

    Raises:
        ValueError: A tensor does not fit the plan, or an option describes the documents or changes `g` or `beta`.

    Example:
        >>> out, _ = runtime.delta_rule(plan, chunk_gated_delta_rule, q, k, v, g, beta, use_qk_l2norm_in_kernel=True)
    """
    compiled = compiled_of(plan)
    sequence = compiled.sequence_name(sequence)
    check_scan_options(compiled, sequence, options, _NOT_OPTIONS, final=output_final_state)
    check_call(compiled, sequence, "the delta rule", {"q": q, "k": k, "v": v, "g": g, "beta": beta})
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError("q, k and v must each be [batch, tokens, heads, dim].")
    recurrence = _DeltaRule(scan, options, k, v)
    return pass_states(compiled, sequence, recurrence, (q, k, v, g, beta), final=output_final_state)


# Padding is told by g = 0 and beta = 0, and a state is [key_dim, value_dim].
_NOT_OPTIONS = (
    "use_gate_in_kernel",
    "use_beta_sigmoid_in_kernel",
    "transpose_state_layout",
    "state_v_first",
    "head_first",
)


class _DeltaRule:
    """A map is [B | M], where the leaving state is B + M @ entering.

    The columns of a state never mix. So one call from the state [0 | I], with zeros for the further columns of v,
    ends in [B | M], and its further columns of output say how each token reads the entering state.
    """

    def __init__(
        self, scan: Callable[..., tuple[Tensor, Tensor]], options: dict[str, Any], k: Tensor, v: Tensor
    ) -> None:
        self._scan, self._options = scan, options
        self._key_dim, self._value_dim = k.shape[3], v.shape[3]
        self.map_shape: tuple[int, ...] = (v.shape[2], k.shape[3], v.shape[3] + k.shape[3])
        self.dtype = accum_dtype(v.dtype)

    def scan(self, tensors: Sequence[Tensor], real: Tensor | None, *, continues: bool) -> Scanned:
        (q, k, v, g, beta), key_dim, value_dim = tensors, self._key_dim, self._value_dim
        if real is not None:
            g, beta = (x.masked_fill(~real.view(*real.shape, *[1] * (x.ndim - 2)), 0) for x in (g, beta))
        scan = partial(self._scan, q, k, g=g, beta=beta, output_final_state=True, **self._options)
        if not continues:
            out, state = scan(v, initial_state=None)
            reads, maps = out, F.pad(state, (0, key_dim))
        elif v.device.type in NARROW_SCANS:
            out, added = scan(v, initial_state=None)
            reads, matrix = scan(v.new_zeros(*v.shape[:3], key_dim), initial_state=self._identity(v, 0))
            maps = torch.cat([added, matrix], -1)
        else:
            both, maps = scan(F.pad(v, (0, key_dim)), initial_state=self._identity(v, value_dim))
            out, reads = both.split([value_dim, key_dim], 3)
        maps = maps.to(self.dtype)
        return Scanned(out, maps, lambda entering: torch.einsum("nthk,nhkv->nthv", reads.to(self.dtype), entering))

    def _identity(self, v: Tensor, zeros: int) -> Tensor:
        """[pieces, heads, key_dim, zeros + key_dim]."""
        identity = F.pad(torch.eye(self._key_dim, dtype=self.dtype, device=v.device), (zeros, 0))
        return identity.expand(len(v), v.shape[2], -1, -1).contiguous()

    def leaving(self, maps: Tensor, entering: Tensor | None) -> Tensor:
        added, matrix = maps.tensor_split([self._value_dim], -1)
        return added if entering is None else added + matrix @ entering

    def no_tokens(self, tensors: Sequence[Tensor]) -> Tensor:
        return tensors[2]
