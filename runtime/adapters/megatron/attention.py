"""`runtime.core_attention`: the module for the `core_attention` slot of Megatron-Core and MindSpeed."""

from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from planner import Plan
from planner.backend import Compiled, Row, Shape, compiled_of, documents_between
from runtime.adapters.megatron.groups import adopt_groups, presume_groups
from runtime.adapters.megatron.host import check_pack
from runtime.adapters.megatron.layer_types import ModelSpec, mindspeeds_latent_sizes
from runtime.adapters.megatron.masks import global_mask, local_mask, whole_bias, whole_mask
from runtime.adapters.megatron.packing import check_cut, is_packed, packed_shape
from runtime.attn.api import attention
from runtime.comm.consistency import agreement
from runtime.comm.sharding import LayoutCheck

Model = TypeVar("Model", bound=nn.Module)

_CAUSAL = ("causal", "padding_causal", "causal_bottom_right")


def core_attention(plan: Plan) -> "type[CoreAttention]":
    """The class for the `core_attention` slot of a Megatron-Core or MindSpeed layer spec.

    The spec needs only `topology`. Heads, windows and sinks come from Megatron's config, and the tokens lie as
    Megatron or MindSpeed cuts them, under any strategy. Megatron keeps the loss, the schedule and the gradients.

    This call is not collective, and nor is building the module. Its forward is, over the CP group. Call it after
    `initialize_model_parallel`: the plan then runs on Megatron's groups, so `cross_entropy` spans one pipeline stage.

    Args:
        plan: Its `topology.cp` must be Megatron's `context_parallel_size`.

    Returns:
        An `nn.Module` class. Under MindSpeed's Ulysses and hybrid algorithms, pass the built model to its `unwrap`.

    Raises:
        ValueError: When the module is built, if the spec contradicts the config or the host's layout.

    Example:
        >>> layer_spec = get_gpt_layer_local_spec()
        >>> layer_spec.submodules.self_attention.submodules.core_attention = runtime.core_attention(plan)
        >>> model = GPTModel(config, layer_spec, vocab_size, max_sequence_length)
    """
    compiled = compiled_of(plan)
    presume_groups(compiled)
    shared = compiled.plan_state.get(_SharedByLayers)
    return type("CoreAttention", (CoreAttention,), {"compiled": compiled, "_shared": shared, "__module__": __name__})


class _Binding(NamedTuple):
    """What a layer has read from its arguments. arguments: compared by identity. sizes: compared by value."""

    layer_number: int
    arguments: tuple[object, object]
    sizes: tuple[object, ...]
    bound: Compiled


@dataclass
class _SharedByLayers:
    """A plan's completed specs by their JSON, and its latest binding, which spares a layer a read of the device."""

    specs: dict[str, Compiled] = field(default_factory=dict)
    latest: _Binding | None = None
    has_checked_a_pack: bool = False


class CoreAttention(nn.Module):
    """Context-parallel attention, built and called as Megatron's `DotProductAttention` is.

    Each call is bound from its own arguments, which is right under pipelining and recomputation. `cp_comm_type` only
    picks one of the spec's layer types, where it has several: the plan decides what travels.
    """

    compiled: ClassVar[Compiled]
    _shared: ClassVar[_SharedByLayers]

    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: object,
        attention_type: str = "self",
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        cp_comm_type: str | None = None,
        k_channels: int | None = None,
        v_channels: int | None = None,
        pg_collection: object = None,
    ) -> None:
        super().__init__()
        if attention_type != "self":
            raise ValueError(f"runtime.core_attention is for self-attention, not {attention_type}-attention.")
        self.config, self.layer_number, self.attn_mask_type = config, max(layer_number, 1), attn_mask_type
        self.dropout = config.attention_dropout if attention_dropout is None else attention_dropout
        if getattr(config, "multi_latent_attention", False) and k_channels is None:
            k_channels, v_channels, softmax_scale = mindspeeds_latent_sizes(config)
        self.softmax_scale = softmax_scale
        self.parallel_dims = adopt_groups(self.compiled, pg_collection)
        self.model_spec = ModelSpec.of(self.compiled.user_spec, config, (k_channels, v_channels), self.parallel_dims.cp)
        self.host, self.heads = self.model_spec.host, config.num_attention_heads // self.parallel_dims.tp.size
        self._specs: dict[tuple[str, bool], tuple[Compiled, str]] = {}
        self._completed(self._mask_of(attn_mask_type, packed=False), balanced=self.layout == "balanced")
        self.compiled.plan_state.get(LayoutCheck).check = self._check_callers_layout
        self.softmax_type = getattr(config, "softmax_type", "vanilla")
        if self.softmax_type not in ("vanilla", "off-by-one", "learnable"):
            raise ValueError(f"softmax_type is {self.softmax_type!r}. Use vanilla, off-by-one or learnable.")
        self.softmax_offset = self._new_sinks() if self.softmax_type == "learnable" else None

    @classmethod
    def unwrap(cls, model: Model) -> Model:
        """Take MindSpeed's own all-to-all off each attention of `model`, in place, and return the model.

        Under its Ulysses and hybrid algorithms MindSpeed wraps whatever is in the slot. Otherwise this does nothing.
        """
        for module in list(model.modules()):
            inner = getattr(getattr(module, "core_attention", None), "local_attn", None)
            if isinstance(inner, CoreAttention):
                module.core_attention = inner
        return model

    @property
    def layout(self) -> str:
        """As the user's spec has it."""
        return next(iter(self.model_spec.spec.sequences.values())).layout

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: object = None,
    ) -> Tensor:
        """Attention from this rank's tokens to the whole sequence. Collective over the CP group.

        Args:
            query, key, value: [tokens, batch, heads, dim], or [tokens, heads, dim] for a pack.
            attention_mask: Bool, True where hidden, [batch, 1, queries, all keys]. As in TransformerEngine, it
                is not read for a pack.
            attention_bias: [batch, heads, queries, all keys], added to the scaled scores.
            packed_seq_params: The boundaries of the whole pack.

        Returns:
            [tokens, batch, heads x dim], or [tokens, heads, dim] for a pack.
        """
        self._check_operands(query, key, packed_seq_params)
        packed = is_packed(packed_seq_params)
        cut_by_us = isinstance(attention_mask, Tensor) and attention_mask.dtype == torch.int64
        mask = self._mask_of(attn_mask_type or self.attn_mask_type, packed=packed or cut_by_us)
        unbound, name = self._completed(mask, balanced=cut_by_us)
        rows = self._rows(query, packed)
        sizes, arguments = (unbound, query.shape[:-2]), (attention_mask, packed_seq_params)
        latest = self._shared.latest
        if latest is not None and self._follows(latest, arguments, sizes):
            bound = latest.bound
        elif cut_by_us:
            bound = self._bind_balanced(attention_mask, mask, packed)
        elif packed:
            bound = self._bind_pack(unbound, mask, packed_seq_params, query.shape[:-2].numel(), rows)
        else:
            bound = self._bind_rows(unbound, mask, attention_mask, attn_mask_type or self.attn_mask_type, len(query))
        self._shared.latest = _Binding(self.layer_number, arguments, sizes, bound)

        q, k, v = (_in_rows(tensor, rows) for tensor in (query, key, value))
        out = attention(
            Plan(bound),
            *(q, k, v),
            name=name,
            order="bshd",
            scale=self.softmax_scale,
            bias=None if attention_bias is None else whole_bias(bound, attention_bias, q.shape[1]),
            sinks=query.new_zeros(self.heads) if self.softmax_type == "off-by-one" else self.softmax_offset,
            softcap=getattr(self.config, "attn_logit_softcapping", None),
            dropout=self.dropout if self.training else 0.0,
        )
        if query.ndim == 3:
            return out.flatten(0, 1).contiguous()
        return out.reshape(query.shape[1], len(query), -1).transpose(0, 1).contiguous()

    def bind_balanced(self, documents: tuple[int, ...]) -> Compiled:
        """The plan by which `shard_megatron_batch` cuts these documents."""
        unbound, _ = self._completed(self._mask_of(self.attn_mask_type, packed=True), balanced=True)
        return _bound(unbound, Shape((Row(documents),)))

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: object = (), metadata: object = None) -> object:
        """For Megatron's distributed checkpoints: the sinks are cut over the tensor-parallel ranks."""
        if self.softmax_offset is None:
            return {}
        make = import_module("megatron.core.transformer.utils").make_sharded_tensors_for_checkpoint
        return make(self.state_dict(keep_vars=True), prefix, {"softmax_offset": 0}, sharded_offsets)

    def _new_sinks(self) -> nn.Parameter:
        device = "cpu" if self.config.use_cpu_initialization else torch.cuda.current_device()
        sinks = nn.Parameter(torch.empty(self.heads, device=device, dtype=self.config.params_dtype))
        if self.config.perform_initialization:
            self.config.init_method(sinks)
        return sinks

    def _mask_of(self, attn_mask_type: Any, *, packed: bool) -> str:
        """The structured part of the mask. Outside a pack, MindSpeed's general mask is all that there is."""
        if self.host.mask_type == "full" or (self.host.mask_type == "general" and not packed):
            return "full"
        return "causal" if attn_mask_type.name in _CAUSAL else "full"

    def _completed(self, mask: str, *, balanced: bool) -> tuple[Compiled, str]:
        """The completed spec, and this layer's type in it."""
        if (mask, balanced) not in self._specs:
            self._check_cut_by(balanced)
            spec, specs = self.model_spec.complete(mask, balanced=balanced), self._shared.specs
            if (key := spec.model_dump_json()) not in specs:
                specs[key] = self.compiled.with_spec(spec)
            self._specs[mask, balanced] = specs[key], self.model_spec.layer_type(self.layer_number, mask)[0]
        return self._specs[mask, balanced]

    def _check_cut_by(self, balanced: bool) -> None:
        if balanced and self.layout not in ("auto", "balanced"):
            raise ValueError(f"shard_megatron_batch cuts by `balanced`, but the spec's layout is {self.layout}.")
        if not balanced and (self.layout == "balanced" or self.host.layout is None):
            raise ValueError(
                f"{self.host.describe_cut()}, but the spec's layout is {self.layout}. Set `layout: balanced` and cut "
                "each batch with runtime.shard_megatron_batch" + (", or remove the key." if self.host.layout else ".")
            )

    def _check_operands(self, query: Tensor, key: Tensor, params: object) -> None:
        if query.ndim != 4 - is_packed(params) and not (self.host.is_mindspeed and query.ndim == 4):
            raise ValueError(
                f"query has shape {list(query.shape)}. It must be [tokens, heads, dim] with the cu_seqlens_q of "
                "packed_seq_params, whose qkv_format is then thd, and [tokens, batch, heads, dim] without."
            )
        if query.shape[-2] != self.heads:
            hint = " MindSpeed has wrapped it in its own all-to-all: call this class's unwrap(model)."
            raise ValueError(
                f"query has {query.shape[-2]} heads, but the config gives this rank {self.heads}."
                + (hint if self.host.is_mindspeed else "")
            )
        if len(key) != len(query):
            raise ValueError(f"There are {len(query)} queries and {len(key)} keys. A KV cache is not supported here.")

    def _rows(self, query: Tensor, packed: bool) -> int:
        """The rows to run on. MindSpeed packs through all rows, and cuts each row alone unless it cuts by document."""
        if not packed:
            return int(query.shape[1])
        if not self.host.is_mindspeed or self.host.layout != "contiguous" or self.parallel_dims.cp.size == 1:
            return 1
        return int(query.shape[1] if query.ndim == 4 else self.config.micro_batch_size)

    def _follows(self, latest: _Binding, arguments: tuple[object, object], sizes: tuple[object, ...]) -> bool:
        """Whether the layer before has just read the same. Each batch is read anew, as a buffer may be refilled."""
        same = all(ours is theirs for ours, theirs in zip(arguments, latest.arguments, strict=True))
        return same and latest.sizes == sizes and latest.layer_number + 1 == self.layer_number

    def _bind_pack(self, unbound: Compiled, mask: str, params: object, tokens: int, rows: int) -> Compiled:
        cp = self.parallel_dims.cp.size
        with agreement(self.parallel_dims, with_replicas=False, within_cp=True) as agreed:
            shape = packed_shape(params, self.host, cp=cp, tokens=tokens, rows=rows, causal=mask == "causal")
            check_cut(shape, self.host, cp)
            agreed.facts["packed_seq_params"] = shape
            bound = _bound(unbound, shape)
            if not self._shared.has_checked_a_pack:
                check_pack(self.host, bound, self.parallel_dims.cp.index)
        self._shared.has_checked_a_pack = True
        return bound

    def _bind_rows(self, unbound: Compiled, mask: str, attention_mask: object, mask_type: Any, tokens: int) -> Compiled:
        cp = self.parallel_dims.cp.size
        if self.host.mask_type == "general" and attention_mask is None:
            attention_mask = global_mask()
        if self.host.is_mindspeed:
            # Its 2-D causal mask is a fixed table for the kernel, and says nothing about the batch.
            has_mask = self.host.mask_type == "general" or getattr(attention_mask, "shape", ())[3:] == (tokens * cp,)
        else:
            has_mask = attention_mask is not None and mask_type.name != "no_mask"
        with agreement(self.parallel_dims, with_replicas=False, within_cp=True) as agreed:
            agreed.facts["their number of tokens, which cp must divide"] = tokens
            shape = Shape((Row((tokens * cp,)),))
            check_cut(shape, self.host, cp)
            bound = _bound(unbound, shape)
            hidden = local_mask(bound, attention_mask) if has_mask else None
            agreed.facts["the shape of attention_mask"] = None if hidden is None else hidden.shape
        visible = None if hidden is None else whole_mask(bound, hidden, causal=mask == "causal")
        if visible is None:
            return bound
        return bound.bind_shapes({}, dict.fromkeys(bound.spec.attention, visible))

    def _bind_balanced(self, boundaries: Tensor, mask: str, packed: bool) -> Compiled:
        """`shard_megatron_batch` passes cu_seqlens as the mask. The hook that cuts the rotary table adds a dim."""
        with agreement(self.parallel_dims, with_replicas=False, within_cp=True) as agreed:
            if boundaries.ndim != 2 or len(boundaries) != 1:
                raise ValueError(
                    "attention_mask is int64, but did not come from runtime.shard_megatron_batch for this model. "
                    "Pass that call the model chunk which runs the batch. Any other mask must be bool."
                )
            if packed or mask != self._mask_of(self.attn_mask_type, packed=True):
                raise ValueError(
                    "A batch from shard_megatron_batch carries its documents. Pass no packed_seq_params with it, and "
                    "under MindSpeed drop --reset-attention-mask."
                )
            documents = agreed.facts["cu_seqlens"] = documents_between(boundaries[0].tolist(), ("cu_seqlens",))
        return self.bind_balanced(documents)

    def _check_callers_layout(self, bound: Compiled, sequence: str) -> None:
        """`runtime.shard` and its like must not cut by the user's spec where this module assumes another cut."""
        if any(bound.source is each.source for each in self._shared.specs.values()):
            return
        if self.layout == "balanced" or self.host.layout is None:
            raise ValueError("This plan runs Megatron's attention, so cut its batches with shard_megatron_batch.")
        unbound, _ = next(spec for (_, balanced), spec in self._specs.items() if not balanced)
        if not _bound(unbound, bound.shape(sequence)).layout(sequence).same(bound.layout(sequence)):
            raise ValueError(
                f"This plan runs Megatron's attention, and {self.host.describe_cut()}. To shard by the same plan, "
                f"set that under sequences.{sequence}."
            )


def _bound(unbound: Compiled, shape: Shape) -> Compiled:
    return unbound.bind_shapes({unbound.sequence_name(None): shape})


def _in_rows(tensor: Tensor, rows: int) -> Tensor:
    """As [rows, tokens, heads, dim]. It is a view, unless the rows of a batch are joined into one."""
    by_row = tensor.transpose(0, 1) if tensor.ndim == 4 else tensor
    return by_row.reshape(rows, -1, *tensor.shape[-2:])
