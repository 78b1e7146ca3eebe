"""What Megatron and MindSpeed do outside attention: how they cut the tokens, and which of their options we refuse.

MindSpeed copies all of its arguments onto Megatron's config, so a config with `context_parallel_algo` is MindSpeed's.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import planner
from planner.backend import Compiled, Spec, compiled_of
from runtime.comm.transport import Group

_MINDSPEED = "mindspeed.patch_utils"
_BATCH = "megatron.training.utils"
_ROTARY = "megatron.core.models.common.embeddings.rotary_pos_embedding"
# Options that only the attention which we replace would carry out.
_UNSUPPORTED = {
    "qk_clip": "it reads the largest attention logit",
    "log_max_attention_logit": "it reads the largest attention logit",
    "fp8_dot_product_attention": "attention runs in 16 bits or more",
    "fp8_multi_head_attention": "attention runs in 16 bits or more",
    "hybrid_context_parallel": "the CP group of a plan is the same for every batch",
    "tp_2d": "it cuts the tokens over the tensor-parallel ranks too",
    "mla_fa_divide_qk": "it passes the rotary part of q and k apart",
    "enable_dsa_indexer": "its sparse attention lies in the module that is replaced",
    "use_remove_padding": "it keeps the documents' boundaries in a global",
    "dataloader_inter_document_masking": "it cuts a whole row as one document",
    "query_pre_attn_scalar": "pass it as config.softmax_scale",
}


@dataclass(frozen=True)
class Host:
    """The framework that cuts the batch and the rotary table.

    layout, ulysses: the keys of a sequence that give its cut. `layout` is None where it depends on the mask's content.
    ring_degree: by how much MindSpeed may have divided the boundaries of a pack.
    mask_type: MindSpeed's `attention_mask_type`, and None under Megatron.
    """

    name: str
    layout: str | None
    ulysses: int | None = None
    ring_degree: int = 1
    mask_type: str | None = None

    @property
    def is_mindspeed(self) -> bool:
        return self.mask_type is not None

    @classmethod
    def of(cls, config: Any) -> "Host":
        """As its flags have it. `observed` then checks that."""
        _refuse_options(config)
        algorithm, cp = getattr(config, "context_parallel_algo", None), config.context_parallel_size
        if algorithm is None and cp > 1 and _MINDSPEED in sys.modules:
            raise ValueError(
                "MindSpeed has patched Megatron, but the config has no context_parallel_algo, so it does not say how "
                "the tokens are cut. Copy that, attention_mask_type and ulysses_degree_in_cp from the arguments to it."
            )
        if algorithm == "hybrid_cp_algo" and "mindspeed_mm" in sys.modules:
            raise ValueError("MindSpeed-MM cuts a hybrid by Ulysses first, as no layout does. Use another algorithm.")
        if algorithm is None:
            return cls("Megatron", "megatron")
        mask_type = getattr(config, "attention_mask_type", None) or getattr(config, "cp_attention_mask_type", "causal")
        name = f"MindSpeed's {algorithm}"
        if algorithm in ("ulysses_cp_algo", "mamba_cp_algo") or cp == 1:
            return cls(name, "contiguous", mask_type=mask_type)
        if algorithm == "kvallgather_cp_algo":
            packed = getattr(config, "reset_attention_mask", False) or getattr(config, "reset_position_ids", False)
            return cls(name, "contiguous" if packed else "megatron", mask_type=mask_type)
        if algorithm not in ("megatron_cp_algo", "hybrid_cp_algo"):
            return cls(name, None, mask_type=mask_type)
        ulysses = config.ulysses_degree_in_cp if algorithm == "hybrid_cp_algo" else 1
        if mask_type != "causal" or ulysses == cp:
            return cls(name, "contiguous", None, cp // ulysses, mask_type)
        if ulysses == 1:
            return cls(name, "megatron", None, cp, mask_type)
        return cls(name, "zigzag", ulysses, cp // ulysses, mask_type)

    def describe_cut(self) -> str:
        if self.layout is None:
            return f"{self.name} cuts the tokens in a way that no layout gives"
        degree = f" with `ulysses: {self.ulysses}`" if self.ulysses else ""
        return f"{self.name} cuts the tokens as `layout: {self.layout}`{degree}"

    def check_layout(self, spec: Spec) -> None:
        """Refuse a spec that puts the tokens elsewhere. `balanced` is left to each call, which says how it was cut."""
        (name, sequence), topology = next(iter(spec.sequences.items())), spec.topology
        if sequence.cp not in (None, topology.cp):
            raise ValueError(f"sequences.{name}.cp is {sequence.cp}, but {self.describe_cut()}. Remove the key.")
        if topology.cp == 1 or sequence.layout == "balanced":
            return
        degree = sequence.ulysses or topology.ulysses
        if self.ulysses and degree not in (None, self.ulysses):
            raise ValueError(f"The spec has `ulysses: {degree}`, but {self.describe_cut()}. Make them equal.")
        layout: str = sequence.layout
        hybrid = "hybrid" in {topology.strategy, *(layer.strategy for layer in spec.attention.values())}
        if layout == "zigzag" and not self.ulysses:
            # `zigzag` lies over the ring alone, so it depends on the all-to-all degree.
            layout = {1: "megatron", topology.cp: "contiguous"}.get(degree or (0 if hybrid else 1), layout)
        if layout not in ("auto", self.layout):
            over = " over a ring of fewer than cp ranks" if layout == "zigzag" else ""
            raise ValueError(
                f"sequences.{name}.layout is {sequence.layout}{over}, but {self.describe_cut()}. Attention would "
                "take each token for another. Remove the key."
            )


def _refuse_options(config: object) -> None:
    arguments = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    for option, reason in _UNSUPPORTED.items():
        if getattr(config, option, None) or getattr(arguments, option, None):
            raise ValueError(f"runtime.core_attention cannot run with {option}: {reason}. Turn it off.")
    # MindSpeed's alibi_fusion_attn_type 1 means no ALiBi.
    fused_alibi = getattr(config, "alibi_fusion_attn_type", None) not in (None, 1)
    if fused_alibi or getattr(config, "position_embedding_type", None) == "alibi":
        raise ValueError("MindSpeed builds ALiBi in the attention that is replaced. Pass it as attention_bias instead.")
    if getattr(config, "sparse_mode", None) == 4 and not getattr(config, "sliding_window", None):
        raise ValueError("sparse_mode 4 is a window in MindSpeed's kernel. Set `window` in the spec instead.")


def observed(host: Host, cp: Group, *, packs_by_document: bool) -> Host:
    """The host, with the layout that it is seen to have when the tokens' numbers pass its own function. Not collective.

    Its flags do not tell: MindSpeed's branches cut differently under the same ones.
    packs_by_document: its cut depends on a batch's documents, and is left to `check_pack`.
    """
    if cp.size == 1 or host.layout is None or packs_by_document:
        return host
    length = 8 * cp.size**2
    positions = _positions_by_batch(length) or _positions_by_rotary_table(length, cp)
    if positions is None:
        if _MINDSPEED in sys.modules:
            raise ValueError(f"seqplan cannot find the function with which {host.name} cuts a batch. Report this.")
        return host
    megatrons = replace(host, layout="megatron", ulysses=None)
    for candidate in (host, megatrons, replace(host, layout="contiguous", ulysses=None)):
        sequence = {"length": length, "layout": candidate.layout, "ulysses": candidate.ulysses}
        plan = planner.compile({"topology": {"cp": cp.size}, "sequences": {"text": sequence}})
        if compiled_of(plan).layout("text").positions(cp.index).tolist() == positions:
            return candidate
    return replace(host, layout=None)


def check_pack(host: Host, bound: Compiled, rank: int) -> None:
    """MindSpeed cuts a pack by the boundaries of the batch that it has just loaded, so this waits for the first one."""
    sequence = bound.sequence_name(None)
    positions = _positions_by_batch(bound.shape(sequence).length) if host.is_mindspeed else None
    if positions is not None and positions != bound.layout(sequence).positions(rank).tolist():
        raise ValueError(
            f"By its flags, {host.describe_cut()}, but its get_batch_on_this_cp_rank cuts this pack otherwise. "
            "Cut the batch with runtime.shard_megatron_batch."
        )


def _positions_by_batch(length: int) -> list[int] | None:
    function = getattr(sys.modules.get(_BATCH), "get_batch_on_this_cp_rank", None)
    return function and _tried(lambda numbers: function({"tokens": numbers[None]})["tokens"], length)


def _positions_by_rotary_table(length: int, cp: Group) -> list[int] | None:
    """MindSpeed-MM, and scripts that use Megatron-Core alone, have no `megatron.training`."""
    function = getattr(sys.modules.get(_ROTARY), "get_pos_emb_on_this_cp_rank", None)
    if function is None:
        return None
    group = [cp.handle] if "cp_group" in inspect.signature(function).parameters else []
    return _tried(lambda numbers: function(numbers[:, None], 0, *group), length)


def _tried(cut: Callable[[Tensor], Tensor], length: int) -> list[int] | None:
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    try:
        positions: list[int] = cut(torch.arange(length, device=device)).flatten().tolist()
    except Exception:  # It may need a global that is not set yet, or more arguments.
        return None
    return positions if len(positions) < length else None
