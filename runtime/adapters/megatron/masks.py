"""Megatron's dense mask and bias, whose query rows come cut, as tensors over the whole sequence."""

import sys

import torch
from torch import Tensor

from planner import Plan
from planner.backend import Compiled
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.sharding import gather, local_positions


def global_mask() -> object:
    """What MindSpeed's own attention reads when it is given no mask."""
    module = sys.modules.get("mindspeed.model.transformer")
    return module and module.get_attention_mask()


def local_mask(bound: Compiled, attention_mask: object) -> Tensor:
    """The rows of this rank's queries, [batch, heads, tokens, keys], True where a pair is hidden."""
    sequence = bound.sequence_name(None)
    length, positions = bound.shape(sequence).length, local_positions(bound, sequence, torch.device("cpu"))
    if isinstance(attention_mask, Tensor) and attention_mask.ndim in (3, 5):
        attention_mask = list(attention_mask)  # MindSpeed-LLM stacks the blocks.
    if isinstance(attention_mask, list) and attention_mask:
        # MindSpeed passes the blocks of its ring rank's rows. They lie in order, and cover each Ulysses rank's.
        attention_mask = torch.cat(attention_mask, dim=-1)
        first = int(positions[0]) % attention_mask.shape[-2]
        attention_mask = attention_mask[..., first : first + len(positions), :]
    if not isinstance(attention_mask, Tensor) or attention_mask.dtype not in (torch.bool, torch.uint8):
        found = attention_mask.dtype if isinstance(attention_mask, Tensor) else type(attention_mask).__name__
        raise ValueError(f"attention_mask is {found}. This layer needs a bool tensor that is True where hidden.")
    _check_shape("attention_mask", attention_mask, len(positions), length)
    hidden = attention_mask.bool()[(None,) * (4 - attention_mask.ndim)]
    if hidden.shape[2] == length:
        return hidden.index_select(2, local_positions(bound, sequence, hidden.device))
    return hidden.expand(-1, -1, len(positions), -1)


def whole_mask(bound: Compiled, hidden: Tensor, *, causal: bool) -> Tensor | None:
    """True where visible, on the CPU. None if no rank's rows hide more than the plan does. Collective."""
    positions = local_positions(bound, bound.sequence_name(None), hidden.device)
    more = hidden & (torch.arange(hidden.shape[3], device=hidden.device) <= positions[:, None]) if causal else hidden
    if not parallel_dims_of(bound).cp.all_reduce(more.any().long()):
        return None
    return gather(Plan(bound), hidden.to(torch.uint8), 2).cpu() == 0


def whole_bias(bound: Compiled, bias: Tensor, tokens: int) -> Tensor:
    """A bias for all queries. Rows that come cut are gathered, and get their gradient back."""
    _check_shape("attention_bias", bias, tokens, bound.shape(bound.sequence_name(None)).length)
    return gather(Plan(bound), bias, -2) if bias.shape[-2] == tokens < bias.shape[-1] else bias


def _check_shape(label: str, tensor: Tensor, tokens: int, length: int) -> None:
    if tensor.ndim not in (2, 4) or tensor.shape[-1] != length or tensor.shape[-2] not in (1, tokens, length):
        raise ValueError(
            f"{label} has shape {list(tensor.shape)}. It must be [batch, heads, queries, {length}], with all "
            f"{length} keys, and with this rank's {tokens} queries or all of them."
        )
