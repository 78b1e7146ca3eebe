"""The two kinds of forward in generation: a prompt, split by the plan, and new tokens, which every rank computes."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from planner import Plan
from runtime.adapters.hf.context import HFContext
from runtime.attn.decode.kv_cache import KVCache, cache_refusal
from runtime.sharded_tensor.boundary import to_whole
from runtime.wrapper.context import PlannedCall
from runtime.wrapper.found_attention import MaskRule

_UNPLANNED = "The model's attention is not that of its plan, so no cache was kept. Use runtime.without_cp(model)."


class Filling:
    """What a prompt leaves behind: a cache for each attention module, in their order, or the reason for none.

    states: a cache of transformers' own for the mixers, which is the same on every rank, or None without any.
    It is no dataclass, since FSDP2's mixed precision would hand each layer a copy.
    """

    def __init__(self, refusal: str | None, states: DynamicCache | None) -> None:
        self.refusal, self.shards, self.states = refusal, list[KVCache](), states


class Prefill(HFContext):
    """A prompt. filling: None where no cache is wanted. tail: how many last tokens the head reads, if no others."""

    def __init__(self, *args: Any, filling: Filling | None, tail: int | None) -> None:
        super().__init__(*args)
        self.filling, self.tail, self._layers = filling, tail, _text_layers(self)
        if filling is not None:
            refusals = (cache_refusal(self.compiled, name) for name in self._layers.values())
            filling.refusal = filling.refusal or next(filter(None, refusals), None)
            self.keeps_cache = filling.refusal is None

    def mixer_cache(self, mixer: nn.Module) -> object:
        """A recomputation must not fill them again."""
        return self.filling.states if self.filling and self.keeps_cache and mixer not in self.forward.attended else None

    def attend(self, module: nn.Module | None, planned: PlannedCall, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # A recomputation must not fill the cache again.
        is_first = module not in self.forward.attended
        in_tower = module in self.layer_types and module not in self._layers
        if self.filling is not None and self.filling.refusal is None and is_first and not in_tower:
            name = planned.name if planned.compiled is self.compiled else self._planned_but_for_blocks(module, k)
            if name is None:
                self.filling.refusal = _UNPLANNED
            else:
                self.filling.shards.append(KVCache(Plan(self.compiled), k, v, name=name))
        return super().attend(module, planned, q, k, v)

    def _planned_but_for_blocks(self, module: nn.Module | None, k: Tensor) -> str | None:
        """A model may mark images whose tokens see each other both ways. Later tokens keep the layer type's rule."""
        if (name := self._layers.get(module)) is None or k.shape[2] != self.placement(self.last).count:
            return None
        return name if self.stacks.mask_rule == MaskRule.of(self.compiled.spec.attention[name]) else None

    def result(self, hidden: Tensor) -> Tensor:
        """Only the tail, so that no rank ever holds the hidden states of the whole prompt."""
        return hidden if self.tail is None else to_whole(hidden[:, -self.tail :])


class Decode(HFContext):
    """A step of generation. shards: the cache of each attention module, in the order in which they run.

    seen: [rows, all tokens so far], or None where there is no padding.
    """

    replicated = keeps_cache = True

    def __init__(self, *args: Any, shards: list[KVCache], states: object, seen: Tensor | None) -> None:
        super().__init__(*args)
        self.states = states
        self.shards, self.seen, self._past, self._calls = shards, seen, shards[0].length, 0
        if self.compiled.shape(self.last).packed:
            raise ValueError("The position_ids of the new tokens fall or repeat. They must go on from the cache's.")
        if len(shards) != (layers := len(_text_layers(self))):
            raise ValueError(f"The cache has {len(shards)} layers and the model {layers}. Make a new one.")

    def mixer_cache(self, mixer: nn.Module) -> object:
        return self.states

    def document_positions(self) -> Tensor:
        return self._past + torch.arange(self.compiled.shape(self.last).length, device="cpu")[None]

    def attend(self, module: nn.Module | None, planned: PlannedCall, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        options = planned.options
        if options.pop("dropout"):
            raise ValueError(f"{type(module).__name__} has dropout, which a sharded KV cache lacks. Call model.eval().")
        shard, self._calls = self.shards[self._calls], self._calls + 1
        options["mask"] = None if self.seen is None else self.seen[:, None, None]
        # The entry has compared the ranks' tokens already.
        return shard._attend(q, k, v, compare=False, **options)


def _text_layers(ctx: HFContext) -> dict[nn.Module | None, str]:
    """The layer types without those of the towers."""
    layers = ctx.compiled.spec.attention
    return {module: name for module, name in ctx.layer_types.items() if layers[name].sequence == ctx.last}
