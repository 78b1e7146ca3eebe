"""Mamba2's scan, on the caller's own scan function."""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from planner import Plan
from planner.backend import compiled_of
from runtime.base.online_softmax import accum_dtype
from runtime.base.torch_internals import not_traced
from runtime.mixers.rank_pieces import after, check_call
from runtime.mixers.state_passing import Scanned, check_scan_options, pass_states


@not_traced
def mamba2_scan(
    plan: Plan,
    scan: Callable[..., tuple[Tensor, Tensor]],
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, inf),
    z: Tensor | None = None,
    return_final_states: bool = False,
    sequence: str | None = None,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Run Mamba2's scan over the whole sequence, from this rank's tokens to its tokens of the output.

    Each document starts from a zero state, and in a tree from its parent's. Collective over the CP group, forward and
    backward. What a rank sends does not grow with the length.

    Args:
        plan: A plan that is bound to the batch.
        scan: The scan on one device, such as mamba_ssm's `mamba_chunk_scan_combined`. It is called as
            `scan(x, dt, A, B, C, return_final_states=True, **options)`, with the step sizes worked out already.
        x: [batch, local tokens, heads, head_dim].
        dt: [batch, local tokens, heads].
        A: [heads].
        B: [batch, local tokens, groups, state size].
        C: Shaped like `B`.
        dt_bias: [heads], added to `dt`.
        dt_softplus: Then apply a softplus.
        dt_limit: Then clamp to this range.
        z: Shaped like `x`. The output is multiplied by its SiLU.
        return_final_states: Also return the state after the last token. Each row must be one document.
        sequence: The sequence, where the spec has several.
        **options: Passed on to `scan`, such as `chunk_size` and `D`.

    Returns:
        The output, shaped like `x`. With `return_final_states`, also the state: [batch, heads, head_dim, state size].

    Raises:
        ValueError: A tensor does not fit the plan, or an option describes the documents.

    Example:
        >>> y = runtime.mamba2_scan(plan, mamba_chunk_scan_combined, x, dt, A, B, C, chunk_size=256, dt_softplus=True)
    """
    compiled = compiled_of(plan)
    sequence = compiled.sequence_name(sequence)
    check_scan_options(compiled, sequence, options, ("return_varlen_states",), final=return_final_states)
    check_call(
        compiled, sequence, "Mamba2's scan", {"x": x, "dt": dt, "B": B, "C": C} | ({} if z is None else {"z": z})
    )
    if not x.ndim == B.ndim == C.ndim == 4:
        raise ValueError("x must be [batch, tokens, heads, head_dim], and B and C [batch, tokens, groups, state size].")
    dt = dt.to(accum_dtype(dt.dtype)) + (0 if dt_bias is None else dt_bias)
    dt = after((F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit), A, options.get("D"))
    recurrence = _Mamba2(scan, options, A, x, B)
    out, state = pass_states(compiled, sequence, recurrence, (x, dt, B, C), final=return_final_states)
    out = out if z is None else out * F.silu(z)
    return out if state is None else (out, state)


class _Mamba2:
    """The state decays by one factor for each head. A map is what the piece adds, flat, and then that factor."""

    def __init__(
        self, scan: Callable[..., tuple[Tensor, Tensor]], options: dict[str, Any], A: Tensor, x: Tensor, B: Tensor
    ) -> None:
        self._scan, self._options, self._A = scan, options, A
        self._state_shape = (x.shape[3], B.shape[3])
        self.map_shape: tuple[int, ...] = (x.shape[2], x.shape[3] * B.shape[3] + 1)
        self.dtype = accum_dtype(x.dtype)

    def scan(self, tensors: Sequence[Tensor], real: Tensor | None, *, continues: bool) -> Scanned:
        x, dt, B, C = tensors
        dt = dt if real is None else dt * real[..., None]
        out, state = self._scan(x, dt, self._A, B, C, return_final_states=True, **self._options)
        decay = (dt * self._A).to(self.dtype).cumsum(1).exp()

        def entering(states: Tensor) -> Tensor:
            read = torch.einsum("ntgs,nghps->ntghp", C.to(self.dtype), states.unflatten(1, (C.shape[2], -1)))
            return read.flatten(2, 3) * decay[..., None]

        return Scanned(out, torch.cat([state.flatten(2).to(self.dtype), decay[:, -1, :, None]], 2), entering)

    def leaving(self, maps: Tensor, entering: Tensor | None) -> Tensor:
        added: Tensor = maps[..., :-1].unflatten(-1, self._state_shape)
        return added if entering is None else added + maps[..., -1:, None] * entering

    def no_tokens(self, tensors: Sequence[Tensor]) -> Tensor:
        return tensors[0]
