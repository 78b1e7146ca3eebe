"""Split DeepSeek-V4's attention. The forwards of the layer, its compressor and its indexer run on the rank's tokens."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from runtime.adapters.hf.mixers import Split, WithAttributes, is_unchanged, stock_forward, with_globals
from runtime.base.patching import Args, Forward, Kwargs
from runtime.base.torch_internals import forward_hooks
from runtime.mixers.compressed import Groups, Pooled, compressed_attention, groups_for, select_groups
from runtime.wrapper.stock import class_name

# Their frequencies follow the largest position, of which a rank knows only its own.
_ROPE_BY_LENGTH = ("dynamic", "longrope")


def is_compressed(module: nn.Module) -> bool:
    """In older releases its steps are not functions that could be replaced."""
    is_named = class_name(module).endswith("DeepseekV4Attention")
    return is_named and "compress_kv" in getattr(stock_forward(module), "__globals__", ())


def can_split_compressed(module: Any) -> bool:
    """No weights are ever made, so nothing can drop them. The compressor and indexer are called past their hooks."""
    parts = filter(None, (module.compressor, getattr(module.compressor, "indexer", None)))
    hooked = any(any(forward_hooks(part)) for part in parts)
    by_length = any(word in str(module.config.rope_parameters) for word in _ROPE_BY_LENGTH)
    return is_unchanged(module, ("deepseek_v4",)) and not (hooked or by_length or module.attention_dropout)


def run_compressed(split: Split, args: Args, kwargs: Kwargs) -> object:
    module = split.module
    call = _Call(split)
    functions = SimpleNamespace(get_interface=lambda *arguments: call.attend)
    stand_in = WithAttributes(module, compressor=None if module.compressor is None else call.compress)
    # The forward joins the pooled tokens and their mask to its own. It gets none of either.
    masks = {"sliding_attention": torch.empty(0, 1, 0, 0), "compression": None}
    forward = with_globals(stock_forward(module), {"ALL_ATTENTION_FUNCTIONS": functions})
    return forward(stand_in, *args, **kwargs | {"attention_mask": masks})


class _Call:
    """The split forms of the steps of one forward."""

    def __init__(self, split: Split) -> None:
        self._split = split
        self._pooled: Pooled | None = None

    def compress(self, hidden: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        split = self._split
        compressor: Any = split.module.compressor
        rate, width = compressor.compress_rate, compressor.compress_rate * (1 + compressor.overlap_groups)
        groups = groups_for(split.ctx.compiled, split.sequence, split.real(hidden), rate=rate, width=width)
        forward = stock_forward(compressor)
        changes = {
            "compress_kv": partial(self._pool, groups, forward.__globals__["compress_kv"]),
            "build_selection_mask": lambda chosen, count: chosen,
            "select_compression_indices": lambda chosen, *args, **kwargs: chosen,
        }

        @torch.no_grad()
        def select(*args: object, **kwargs: object) -> object:
            if (indexer := compressor.indexer) is None:
                return None
            stand_in = WithAttributes(indexer, scorer=partial(_select, split, groups, indexer))
            return with_globals(stock_forward(indexer), changes)(stand_in, *args, **kwargs)

        stand_in = WithAttributes(compressor, indexer=select)
        tokens, chosen = with_globals(forward, changes)(stand_in, hidden, *args, **kwargs)
        self._pooled = Pooled(groups, tokens[:, 0], chosen)
        return tokens.new_empty(len(hidden), 1, 0, tokens.shape[3]), torch.empty(0, 0, 0, dtype=torch.bool)

    def _pool(
        self, groups: Groups, original: Forward, kv: Tensor, gate: Tensor, bias: Tensor, counts: None, **options: object
    ) -> tuple[Tensor, Tensor, None, None]:
        """The model's own function pools each group as a row of its own, which goes on from the groups before it."""
        members = groups.members(self._split.real(torch.cat([kv, gate], 2)))
        size, alone = members.shape[:2], members.flatten(0, 1)[:, None]
        before = (groups.numbers * len(bias)).repeat(len(members))[:, None].expand(-1, 2)
        pool = with_globals(original, {"prepare_compression_groups": lambda *args, **kwargs: (alone, None)})
        pooled, positions, *_ = pool(kv[:, :1], gate[:, :1], bias, before, **options)
        return pooled.view(*size, pooled.shape[2]), positions.view(size), None, None

    def attend(self, module: nn.Module, q: Tensor, kv: Tensor, *others: Tensor, **options: Any) -> tuple[Tensor, None]:
        split, sizes = self._split, {"window": options["sliding_window"], "scale": options["scaling"]}
        tensors = split.real(q.transpose(1, 2)), split.real(kv[:, 0]), options["s_aux"]
        out = compressed_attention(split.ctx.compiled, split.sequence, *tensors, self._pooled, **sizes)
        return split.filled(out), None


def _select(split: Split, groups: Groups, indexer: Any, q: Tensor, keys: Tensor, hidden: Tensor) -> Tensor:
    q, hidden = q.detach(), hidden.detach()

    def score(row: int, queries: slice, candidates: Tensor) -> Tensor:
        scores: Tensor = indexer.scorer(q[row, None, queries], candidates, hidden[row, None, queries])
        return scores

    shape = (*split.real(q).shape[:2], indexer.index_topk)
    return select_groups(groups, keys, score, shape=shape, heads=indexer.num_heads)
