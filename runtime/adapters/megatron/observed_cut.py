"""Find how the host cuts the tokens, by passing their numbers through its own function.

Its flags do not tell: MindSpeed's branches cut differently under the same ones.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

import planner
from planner.backend import Compiled, compiled_of
from runtime.adapters.megatron.host import Host
from runtime.comm.transport import Group

_BATCH = "megatron.training.utils"
_ROTARY = "megatron.core.models.common.embeddings.rotary_pos_embedding"


def observed(host: Host, cp: Group, *, packs_by_document: bool) -> Host:
    """The host, with the layout that it is seen to have. Not collective.

    packs_by_document: its cut depends on a batch's documents, and is left to `check_pack`.
    """
    if cp.size == 1 or host.layout is None or packs_by_document:
        return host
    length = 8 * cp.size**2
    held = _held_by_batch(length) or _held_by_rotary_table(length, cp)
    if held is None:
        if host.has_patched_megatron:
            raise ValueError(f"seqplan cannot find the function with which {host.name} cuts a batch. Report this.")
        return host
    megatrons = replace(host, layout="megatron", ulysses=None)
    for candidate in (host, megatrons, replace(host, layout="contiguous", ulysses=None)):
        sequence = {"length": length, "layout": candidate.layout, "ulysses": candidate.ulysses}
        plan = planner.compile({"topology": {"cp": cp.size}, "sequences": {"text": sequence}})
        if compiled_of(plan).layout("text").positions(cp.index).tolist() == held:
            return candidate
    return replace(host, layout=None)


def check_pack(host: Host, bound: Compiled, rank: int) -> None:
    """MindSpeed cuts a pack by the boundaries of the batch that it has just loaded, so this waits for the first one."""
    sequence = bound.sequence_name(None)
    held = _held_by_batch(bound.shape(sequence).length) if host.is_mindspeed else None
    if held is not None and held != bound.layout(sequence).positions(rank).tolist():
        raise ValueError(
            f"By its flags, {host.describe_cut()}, but its get_batch_on_this_cp_rank cuts this pack otherwise. "
            "Cut the batch with runtime.shard_megatron_batch."
        )


def _held_by_batch(length: int) -> list[int] | None:
    function = getattr(sys.modules.get(_BATCH), "get_batch_on_this_cp_rank", None)
    return function and _tried(lambda numbers: function({"tokens": numbers[None]})["tokens"], length)


def _held_by_rotary_table(length: int, cp: Group) -> list[int] | None:
    """MindSpeed-MM, and scripts that use Megatron-Core alone, have no `megatron.training`."""
    function = getattr(sys.modules.get(_ROTARY), "get_pos_emb_on_this_cp_rank", None)
    if function is None:
        return None
    group = [cp.handle] if "cp_group" in inspect.signature(function).parameters else []
    return _tried(lambda numbers: function(numbers[:, None], 0, *group), length)


def _tried(cut: Callable[[Tensor], Tensor], length: int) -> list[int] | None:
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    try:
        held: list[int] = cut(torch.arange(length, device=device)).flatten().tolist()
    except Exception:  # It may need a global that is not set yet, or more arguments.
        return None
    return held if len(held) < length else None
