"""A sharded cache in the form of transformers' `Cache`."""

from typing import NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicCache

from runtime.attn.decode.kv_cache import KVCache


class ShardedLayer(CacheLayerMixin):
    """One layer of a `DynamicCache`. Its `keys` and `values` are this rank's, and its length is that of all ranks."""

    is_sliding = False
    supports_early_init = False

    def __init__(self, shard: KVCache) -> None:
        self.shard: KVCache | None = shard
        self.is_initialized = True

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        return None if self.shard is None else self.shard.keys

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return None if self.shard is None else self.shard.values

    def get_seq_length(self) -> int:
        return 0 if self.shard is None else self.shard.length

    def get_max_length(self) -> int:
        return -1

    get_max_cache_shape = get_max_length

    def get_mask_sizes(self, query_length: int | Tensor) -> tuple[int, int]:
        """Older releases pass the queries' positions."""
        return self.get_seq_length() + (len(query_length) if isinstance(query_length, Tensor) else query_length), 0

    def reset(self) -> None:
        self.shard, self.is_initialized = None, False

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.shard is not None:
            self.shard.select_rows(torch.arange(self.shard.rows)[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.shard is not None:
            self.shard.select_rows(torch.arange(self.shard.rows).repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise ValueError("A sharded KV cache cannot be cropped. Keep a copy.deepcopy of it to come back to.")

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.update(key_states, value_states)

    def update(self, key_states: Tensor, value_states: Tensor, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError(
            "This cache is split over the ranks, so only the context-parallel model that made it can use it. "
            "Start with a new cache."
        )


class StatesLayer(ShardedLayer):
    """The last layer of a hybrid model's cache. It holds the states of all mixers, which every rank has whole."""

    def __init__(self, states: DynamicCache, rows: int) -> None:
        self.states, self._rows, self.shard, self.is_initialized = states, rows, None, True

    def reset(self) -> None:
        self.states.reset()

    def batch_select_indices(self, indices: Tensor) -> None:
        rows = torch.arange(self._rows)[torch.as_tensor(indices).cpu()]
        self.states.reorder_cache(rows)  # type: ignore[arg-type]
        self._rows = len(rows)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self._rows).repeat_interleave(repeats))


class UnusableCache(DynamicCache):
    """What a forward returns where it could keep no cache. With None, the next token would pass for a new prompt."""

    def __init__(self, reason: str) -> None:
        super().__init__()
        self.reason = reason

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: object, **kwargs: object
    ) -> NoReturn:
        raise ValueError(self.reason)


def shards_of(cache: object) -> list[KVCache]:
    """Those of a cache that a wrapped model has filled, and none for an empty one. Any other is refused."""
    if isinstance(cache, UnusableCache):
        raise ValueError(cache.reason)
    if type(cache) is not DynamicCache or cache.offloading:
        kind = "an offloaded cache" if type(cache) is DynamicCache else f"a {type(cache).__name__}"
        raise ValueError(f"A context-parallel model cannot split {kind}. Leave out cache and cache_implementation.")
    shards = [layer.shard for layer in cache.layers if isinstance(layer, ShardedLayer) and layer.shard is not None]
    if not shards and any(getattr(layer, "keys", None) is not None for layer in cache.layers):
        raise ValueError("This cache was filled without context parallelism, and is not split. Start with a new one.")
    if len({shard.length for shard in shards}) > 1:
        raise ValueError("A forward failed halfway through this cache, whose layers now differ. Start with a new one.")
    return shards
