"""The two kinds of forward in generation: a prompt, split by the plan, and new tokens, which every rank computes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from planner import Plan
from runtime.adapters.hf.context import Run
from runtime.attn.decode.kv_cache import KVCache, cache_refusal
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.sharding import local_positions


class Filling:
    """What a prompt leaves behind: a cache for each attention module, in their order, or the reason for none.

    It is no dataclass, since FSDP2's mixed precision would hand each layer a copy.
    """

    def __init__(self, refusal: str | None) -> None:
        self.refusal, self.shards = refusal, list[KVCache]()


@dataclass(eq=False, kw_only=True)
class Prefill(Run):
    """filling: None where no cache is wanted. tail: how many last tokens the head reads, where it reads no others."""

    filling: Filling | None
    tail: int | None

    def __post_init__(self) -> None:
        if self.filling is not None:
            refusals = (cache_refusal(self.compiled, name) for name in self.kinds.values())
            self.filling.refusal = self.filling.refusal or next(filter(None, refusals), None)

    def attention(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        # A recomputation must not fill the cache again.
        if self.filling is not None and self.filling.refusal is None and module not in self.attended:
            own = (self.without_filler(x, 2, self.last) for x in (k, v))
            self.filling.shards.append(KVCache(Plan(self.compiled), *own, name=self.kinds[module]))
        return super().attention(module, q, k, v, **options)

    def gather(self, x: Tensor, dim: int, sequence: str) -> Tensor:
        """Only the tail, so that no rank ever holds the hidden states of the whole prompt."""
        length = self.compiled.shape(sequence).length
        if self.tail is None or self.tail >= length or sequence != self.last:
            return super().gather(x, dim, sequence)
        places = local_positions(self.compiled, sequence, torch.device("cpu")) - (length - self.tail)
        own = (places >= 0).nonzero()[:, 0]
        tail = x.new_zeros(*x.shape[:dim], self.tail, *x.shape[dim + 1 :])
        tail.index_copy_(dim, places[own].to(x.device), x.index_select(dim, own.to(x.device)))
        return parallel_dims_of(self.compiled).cp.all_reduce(tail)


@dataclass(eq=False, kw_only=True)
class Step(Run):
    """shards: the cache of each attention module, in the order in which they run. seen: [rows, all tokens so far]."""

    shards: list[KVCache]
    seen: Tensor | None

    def __post_init__(self) -> None:
        if self.compiled.shape(self.last).packed:
            raise ValueError("The position_ids of the new tokens fall or repeat. They must go on from the cache's.")
        if len(self.shards) != len(self.kinds):
            raise ValueError(
                f"The cache has {len(self.shards)} layers and the model {len(self.kinds)}. Make a new one."
            )
        self.streams = self.streams.replicated()

    def shard(self, x: Tensor, dim: int, sequence: str) -> Tensor:
        return x

    def without_filler(self, x: Tensor, dim: int, sequence: str) -> Tensor:
        return x

    def gather(self, x: Tensor, dim: int, sequence: str) -> Tensor:
        return x

    def attention(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if options.pop("dropout"):
            raise ValueError(f"{type(module).__name__} has dropout, which a sharded KV cache lacks. Call model.eval().")
        shard = self.shards[len(self.attended)]
        self.attended.add(module)
        options["mask"] = None if self.seen is None else self.seen[:, None, None]
        # The entry has compared the ranks' tokens already.
        return shard._attend(q, k, v, compare=False, **options)
