"""`runtime.shard_megatron_batch`: cut a batch, and the rotary table, by the `balanced` layout.

Megatron hands `attention_mask` to every layer, and to its recomputation, so the boundaries of the documents travel in
its place. Nothing is remembered between calls, and micro-batches may be in flight in any order.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from planner.backend import documents_between
from runtime.adapters.megatron.attention import CoreAttention
from runtime.base.patching import Args, Kwargs
from runtime.base.upload import upload
from runtime.comm.sharding import local_positions

# Parts of a model that assume the host's cut.
_NEED_THE_HOSTS_CUT = ("multi_latent_attention", "mtp_num_layers", "mrope_section")
# These describe the whole pack, and hold no value for each token.
_NOT_CUT = ("cu_seq", "max_seqlen")
_HOOKED = "_seqplan_cuts_rotary_table"


def shard_megatron_batch(
    model: nn.Module, batch: Mapping[str, Any], cu_seqlens: Tensor | Sequence[int]
) -> dict[str, Any]:
    """This rank's part of a packed batch, with even attention work on all ranks and no document padded.

    It takes the place of Megatron's `get_batch_on_this_cp_rank`. Every pipeline stage calls it, with the same
    `cu_seqlens`. Pass the result's `attention_mask` to the model, and no `packed_seq_params`: the model then cuts its
    rotary table to match, with positions that restart in each document. It is not collective.

    Args:
        model: A `GPTModel` built with `runtime.core_attention`, or Megatron's wrapper of one.
        batch: Tensors of [batch, length, ...]. Other values pass through, such as None on a middle stage.
        cu_seqlens: Where the documents of each row end, after a leading 0. The length is a multiple of 2 x cp.

    Returns:
        A new dict, whose tensors are [batch, length / cp, ...]. Its `attention_mask` holds the boundaries.

    Raises:
        ValueError: If the model has a part that assumes Megatron's cut, or a tensor has another length.

    Example:
        >>> batch = runtime.shard_megatron_batch(model, batch, [0, 3001, 3100, 4096])
        >>> losses = model(batch["tokens"], batch["position_ids"], batch["attention_mask"], labels=batch["labels"])
    """
    gpt, attention = _parts_of(model)
    if not isinstance(batch, Mapping):
        raise ValueError(f"batch is {type(batch).__name__}. Pass a dict from names to tensors.")
    if batch.get("attention_mask") is not None:
        raise ValueError("The batch has a dense attention_mask, but cu_seqlens gives the mask. Set it to None.")
    documents, cp = documents_between(cu_seqlens, ("cu_seqlens",)), attention.parallel_dims.cp.size
    if (length := sum(documents)) % (2 * cp) and cp > 1:
        raise ValueError(f"cu_seqlens ends at {length}. Megatron needs a multiple of {2 * cp}: pad the last document.")
    bound, local = attention.bind_balanced(documents), dict(batch)
    for name, tensor in batch.items():
        if isinstance(tensor, Tensor) and tensor.ndim > 1 and not str(name).startswith(_NOT_CUT):
            if tensor.shape[1] != length:
                raise ValueError(f"{name} has {tensor.shape[1]} tokens along dim 1, but cu_seqlens ends at {length}.")
            local[name] = tensor.index_select(1, local_positions(bound, bound.sequence_name(None), tensor.device))
    if not hasattr(gpt.decoder, _HOOKED):
        hook = _CutRotaryTable(gpt, attention)
        setattr(gpt.decoder, _HOOKED, gpt.decoder.register_forward_pre_hook(hook, with_kwargs=True))
    return local | {"attention_mask": torch.tensor((0, *documents), device="cpu").cumsum(0)}


def _parts_of(model: nn.Module) -> tuple[Any, CoreAttention]:
    """The GPTModel inside Megatron's wrappers, and its first attention."""
    gpt: Any = model
    while not hasattr(gpt, "decoder") and hasattr(gpt, "module"):
        gpt = gpt.module
    layers = getattr(getattr(gpt, "decoder", None), "layers", ())
    found = [getattr(getattr(layer, "self_attention", None), "core_attention", None) for layer in layers]
    attentions = [each for each in found if isinstance(each, CoreAttention)]
    if not found or len(attentions) < len(found):
        raise ValueError(
            f"model is {type(model).__name__}. Pass a GPTModel in which each layer's attention is that of "
            "runtime.core_attention, and under MindSpeed is unwrapped."
        )
    for option in _NEED_THE_HOSTS_CUT:
        if getattr(gpt.config, option, None):
            raise ValueError(f"With {option}, the model assumes Megatron's cut. Use get_batch_on_this_cp_rank.")
    return gpt, attentions[0]


class _CutRotaryTable:
    """Before the decoder runs a batch that was cut here, it replaces the table that the model has cut its own way."""

    def __init__(self, gpt: Any, attention: CoreAttention) -> None:
        self._gpt, self._attention = gpt, attention

    def __call__(self, decoder: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        boundaries = kwargs.get("attention_mask")
        if not isinstance(boundaries, Tensor) or boundaries.dtype != torch.int64 or boundaries.ndim != 1:
            return None
        # The new dim tells the attention that the table has been cut.
        kwargs = kwargs | {"attention_mask": boundaries[None]}
        if kwargs.get("rotary_pos_emb") is not None:
            kwargs["rotary_pos_emb"] = self._table(boundaries.cpu())
        return args, kwargs

    def _table(self, boundaries: Tensor) -> Tensor:
        length = int(boundaries[-1])
        whole = self._gpt.rotary_pos_emb(length, packed_seq=True)
        # YaRN returns its scale too, which attention takes from the config.
        table: Tensor = whole[0] if isinstance(whole, tuple) else whole
        if len(table) != length:
            raise ValueError(f"The model's rotary table for {length} tokens has {len(table)} rows.")
        bound = self._attention.bind_balanced(tuple(boundaries.diff().tolist()))
        positions = local_positions(bound, bound.sequence_name(None), torch.device("cpu"))
        starts = boundaries[torch.searchsorted(boundaries, positions, right=True) - 1]
        return table.index_select(0, upload((positions - starts).numpy(), table.device))
