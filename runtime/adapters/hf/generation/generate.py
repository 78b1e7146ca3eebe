"""`generate` of a wrapped model. transformers runs its own loop, and every rank of a CP group takes the same path."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import GenerationMixin, StoppingCriteriaList

from runtime.adapters.hf.configs import switched_off
from runtime.adapters.hf.forward import ModelForward
from runtime.adapters.hf.generation.cached_forward import CachedForward
from runtime.adapters.hf.heads import TokenHead
from runtime.adapters.hf.internals import STOPPING_CRITERIA
from runtime.adapters.hf.mixers import is_mixer, takes_split_cache
from runtime.base.patching import Forward, Kwargs, by_keyword, override_forward
from runtime.comm.consistency import agreement
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.rng import first_ranks_rng
from runtime.comm.transport import Group
from runtime.parallel.fsdp_internals import is_fully_sharded
from runtime.wrapper.context import warn_once

_MEND = "Generate inside runtime.without_cp(model)."
_UNKNOWN_CACHE = "is of a type whose cache seqplan cannot split"
# Each of these takes tokens back out of the cache.
_ASSISTED = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")


def install_generation(entry: ModelForward) -> None:
    """entry: that of the outermost transformers model, whose forward has been overridden."""
    model = entry.module
    if not isinstance(model, GenerationMixin):
        return
    generation = Generation(entry)
    override_forward(entry.module, generation.generate, "generate")
    entry.cache = CachedForward(entry, generation.refusal)
    if generation.refusal is None:
        override_forward(entry.module, generation.stopping_criteria, STOPPING_CRITERIA)


@dataclass(eq=False)
class Generation:
    entry: ModelForward

    @property
    def refusal(self) -> str | None:
        entry, model = self.entry, self.entry.module
        if getattr(model.config, "is_encoder_decoder", False):
            return "is an encoder-decoder, whose cross-attention has no sharded KV cache"
        if len(entry.wrapped.compiled.spec.sequences) > 1 or entry.wrapped.media_arguments:
            return "reads other sequences beside its text, which generation does not split"
        shares_keys = getattr(model.config, "num_kv_shared_layers", 0)
        has_older_mixers = not all(map(takes_split_cache, filter(is_mixer, model.modules())))
        if entry.wrapped.family is None or entry.wrapped.family.mixing or shares_keys or has_older_mixers:
            return _UNKNOWN_CACHE
        if not (isinstance(entry.head, TokenHead) and entry.head.shifts):
            return "has a head of its own, to which a sharded KV cache cannot be handed"
        return None

    def generate(self, original: Forward, /, *args: object, **kwargs: object) -> object:
        model = self.entry.module
        if self.refusal == _UNKNOWN_CACHE:
            return self._unsplit(original, args, kwargs)
        if self.refusal:
            raise ValueError(f"A context-parallel {type(model).__name__} cannot generate: it {self.refusal}. {_MEND}")
        parallel_dims = parallel_dims_of(self.entry.wrapped.compiled)
        with agreement(parallel_dims, with_replicas=False) as agreed:
            arguments = by_keyword(original, args, kwargs)
            options: Kwargs = {}
            for config in filter(None, (model.generation_config, arguments.get("generation_config"))):
                options |= {name: value for name, value in config.to_dict().items() if value is not None}
            options |= arguments
            if assisted := [name for name in _ASSISTED if options.get(name)]:
                raise ValueError(f"{assisted[0]} asks for assisted generation, which crops the cache. {_MEND}")
            if (kind := options.get("cache_implementation")) not in (None, "dynamic", "hybrid"):
                raise ValueError(f"cache_implementation is {kind}, which cannot be split. Pass None for it.")
            if parallel_dims.dp > 1 and (parallel_dims.lockstep or any(map(is_fully_sharded, model.modules()))):
                if options.get("synced_gpus") is False:
                    raise ValueError("With sharded weights all replicas must take as many steps. Remove synced_gpus.")
                arguments["synced_gpus"] = True
            # The first rank's clock and criteria decide when to stop, so the others' need not be equal.
            plain = {n: x for n, x in options.items() if isinstance(x, Tensor | int | float | str) and n != "max_time"}
            agreed.facts |= dict(sorted(plain.items()))
        with first_ranks_rng(parallel_dims.cp_tp, model.device):
            return original(**kwargs | arguments)

    def _unsplit(self, original: Forward, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        model, compiled = self.entry.module, self.entry.wrapped.compiled
        message = f"{type(model).__name__} {_UNKNOWN_CACHE}, so each rank generates with all of the prompt and cache."
        warn_once(compiled, "generation", message)
        with first_ranks_rng(parallel_dims_of(compiled).cp_tp, model.device), switched_off(model):
            return original(*args, **kwargs)

    def stopping_criteria(self, original: Forward, /, *args: object, **kwargs: object) -> StoppingCriteriaList:
        return _FirstRankStops(original(*args, **kwargs), parallel_dims_of(self.entry.wrapped.compiled).cp_tp)


class _FirstRankStops(StoppingCriteriaList):
    """A rank that stopped alone, as under `max_time`, would leave the others waiting."""

    def __init__(self, criteria: StoppingCriteriaList, group: Group) -> None:
        super().__init__(criteria)
        self._group = group

    def __call__(self, *args: object, **kwargs: object) -> Tensor:
        return self._group.broadcast(super().__call__(*args, **kwargs).to(torch.uint8)).bool()
