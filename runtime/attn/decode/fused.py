"""A few queries over many keys, as one rectangle for the device's fused kernel.

The query heads of a KV head, and the rows that share a prompt, become further queries. So each key is read once.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from planner.backend import ALL_ROWS, Compiled, Value
from runtime.attn.decode.local_cache import Readers
from runtime.attn.selection import select_vendors
from runtime.kernels import assign
from runtime.kernels.accumulators import Accumulator, PartialResult, Workspace
from runtime.kernels.base import Call, Tile, Traits
from runtime.kernels.score_mod import DenseBias, ScoreMod

# No transfer carries these sums, so they need no shard spec.
_OUT, _LSE = Value("part", None), Value("part_lse", None)  # type: ignore[arg-type]


@dataclass(frozen=True)
class FusedAttention:
    """name: the layer type."""

    compiled: Compiled
    name: str

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, scores: ScoreMod, readers: Readers | None
    ) -> tuple[Tensor, Tensor]:
        """The output and its log-sum-exp. All are [rows, heads, tokens, dim], and k and v may have fewer rows."""
        kv_heads = k.shape[1]
        # A query's sample, its head within a KV head, and its token.
        size = (1 if readers is None else readers.rows.shape[1], q.shape[1] // kv_heads, q.shape[2])

        def folded(x: Tensor) -> Tensor:
            x = x[:, None] if readers is None or len(x) == 1 else x[readers.rows]
            x = x.unflatten(2, (kv_heads, -1) if x.shape[2] > 1 else (1, 1)).transpose(1, 2)
            return (x if x.shape[2:5] == (1, 1, 1) else x.expand(-1, -1, *size, -1)).flatten(2, 4)

        def unfolded(x: Tensor) -> Tensor:
            x = x.unflatten(1, size).movedim(4, 2).flatten(2, 3).flatten(0, 1)
            return x if readers is None else x[readers.places]

        if scores.mask is not None:
            scores = replace(scores, mask=folded(scores.mask))
        if scores.bias is not None:
            scores = replace(scores, bias=DenseBias((folded(scores.bias.tensors[0]),)), bias_is_learned=False)
        queries = folded(q).transpose(1, 2).to(k.dtype).contiguous()
        out, lse = self._rectangle(queries, k.transpose(1, 2), v.transpose(1, 2), scores)
        return unfolded(out), unfolded(lse)

    def _rectangle(self, q: Tensor, k: Tensor, v: Tensor, scores: ScoreMod) -> tuple[Tensor, Tensor]:
        """On [rows, tokens, heads, dim]."""
        traits, queries, keys = Traits.of(q, v, scores), q.shape[1], k.shape[1]
        shapes = {_OUT: (*q.shape[:3], v.shape[3]), _LSE: (*q.shape[:3], 1)}
        sums, heads = Workspace({}, shapes.__getitem__, q.dtype, q.device), slice(0, q.shape[2])
        result = PartialResult(Accumulator(sums, _OUT, heads), Accumulator(sums, _LSE, heads))
        tile = Tile(0, queries, 0, keys, 1 - keys, queries - 1, ALL_ROWS, 0, 0, 0)
        for kernel, tiles in assign(self.compiled, self.name, select_vendors(self.compiled, traits), traits, [tile]):
            kernel.forward(Call(q, k, v, scores, heads, 0, {}), tiles, result)
        return sums.read(_OUT), sums.read(_LSE)
