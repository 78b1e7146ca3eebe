"""Split the sparse attention of DeepSeek-V3.2 and GLM-5. The model's own indexer scores blocks of queries."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from runtime.adapters.hf.attention_interface import up_projection
from runtime.adapters.hf.mixers import Split, WithAttributes, is_unchanged, stock_forward, with_globals
from runtime.base.patching import Args, Forward, Kwargs
from runtime.base.torch_internals import forward_hooks
from runtime.mixers.sparse import select_tokens, sparse_attention
from runtime.wrapper.stock import class_name

_FILES = ("deepseek_v32", "glm_moe_dsa")
_CLASSES = ("DeepseekV32Attention", "GlmMoeDsaAttention")


def is_sparse(module: nn.Module) -> bool:
    return hasattr(module, "indexer") and class_name(module).endswith(_CLASSES)


def can_split_sparse(module: Any) -> bool:
    """No keys or weights are ever made, so nothing can act on them. The indexer is called past its hooks."""
    if "build_attention_mask_from_topk" not in stock_forward(module).__code__.co_names:
        return False  # An older release, whose steps are not functions that could be replaced.
    hooked = module.indexer is not None and any(forward_hooks(module.indexer))
    is_stock = is_unchanged(module, _FILES) and up_projection(module) is not None
    return is_stock and not (hooked or module.attention_dropout)


def run_sparse(split: Split, args: Args, kwargs: Kwargs) -> object:
    module = split.module
    functions = SimpleNamespace(get_interface=lambda *arguments: partial(_attend, split))
    changes = {"ALL_ATTENTION_FUNCTIONS": functions, "build_attention_mask_from_topk": lambda *args, **kwargs: None}
    # The latents stay as they are, and the indexer is split.
    indexer = None if module.indexer is None else partial(_select, split, module.indexer)
    stand_in = WithAttributes(module, indexer=indexer, expand_kv=lambda latent, rope: (latent, rope))
    return with_globals(stock_forward(module), changes)(stand_in, *args, **kwargs)


class _Keys(Exception):
    """Carries the index keys out of the indexer's forward, before it would score all pairs at once."""


@torch.no_grad()
def _select(
    split: Split, indexer: Any, *, hidden_states: Tensor, q_resid: Tensor, position_embeddings: Any, **others: object
) -> Tensor:
    hidden_states, q_resid = hidden_states.detach(), q_resid.detach()

    def run(row: slice, tokens: slice, prepare_keys: Forward) -> Tensor:
        changes = {
            "prepare_indexer_keys": prepare_keys,
            "select_indexer_tokens": lambda scores, *args, **kwargs: scores,
        }
        rotary = tuple(x.detach()[row if len(x) > 1 else slice(None), tokens] for x in position_embeddings)
        forward = with_globals(stock_forward(indexer), changes)
        scores: Tensor = forward(indexer, hidden_states[row, tokens], q_resid[row, tokens], rotary, None)
        return scores

    def stop(keys: Tensor, *args: object, **kwargs: object) -> Tensor:
        raise _Keys(keys)

    def score(row: int, queries: slice, keys: Tensor) -> Tensor:
        return run(slice(row, row + 1), queries, lambda *args, **kwargs: keys)

    try:
        run(slice(None), slice(None), stop)
    except _Keys as found:
        keys = split.real(found.args[0])
    sizes = {"top_k": indexer.index_topk, "heads": indexer.n_heads}
    return split.filled(select_tokens(split.ctx.compiled, split.sequence, keys, score, **sizes))


def _attend(
    split: Split, module: Any, q: Tensor, latent: Tensor, rope: Tensor, mask: None, *, indices: Tensor, **options: Any
) -> tuple[Tensor, None]:
    q, latents, chosen = map(split.real, (q.transpose(1, 2), torch.cat([latent, rope], 3)[:, 0], indices))
    weight, compiled = module.kv_b_proj.weight, split.ctx.compiled
    out = sparse_attention(compiled, split.sequence, q, latents, weight, chosen, options["scaling"])
    return split.filled(out), None
