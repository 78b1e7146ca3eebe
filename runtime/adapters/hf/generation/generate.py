"""`generate` of a wrapped model. transformers runs its own loop, and every rank of a CP group takes the same path."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationMixin, StoppingCriteriaList

from runtime.adapters.hf.configs import switched_off
from runtime.adapters.hf.forward import ModelForward
from runtime.adapters.hf.generation.cached_forward import CachedForward
from runtime.adapters.hf.generation.prompts import media_by_row, with_rows
from runtime.adapters.hf.heads import TokenHead
from runtime.adapters.hf.internals import ENCODES_AHEAD, EXPAND_INPUTS, STOPPING_CRITERIA, can_read_blocks
from runtime.adapters.hf.mixers import is_mixer, takes_split_cache
from runtime.adapters.hf.multimodal.fusion import Fusion
from runtime.base.patching import Forward, Kwargs, by_keyword, override_forward
from runtime.comm.consistency import agreement
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.rng import first_ranks_rng
from runtime.comm.transport import Group
from runtime.parallel.fsdp_internals import is_fully_sharded
from runtime.wrapper.context import warn_once

# Each of these takes tokens back out of the cache.
_ASSISTED = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")


def install_generation(entry: ModelForward) -> None:
    """entry: that of the outermost transformers model, whose forward has been overridden."""
    model = entry.module
    if not isinstance(model, GenerationMixin):
        return
    entry.cache = cache = CachedForward(entry, _unfit(entry))
    generation = Generation(entry, cache)
    override_forward(entry.module, generation.generate, "generate")
    if cache.unfit is None:
        override_forward(entry.module, generation.stopping_criteria, STOPPING_CRITERIA)
    if cache.unfit is None and entry.fusion is not None:
        override_forward(entry.module, partial(_expand_inputs, entry.fusion), EXPAND_INPUTS)
        if hasattr(model, ENCODES_AHEAD):
            override_forward(entry.module, _leave_towers_to_the_forward, ENCODES_AHEAD)


def _unfit(entry: ModelForward) -> str | None:
    """What keeps this kind of model from having a split cache."""
    model, family = entry.module, entry.wrapper.family
    if getattr(model.config, "is_encoder_decoder", False):
        return "is an encoder-decoder, whose cross-attention has no sharded KV cache"
    text = model.config.get_text_config()
    shares_keys = getattr(text, "num_kv_shared_layers", 0)
    has_older_mixers = not all(map(takes_split_cache, filter(is_mixer, model.modules())))
    if family is None or family.mixing or family.heads is None or shares_keys or has_older_mixers:
        return "is of a type whose cache seqplan cannot split"
    if (family.blocks or getattr(text, "use_bidirectional_attention", None)) and not can_read_blocks():
        return "has a mask for its images that seqplan cannot read in this release of transformers"
    if not (isinstance(entry.head, TokenHead) and entry.head.shifts):
        return "has a head of its own, to which a sharded KV cache cannot be handed"
    return None


def _leave_towers_to_the_forward(original: Forward) -> bool:
    return False


def _expand_inputs(fusion: Fusion, original: Forward, /, expand_size: int = 1, **kwargs: Any) -> object:
    """transformers would repeat each patch or image, and not each row's run of them."""
    ids, cache = kwargs.get("input_ids"), kwargs.get("cache", kwargs.get("past_key_values"))
    past = 0 if cache is None else cache.get_seq_length()
    if expand_size == 1 or ids is None or not (media := media_by_row(fusion, ids[:, past:], kwargs)):
        return original(expand_size=expand_size, **kwargs)
    expanded, others = original(expand_size=expand_size, **{n: x for n, x in kwargs.items() if n not in media})
    return expanded, others | with_rows(media, [row for row in range(len(ids)) for _ in range(expand_size)])


@dataclass(eq=False)
class Generation:
    entry: ModelForward
    cache: CachedForward

    def generate(self, original: Forward, /, *args: object, **kwargs: Any) -> object:
        model, wrapper = self.entry.module, self.entry.wrapper
        parallel_dims = parallel_dims_of(wrapper.compiled)
        with agreement(parallel_dims, with_replicas=False) as agreed:
            wrapper.refresh_quietly()
            arguments = by_keyword(original, args, kwargs)
            options: Kwargs = {}
            for config in filter(None, (model.generation_config, arguments.get("generation_config"))):
                options |= {name: value for name, value in config.to_dict().items() if value is not None}
            options |= arguments
            if (why_whole := self._why_whole(options)) is None:
                _check_cache_options(options)
            if parallel_dims.dp > 1 and (parallel_dims.lockstep or any(map(is_fully_sharded, model.modules()))):
                if options.get("synced_gpus") is False:
                    raise ValueError("With sharded weights all replicas must take as many steps. Remove synced_gpus.")
                arguments["synced_gpus"] = True
            # The first rank's clock and criteria decide when to stop, so the others' need not be equal.
            plain = {n: x for n, x in options.items() if isinstance(x, Tensor | int | float | str) and n != "max_time"}
            agreed.facts |= dict(sorted(plain.items())) | {"why the model generates whole": why_whole}
        with first_ranks_rng(parallel_dims.cp_tp, model.device), _towers_gathered(wrapper.model, model):
            if why_whole is not None:
                cost = "so each rank generates with all of the prompt and cache"
                warn_once(wrapper.compiled, "generation", f"{type(model).__name__} {why_whole}, {cost}.")
                with switched_off(model):
                    return original(**kwargs | arguments)
            # The caller's own code may treat equal rows differently.
            self.cache.shares_prompts = not np.any(parallel_dims.cp_tp.all_gather([wrapper.state.modes.has_user_code]))
            try:
                return original(**kwargs | arguments)
            finally:
                self.cache.shares_prompts = False

    def _why_whole(self, options: Kwargs) -> str | None:
        fusion, uses_cache = self.entry.fusion, options.get("use_cache") is not False
        if self.cache.unfit:
            return self.cache.unfit
        if uses_cache and not self.entry.is_stock:
            return "has a forward or a loss of its own"
        if uses_cache and self.cache.refusal:
            return "has a layer whose state a sharded KV cache cannot keep"
        if fusion is None:
            return None
        has_media = any(name in options for split in fusion.towers for name in split.tower.placeholders.values())
        if options.keys() & {"mm_encoder_outputs", "image_hidden_states"}:
            return "was given the features of its towers"
        if has_media and (option := next((n for n in ("inputs_embeds", "prefill_chunk_size") if n in options), None)):
            return f"was given {option} beside images or sounds"
        return None

    def stopping_criteria(self, original: Forward, /, *args: object, **kwargs: object) -> StoppingCriteriaList:
        return _FirstRankStops(original(*args, **kwargs), parallel_dims_of(self.entry.wrapper.compiled).cp_tp)


@contextmanager
def _towers_gathered(root: Any, model: Any) -> Iterator[None]:
    """FSDP2 gathers the root's weights for a forward, but `generate` may run the towers before the first."""
    if not (is_fully_sharded(root) and hasattr(model, ENCODES_AHEAD) and getattr(type(model), ENCODES_AHEAD)(model)):
        yield
        return
    root.unshard()
    try:
        yield
    finally:
        root.reshard()


def _check_cache_options(options: Kwargs) -> None:
    if assisted := [name for name in _ASSISTED if options.get(name)]:
        raise ValueError(
            f"{assisted[0]} asks for assisted generation, which crops the cache. Leave it out, or generate inside "
            "runtime.without_cp(model)."
        )
    if (kind := options.get("cache_implementation")) not in (None, "dynamic", "hybrid"):
        raise ValueError(f"cache_implementation is {kind}, which cannot be split. Pass None for it.")


class _FirstRankStops(StoppingCriteriaList):
    """A rank that stopped alone, as under `max_time`, would leave the others waiting."""

    def __init__(self, criteria: StoppingCriteriaList, group: Group) -> None:
        super().__init__(criteria)
        self._group = group

    def __call__(self, *args: object, **kwargs: object) -> Tensor:
        return self._group.broadcast(super().__call__(*args, **kwargs).to(torch.uint8)).bool()
