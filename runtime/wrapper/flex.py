"""`flex_attention` on shards. Its mask and score functions see the positions of the whole sequence."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from runtime.base.torch_internals import flex_mask_parts, is_identity_score_mod
from runtime.sharded_tensor.boundary import distribute, to_whole
from runtime.sharded_tensor.tensor import ShardedTensor


class _NoStatistics:
    def numel(self) -> NoReturn:
        raise ValueError(
            "A context-parallel flex_attention returns only its output. Leave out return_aux and return_lse, or call "
            "runtime.attention(..., return_lse=True)."
        )


def flex_attention(
    sdpa: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Any,
    block_mask: Any,
    scale: float,
    *_: object,
) -> tuple[Tensor, _NoStatistics, _NoStatistics]:
    """The op behind `flex_attention`. A mask runs the plan. A score function needs the scores of the rank's queries."""
    sizes = *q.shape[:3], k.shape[2]
    indices = [torch.arange(n, device=q.device).view(-1, *[1] * (3 - dim)) for dim, n in enumerate(sizes)]
    mask_mod, blocks, (height, width) = flex_mask_parts(block_mask)
    visible = None if mask_mod is None else to_whole(mask_mod(*indices))
    if not blocks.all():
        listed = blocks[:, :, indices[2] // height, indices[3] // width]
        visible = listed if visible is None else visible & listed
    if is_identity_score_mod(score_mod):
        return sdpa(q, k, v, visible, scale=scale, enable_gqa=True), _NoStatistics(), _NoStatistics()
    if isinstance(q, ShardedTensor) and q.axis == 2:
        indices[2] = distribute(q.context, indices[2], 0, q.placement)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = score_mod(q.to(wide) @ k.to(wide).mT * scale, *indices)
    scores = scores if visible is None else scores.masked_fill(~visible, -torch.inf)
    blind = scores.amax(-1, keepdim=True) == -torch.inf
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return weights.to(v.dtype) @ v, _NoStatistics(), _NoStatistics()
