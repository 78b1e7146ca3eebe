"""`runtime.KVCache`: one layer's keys and values, split over the ranks of a CP group."""

import math

import torch
from torch import Tensor, nn

from planner import Plan
from planner.backend import Compiled, compiled_of, either
from runtime.attn.arguments import ORDERS, canonical, read_bias, read_mask, read_number, read_sinks
from runtime.attn.decode.attend import Reach, attend_held, merged
from runtime.attn.decode.fused import FusedAttention
from runtime.attn.decode.local_cache import Held
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.sharding import check_local_tokens, local_positions
from runtime.kernels.score_mod import ScoreMod

_BATCHED_ORDERS = ("bhsd", "bshd", "sbhd")


class KVCache:
    """One attention layer's keys and values, split over the ranks. They never move, and carry no gradient.

    Every rank of the CP group makes one. Its `attend` is collective.

    Args:
        plan: A plan that is bound to the prompt.
        k: This rank's shard of the prompt's keys, as `runtime.attention` took it.
        v: Likewise, the values.
        name: The layer type, where the spec has several.
        order: `bhsd`, `bshd` or `sbhd`, for these tensors and all later ones.

    Raises:
        ValueError: The tensors do not fit the plan, or no token can follow under its mask.

    Example:
        >>> cache = runtime.KVCache(plan, k, v)
    """

    def __init__(self, plan: Plan, k: Tensor, v: Tensor, *, name: str | None = None, order: str = "bhsd") -> None:
        compiled = compiled_of(plan)
        name = compiled.attention_name(name)
        if reason := cache_refusal(compiled, name):
            raise ValueError(reason)
        if order not in _BATCHED_ORDERS:
            raise ValueError(f"order is {order!r}. Use {either(_BATCHED_ORDERS)}.")
        k, v = _heads_first("k", k, order).detach(), _heads_first("v", v, order).detach()
        if k.shape[:3] != v.shape[:3] or compiled.batch_size not in (None, len(k)):
            raise ValueError(
                f"As [batch, heads, tokens, dim], k is {list(k.shape)} and v is {list(v.shape)}. They need the same "
                "heads and tokens, and the rows that the plan is bound to."
            )
        # A kernel takes one dtype. Under autocast, rotary positions leave the keys wider than the values.
        dtype = v.dtype if torch.is_autocast_enabled(v.device.type) else torch.promote_types(k.dtype, v.dtype)
        k, v = k.to(dtype), v.to(dtype)
        sequence, layer = compiled.sequences_of(name)[0], compiled.spec.attention[name]
        check_local_tokens(compiled, sequence, "k", k.shape[2])
        shape = compiled.shape(sequence)
        real = torch.stack([torch.from_numpy(row.real_tokens()) for row in shape.rows])
        positions = local_positions(compiled, sequence, torch.device("cpu"))
        self._compiled, self._order, self._length = compiled, order, shape.length
        window = None if layer.reach[0] is None else layer.reach[0] + 1
        self._reach = Reach(window, layer.chunk, real.byte().argmax(1).to(k.device).expand(len(k)))
        self._held = Held(k, v, real[:, positions].expand(len(k), -1), positions, self._reach.oldest(shape.length))
        # The tokens from before rows were repeated, of which there is one copy. `_held` has all later ones.
        self._shared: list[Held] = []
        self._fused = FusedAttention(compiled, name)

    @property
    def length(self) -> int:
        """The tokens so far on all ranks together, with the padding. It is the index of the next one."""
        return self._length

    @property
    def keys(self) -> Tensor:
        """Those that this rank holds. Under a window they are only the recent ones. Rows that share some get copies."""
        return self._joined([held.for_each_row(held.keys) for held in (*self._shared, self._held)])

    @property
    def values(self) -> Tensor:
        return self._joined([held.for_each_row(held.values) for held in (*self._shared, self._held)])

    @property
    def rows(self) -> int:
        """The size of the batch."""
        return len(self._held.keys)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float | None = None,
        mask: Tensor | None = None,
        bias: Tensor | nn.Module | None = None,
        sinks: Tensor | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        """Add new tokens, and return their attention over all tokens so far.

        Every rank passes all of the new tokens. Collective over the CP group.

        Args:
            q: [batch, heads, new tokens, head_dim], or as the cache's `order` says.
            k: [batch, kv_heads, new tokens, head_dim].
            v: [batch, kv_heads, new tokens, value_dim].
            scale: As for `runtime.attention`, like `sinks` and `softcap`.
            mask: With a row for each new token, and a column for each token so far, the new ones included.
            bias: Shaped like `mask`, or a module as for `runtime.attention`.

        Returns:
            The output for the new tokens. It is the same on all ranks, to the last bit.

        Raises:
            ValueError: A tensor does not fit the cache, or the ranks disagree.

        Example:
            >>> out = cache.attend(q, k, v)
        """
        q, k, v = (_heads_first(label, x, self._order) for label, x in zip("qkv", (q, k, v), strict=True))
        options = {"scale": scale, "mask": mask, "bias": bias, "sinks": sinks, "softcap": softcap}
        return self._in_order(self._attend(q, k, v, compare=True, **options))  # type: ignore[arg-type]

    def select_rows(self, rows: Tensor) -> None:
        """Keep these rows, in this order, as beam search does. A row may be named several times.

        The first time that one is, its copies go on to share the tokens so far.
        """
        count = self.rows
        if not isinstance(rows, Tensor) or rows.ndim != 1 or rows.dtype not in (torch.int32, torch.int64):
            raise ValueError("rows must be a 1-D tensor of row indices.")
        if not len(rows) or rows.min() < 0 or rows.max() >= count:
            raise ValueError(f"rows must name at least one row, and only rows from 0 to {count - 1}.")
        rows = rows.to(self._held.keys.device)
        if not self._shared and len(rows.unique()) < len(rows):
            self._shared, self._held = [self._held], self._held.emptied()
        for shared in self._shared:
            shared.share_rows(rows)
        self._held.select_rows(rows)
        self._reach = self._reach._replace(starts=self._reach.starts[rows])

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        compare: bool,
        scale: float | None,
        mask: Tensor | None,
        bias: Tensor | nn.Module | None,
        sinks: Tensor | None,
        softcap: float | None,
        among_new: Tensor | None = None,
    ) -> Tensor:
        """On [batch, heads, tokens, dim]. compare: check that the ranks were given the same queries."""
        self._check(q, k, v)
        group, new = parallel_dims_of(self._compiled).cp, range(self._length, self._length + q.shape[2])
        whole = (*q.shape[:3], new.stop)
        scores = ScoreMod(
            scale=1 / math.sqrt(q.shape[3]) if scale is None else read_number("scale", scale, "a finite number"),
            softcap=None if softcap is None else read_number("softcap", softcap, "above 0, or None", lambda c: c > 0),
            bias=read_bias(bias, whole, q.device),
            mask=read_mask(mask, whole, q.device),
        )
        sinks = read_sinks(sinks, q.shape[1], q.device)
        # New tokens go to the ranks in turn.
        own = slice((group.index - new.start) % group.size, None, group.size)
        parts, reach = [*self._shared, self._held], self._reach._replace(among_new=among_new)
        with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
            with self._held.adding(k[:, :, own], v[:, :, own], new[own]):
                part = attend_held(self._fused, q, new, parts, reach, scores)
                out = merged(group, part, sinks, witness=q if compare else None)
            self._length = new.stop
            for held in parts:
                held.forget_before(reach.oldest(new.stop))
        return out.to(q.dtype)

    def _check(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)):
            raise ValueError("A sharded KV cache carries no gradient. Generate inside torch.no_grad().")
        (rows, heads, _, dim), tokens = self._held.keys.shape, q.shape[2]
        wanted = ((rows, q.shape[1], tokens, dim), (rows, heads, tokens, dim))
        wanted_values = (rows, heads, tokens, self._held.values.shape[3])
        if (q.shape, k.shape, v.shape) != (*wanted, wanted_values) or not q.numel() or q.shape[1] % heads:
            shapes = ", ".join(f"{label} {list(x.shape)}" for label, x in zip("qkv", (q, k, v), strict=True))
            raise ValueError(
                f"As [batch, heads, tokens, dim] the new tokens are {shapes}, but the cache has {rows} rows and "
                f"{heads} KV heads, with dims of {dim} and {wanted_values[3]}. Pass all new tokens, unsharded."
            )
        if {x.device for x in (q, k, v)} != {self._held.keys.device}:
            raise ValueError(f"The cache is on {self._held.keys.device}, but q, k or v is not. Move them there.")

    def _joined(self, parts: list[Tensor]) -> Tensor:
        return self._in_order(torch.cat(parts, 2) if parts[1:] else parts[0])

    def _in_order(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2).permute(ORDERS[self._order])


def cache_refusal(compiled: Compiled, name: str) -> str | None:
    """Why no token can be added to the prompt that the plan is bound to, or None."""
    layer, (sequence, kv_sequence) = compiled.spec.attention[name], compiled.sequences_of(name)
    if sequence != kv_sequence:
        return f"attention.{name} is cross-attention, and a sharded KV cache serves only self-attention."
    if name in compiled.masks or layer.mask == "general":
        return f"attention.{name} has a general mask, which says nothing of new tokens. Mark only padding, in 2-D."
    if layer.mask == "full":
        return f"attention.{name} has a full mask, so a new token would change the old ones. A KV cache needs causal."
    if compiled.shape(sequence).packed:
        return "A row holds several packed documents, and only one could go on. Give each prompt a row of its own."
    return None


def _heads_first(label: str, x: Tensor, order: str) -> Tensor:
    return canonical(label, x, order).transpose(1, 2)
