"""A model, the spec's keys and a rank's tokens: all that the memory and the time of a job follow from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

from planner.job.architecture import Architecture, Layer, LayerStack
from planner.job.attention import AttentionCost
from planner.job.blocks import ADAPTER_ITEM, AttentionBlock, ParameterCounts, Setting, weights_of
from planner.spec.hardware import Hardware
from planner.spec.schema import ITEM_BYTES, Spec


class Share(NamedTuple):
    """Of one sequence, over all rows of a batch. tokens: on the fullest rank. total: on all CP ranks.

    brought: under `inputs: local`, the most that a rank brings.
    """

    tokens: float
    total: float
    brought: float | None = None


class LayerGroup(NamedTuple):
    """Equal layers. weights: of one. is_unit: FSDP2 gathers each alone, where a tower's stay in the root."""

    count: int  # type: ignore[assignment]
    layer: Layer
    at: Setting
    weights: ParameterCounts
    is_unit: bool

    @property
    def hidden(self) -> float:
        """The bytes of a layer's input."""
        return self.at.size(self.layer[0].width)

    def attention(self) -> Iterator[AttentionCost]:
        names = (block.layer_type for block in self.layer if isinstance(block, AttentionBlock))
        return (self.at.attention[name] for name in names if name in self.at.attention)


@dataclass(frozen=True)
class Workload:
    """shares: a sequence that is absent has no tokens."""

    spec: Spec
    architecture: Architecture
    hardware: Hardware
    shares: Mapping[str, Share]
    attention: Mapping[str, AttentionCost]
    move_seconds: float = 0

    @property
    def item(self) -> int:
        return ITEM_BYTES[self.spec.dtype]

    @property
    def lora(self) -> int:
        return self.spec.training.lora_rank or 0

    @property
    def trained_item(self) -> int:
        """Of a trained parameter, and of its gradient."""
        return max(self.item, ADAPTER_ITEM) if self.lora or self.spec.training.master_weights else self.item

    @property
    def data_ranks(self) -> int:
        """dp x cp, over which the gradients are averaged."""
        return self.spec.topology.cp * (self.spec.topology.dp or 1)

    @property
    def shards(self) -> int:
        """`external` is taken for fully_shard on each layer."""
        return 1 if self.spec.topology.weights == "replicated" else self.data_ranks

    @property
    def ep(self) -> int:
        return self.spec.topology.ep or 1

    def held(self, weights: ParameterCounts) -> ParameterCounts:
        """Between steps. FSDP2 shards a rank's experts over the ranks that hold the same ones."""
        more = weights.split * (self.ep - 1) * (self.shards > 1)
        frozen, trained = (weights.frozen + more, weights.trained) if self.lora else (0, weights.trained + more)
        return ParameterCounts(frozen / self.shards, trained / self.shards)

    @property
    def ranks_per_node(self) -> int:
        return self.spec.topology.ranks_per_node or self.hardware.ranks_per_node

    @property
    def recomputes(self) -> bool:
        return self.spec.memory.checkpoint == "layers"

    def gathered_bytes(self, weights: ParameterCounts) -> float:
        """As the computation reads them."""
        return weights.frozen * self.item + weights.trained * (self.trained_item if self.lora else self.item)

    def setting(self, stack: LayerStack) -> Setting:
        share, sequence = self.shares.get(stack.sequence, Share(0, 0)), self.spec.sequences.get(stack.sequence)
        gathered = share.total if sequence is not None and sequence.gather else share.tokens
        tp = self.spec.topology.tp if stack is self.architecture.decoder else 1
        return Setting(
            share.tokens, gathered, self.item, tp, self.lora, self.spec.memory.mlp_tiles, self.attention, self.ep
        )

    @property
    def at_head(self) -> Setting:
        """Under `inputs: local` the last norm, the head and the loss take the tokens that a rank has brought."""
        at, brought = self.setting(self.architecture.decoder), self.shares[self.architecture.decoder.sequence].brought
        return at if brought is None else replace(at, tokens=brought)

    @cached_property
    def runs(self) -> list[LayerGroup]:
        found = []
        for stack in self.architecture.stacks:
            at, is_unit = self.setting(stack), stack is self.architecture.decoder
            for count, layer in stack.runs:
                weights = weights_of(layer, tp=at.tp, lora=self.lora, ep=at.ep)
                weights = weights._replace(frozen=weights.frozen - self._quantized(layer, at))
                found.append(LayerGroup(count, layer, at, weights, is_unit))
        return found

    @property
    def frozen_bits(self) -> int | None:
        return self.spec.training.frozen_bits if self.lora else None

    @cached_property
    def quantized_bytes(self) -> float:
        """They stay whole on each rank. Below 8 bits, each block of 64 has a float32 scale."""
        bits = self.frozen_bits or 0
        return sum(run.count * self._quantized(run.layer, run.at) for run in self.runs) * (bits / 8 + (bits < 8) / 16)

    def _quantized(self, layer: Layer, at: Setting) -> float:
        """The weights of its linear layers. Routed experts are tensors of their own, which stay as they are."""
        linears = (linear for block in layer for linear in block.linears() if linear.copies == 1)
        return sum(prod(linear.on_rank(at.tp)) for linear in linears) if self.frozen_bits else 0

    @cached_property
    def head(self) -> ParameterCounts:
        """Tensor parallelism cuts a head of its own. One that is also the embedding is cut with it."""
        size = self.architecture.embedding / self.spec.topology.tp
        return ParameterCounts(size, 0, 0) if self.lora else ParameterCounts(0, size, size)

    @cached_property
    def root(self) -> ParameterCounts:
        """What is in no decoder layer: the embedding, the head and the towers."""
        total = self.head if self.architecture.tied else self.head.plus(self.embedding)
        others = self.architecture.others
        total = total.plus(ParameterCounts(others, 0, 0) if self.lora else ParameterCounts(0, others, 0))
        for run in self.runs:
            total = total.plus(run.weights, run.count * (not run.is_unit))
        return total

    @property
    def embedding(self) -> ParameterCounts:
        times = 1 if self.architecture.tied else self.spec.topology.tp
        return ParameterCounts(*(times * each for each in self.head))

    @cached_property
    def weights(self) -> ParameterCounts:
        total = self.root
        for run in self.runs:
            total = total.plus(run.weights, run.count * run.is_unit)
        return total
