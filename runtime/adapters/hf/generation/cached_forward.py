"""The forward of a wrapped causal language model that keeps a cache, or goes on from one."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from transformers import DynamicCache

from runtime.adapters.hf.backbone import outputs_to_collect
from runtime.adapters.hf.calls import Mode
from runtime.adapters.hf.configs import switched_off
from runtime.adapters.hf.forward import ModelForward
from runtime.adapters.hf.generation.cache_layers import ShardedLayer, StatesLayer, UnusableCache, shards_of
from runtime.adapters.hf.generation.decode_context import Decode, Filling, Prefill
from runtime.adapters.hf.generation.prompts import TOKEN_TYPES, distinct_prompts
from runtime.adapters.hf.inputs import tokens_of_text
from runtime.adapters.hf.internals import cache_keyword
from runtime.adapters.hf.mixers import is_mixer
from runtime.adapters.hf.token_mixing import can_split
from runtime.attn.decode.kv_cache import KVCache
from runtime.base.patching import Args, Forward, Kwargs, by_keyword
from runtime.comm.mesh import parallel_dims_of
from runtime.wrapper.batch_metadata import check_shape

_NOT_KEPT = "No cache is kept with labels, or while the model learns. Call model.eval(), and leave out the labels."
_SHARED = "No cache is kept where prefixes are shared. Pass use_cache=True, and the rows run as they are."
_PATCHED = "No cache is kept by a model with a forward or a loss of its own. Call it inside runtime.without_cp(model)."


@dataclass(eq=False)
class CachedForward:
    """It runs the model in the mode of a prompt, or of a step."""

    entry: ModelForward
    unfit: str | None
    """What keeps this kind of model from having a split cache."""
    shares_prompts: bool = False
    """Inside `generate`, which has compared the ranks' rows: equal ones run once, and share their keys."""

    @property
    def refusal(self) -> str | None:
        """Why this model can keep no cache, whatever the prompt."""
        stack, hooks = self.entry.stacks[-1], self.entry.wrapper.compiled.spec.hooks
        proof = self.entry.wrapper.state.modes.proof
        whole = {m: name for name, m in stack.module.named_modules() if is_mixer(m) and not can_split(m, hooks, proof)}
        for module, name in (whole | stack.gathered).items():
            return (
                f"{name} ({type(module).__name__}) is recurrent, or mixes tokens outside attention, and a sharded KV "
                "cache cannot keep its state. Pass use_cache=False, or generate inside runtime.without_cp(model)."
            )
        return None

    def why_not(self, original: Forward, args: Args, kwargs: Kwargs, mode: Mode | None) -> str | None:
        if self.unfit:
            return f"No cache was kept: the model {self.unfit}."
        if not self.entry.is_stock:
            return _PATCHED
        names = by_keyword(original, args, kwargs).keys()
        has_cache = bool(names & {"cache", "past_key_values"})
        is_scored = bool(mode or names & {"labels", "shift_labels"})
        if has_cache and is_scored:
            raise ValueError("A context-parallel model takes labels or a cache, not both. Leave out the cache.")
        is_training = self.entry.module.training and torch.is_grad_enabled()
        return _NOT_KEPT if not has_cache and (is_scored or is_training) else None

    def without_cache(self, output: object, reason: str) -> object:
        """A caller who has asked for a cache gets one that gives the reason when it is used."""
        if isinstance(output, dict) and hasattr(output, keyword := cache_keyword(self.entry.module)):
            return type(output)(**output, **{keyword: UnusableCache(reason)})
        return output

    def forward(self, original: Forward, arguments: Kwargs) -> object:
        model = self.entry.module
        if "past_key_values" in arguments and "cache" not in arguments:
            arguments["cache"] = arguments.pop("past_key_values")
        arguments.pop("cache_position", None)  # Older releases pass it. It follows from the cache's length.
        cache, as_dict = arguments.pop("cache", None), arguments.get("return_dict", model.config.return_dict)
        shards = [] if cache is None else shards_of(cache)
        kept = arguments.get("logits_to_keep")
        tail = kept if isinstance(kept, int) and kept > 0 and not torch.is_grad_enabled() else None
        arguments["return_dict"] = True
        if shards:
            output = self._step(original, arguments, shards, getattr(cache.layers[-1], "states", None))
        else:
            output, cache = self._prefill(original, arguments, cache, tail)
        fields = dict(output) | {cache_keyword(model): cache}
        if shards or tail:
            # Kernels need not agree to the last bit, and one bit can decide a token.
            fields["logits"] = parallel_dims_of(self.entry.wrapper.compiled).cp_tp.broadcast(output.logits.clone())
        output = type(output)(**fields)
        return output if as_dict else output.to_tuple()

    def _prefill(self, original: Forward, arguments: Kwargs, cache: Any, tail: int | None) -> tuple[Any, Any]:
        config = self.entry.module.config
        if cache is not None and self.refusal:
            raise ValueError(self.refusal)
        wanted = cache is not None or arguments.get("use_cache", getattr(config.get_text_config(), "use_cache", False))
        has_mixers = any(map(is_mixer, self.entry.module.modules()))
        asked = cache is not None or bool(arguments.get("use_cache"))
        shares = not asked and any(each.share_prefixes for each in self.entry.wrapper.compiled.spec.sequences.values())
        filling = None
        if wanted:
            filling = Filling(_SHARED if shares else self.refusal, DynamicCache(config=config) if has_mixers else None)
        sources = None
        # Gathered modules and these outputs need the whole prompt.
        if self.refusal or outputs_to_collect(config, arguments):
            tail = None
        elif self.shares_prompts and cache is not None:
            arguments, sources = distinct_prompts(self.entry.fusion, arguments)

        def make_context(*args: object) -> Prefill:
            ctx = Prefill(*args, filling=filling, tail=tail)
            if cache is not None and filling is not None and filling.refusal:
                raise ValueError(filling.refusal)
            return ctx

        output = self.entry.dispatch(original, (), arguments, Mode(context=make_context, shares_prefixes=not asked))
        if filling is None:
            return output, None
        if filling.refusal:
            return output, UnusableCache(filling.refusal)
        filled = DynamicCache() if cache is None else cache
        filled.layers, filled.layer_class_to_replicate = [*map(ShardedLayer, filling.shards)], None
        if filling.states is not None:
            filled.layers.append(StatesLayer(filling.states, len(output.logits)))
        if sources is not None:
            filled.batch_select_indices(sources)
            output["logits"] = output.logits[sources]
        return output, filled

    def _step(self, original: Forward, arguments: Kwargs, shards: list[KVCache], states: object) -> Any:
        tokens, past = tokens_of_text(self.entry.module.config, arguments), shards[0].length
        seen, total = arguments.pop("attention_mask", None), past + tokens.shape[1]
        if isinstance(seen, Tensor) and seen.shape != (len(tokens), total):
            raise ValueError(
                f"attention_mask has shape {list(seen.shape)}. With a cache of {past} tokens it must be "
                f"{[len(tokens), total]}: a column for each old token and each new one."
            )
        if not arguments.get("is_causal", True):
            raise ValueError("New tokens on a sharded KV cache are causal. Leave out is_causal=False.")
        if seen is not None:
            check_shape("attention_mask", seen, (len(tokens), total))
            arguments["attention_mask"] = seen[:, past:]
            seen = None if seen.all() else seen.to(tokens.device, torch.bool)
        arguments |= {name: arguments[name][:, past - total :] for name in TOKEN_TYPES if name in arguments}
        if "position_ids" not in arguments:
            arguments["position_ids"] = self._positions(range(past, total), tokens)
        decode = partial(Decode, shards=shards, states=states, seen=seen)
        mode = Mode(context=decode, shares_prefixes=False, continues=True)
        with ExitStack() as whole_towers:
            for split in self.entry.wrapper.towers:
                if arguments.keys() & split.tower.placeholders.values():
                    whole_towers.enter_context(switched_off(split.module))
            return self.entry.dispatch(original, (), arguments, mode)

    def _positions(self, new: range, tokens: Tensor) -> Tensor:
        """An image takes fewer multimodal rotary positions than tokens. The model keeps the difference."""
        positions = torch.arange(new.start, new.stop, device=tokens.device)[None]
        if (deltas := getattr(self.entry.module.base_model, "rope_deltas", None)) is None:
            return positions
        return positions + cast(Tensor, deltas).to(tokens.device).repeat_interleave(len(tokens) // len(deltas), 0)
