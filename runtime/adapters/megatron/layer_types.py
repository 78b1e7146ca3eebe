"""The user's spec, completed from Megatron's config: heads, masks and windows, and the host's layout."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from planner.backend import DEFAULT_SEQUENCE, ITEM_BYTES, Attention, Sequence, Spec
from runtime.adapters.megatron.host import Host, observed
from runtime.comm.transport import Group

# `planner import` names a layer type's strategy after each value of --cp-comm-type.
_STRATEGIES = {"p2p": "ring", "a2a": "ulysses", "all_gather": "allgather", "a2a+p2p": "hybrid"}


@dataclass(frozen=True)
class ModelSpec:
    """The user's spec, with one sequence, and the config. sizes: the keys of a layer type that the config gives."""

    spec: Spec
    config: Any
    host: Host
    sizes: dict[str, int]

    @classmethod
    def of(cls, user_spec: Spec, config: Any, head_dims: tuple[int | None, int | None], cp: Group) -> "ModelSpec":
        """head_dims: of keys and of values, which multi-latent attention passes. Its keys are not grouped."""
        topology, host = user_spec.topology, Host.of(config)
        by_document = host.mask_type == "causal" and getattr(config, "reset_attention_mask", False)
        host = observed(host, cp, packs_by_document=bool(by_document and host.layout != "contiguous"))
        if len(user_spec.sequences) > 1:
            raise ValueError(f"The spec has the sequences {', '.join(user_spec.sequences)}. Keep one.")
        if topology.weights == "sharded" or topology.keep_attention or topology.splits_experts:
            key = "keep_attention" if topology.keep_attention else "ep" if topology.splits_experts else "weights"
            raise ValueError(f"topology.{key} is for runtime.apply. Here Megatron sees to that. Remove it.")
        if user_spec.memory.checkpoint != "none" or user_spec.memory.mlp_tiles > 1:
            raise ValueError("Of `memory`, only head_rounds applies here. Megatron recomputes its own layers.")
        spec = user_spec.model_copy(update={"sequences": user_spec.sequences or {DEFAULT_SEQUENCE: Sequence()}})
        host.check_layout(spec)
        heads, head_dim = config.num_attention_heads, head_dims[0] or config.kv_channels
        kv_heads = heads if head_dims[0] else config.num_query_groups or heads
        sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "value_dim": head_dims[1] or head_dim}
        return cls(spec, config, host, sizes)

    def complete(self, mask: str, *, balanced: bool) -> Spec:
        """The spec of all the model's layers, so that every pipeline stage reaches the same layout."""
        layers = [self.layer_type(number, mask) for number in range(1, self.config.num_layers + 1)]
        counts = Counter(name for name, _ in layers)
        attention = {name: layer.model_copy(update={"layers": counts[name]}) for name, layer in layers}
        name, sequence = next(iter(self.spec.sequences.items()))
        keys: dict[str, object] = dict.fromkeys(("length", "documents", "padding"))
        if balanced:
            keys |= {"layout": "balanced", "equal_shards": True}
        else:
            keys |= {"layout": self.host.layout, "ulysses": self.host.ulysses or sequence.ulysses}
        topology: dict[str, object] = {"tp": self.config.tensor_model_parallel_size}
        if self.host.is_mindspeed and self.spec.topology.hardware is None:
            topology["hardware"] = "ascend-910b"
        dtype = str(self.config.params_dtype).removeprefix("torch.")
        return self.spec.model_copy(
            update={
                "dtype": dtype if dtype in ITEM_BYTES else self.spec.dtype,
                "topology": self.spec.topology.model_copy(update=topology),
                "sequences": {name: sequence.model_copy(update=keys)},
                "attention": attention,
            }
        )

    def layer_type(self, number: int, mask: str) -> tuple[str, Attention]:
        """The name and the keys for a layer, counted from 1. mask: causal or full, as Megatron asks."""
        # The layers of multi-token prediction count on past the decoder's.
        number = min(number, self.config.num_layers)
        mask, window = self._window(number, mask)
        name, layer = self._entry(number, window)
        wanted = self.sizes | ({"window": window} if window else {})
        for key, size in wanted.items():
            stated = getattr(layer, key)
            # Megatron repeats KV heads that are fewer than the tensor-parallel ranks.
            repeated = key == "kv_heads" and size == self.config.tensor_model_parallel_size > (stated or 0)
            if stated not in (None, size) and not repeated:
                raise ValueError(f"attention.{name}.{key} is {stated}, but Megatron's config gives {size}. Remove it.")
        if layer.mask not in (None, "general", mask):
            raise ValueError(f"attention.{name}.mask is {layer.mask}, but Megatron asks for {mask}. Remove the key.")
        if getattr(self.config, "sliding_window", None) and not any(a.window for a in self.spec.attention.values()):
            raise ValueError(
                f"MindSpeed's sliding_window is {self.config.sliding_window}, with which it shows one key more than "
                "transformers does. Set `window` under `attention` in the spec: the keys seen, with the query's own."
            )
        if window and layer.window is None:
            name += "_window"
        return name, layer.model_copy(update={**wanted, "mask": mask})

    def _window(self, number: int, mask: str) -> tuple[str, int | None]:
        """Megatron's `window_size` is the reach to the left and to the right, with -1 for no limit."""
        reach, skip = getattr(self.config, "window_size", None), getattr(self.config, "window_attn_skip_freq", None)
        if not reach or (skip is not None and not (number % skip if isinstance(skip, int) else skip[number - 1])):
            return mask, None
        left, right = reach
        window = None if left < 0 else left + 1
        if right == 0 or (right < 0 and mask == "causal"):
            return "causal", window
        if mask == "full" and left == right:
            return mask, window
        raise ValueError(f"window_size is {tuple(reach)} under a {mask} mask. Use (W, 0), or (W, W) with no mask.")

    def _entry(self, number: int, window: int | None) -> tuple[str, Attention]:
        """Which of the spec's layer types a layer is: by its window, and then by its `cp_comm_type`."""
        entries = self.spec.attention or {"decoder": Attention()}
        if len(entries) == 1:
            return next(iter(entries.items()))
        found = {name: layer for name, layer in entries.items() if layer.window == window}
        comm_type = self.config.cp_comm_type
        if len(found) > 1 and isinstance(comm_type, list):
            strategy = _STRATEGIES.get(comm_type[number - 1], comm_type[number - 1])
            found = {name: layer for name, layer in found.items() if layer.strategy == strategy}
        has_windows = any(layer.window for layer in entries.values())
        if len(found) != 1 or (has_windows and not getattr(self.config, "window_size", None)):
            raise ValueError(
                f"Megatron's config does not say which of the layer types {', '.join(entries)} its layer {number} is. "
                "They are told apart by window_size and window_attn_skip_freq, then by cp_comm_type. Set those, or "
                "keep one layer type."
            )
        return next(iter(found.items()))


def mindspeeds_latent_sizes(config: Any) -> tuple[int, int, float]:
    """MindSpeed-LLM passes its latent attention no dims and no scale. The class that we replace works them out."""
    if missing := [name for name in ("qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim") if not hasattr(config, name)]:
        raise ValueError(f"The config has multi_latent_attention, but no {missing[0]}. Copy it from the arguments.")
    head_dim, yarn = config.qk_head_dim + config.qk_pos_emb_head_dim, 1.0
    if getattr(config, "rope_scaling_type", None) and config.rope_scaling_mscale_all_dim:
        yarn += 0.1 * config.rope_scaling_mscale_all_dim * math.log(max(config.rope_scaling_factor, 1))
    return head_dim, config.v_head_dim, head_dim**-0.5 * yarn**2
