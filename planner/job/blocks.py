"""The blocks of a layer, as transformers runs them: their weights, and what they hold for backward.

A block is a list of stages. While a stage runs, forward or backward, the device holds what all earlier stages of the
layer have saved, what this one saves, and its temporaries:

    saved      | norm | q, k, v | out | norm | gate, up, product |
    temporary                                                    | two gradients |   <- the peak of a dense layer
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import log, sqrt
from typing import Literal, NamedTuple

from planner.job.attention import AttentionCost

ADAPTER_ITEM = 4
# Assumed: the standard deviation of an expert's tokens, over their mean.
_SPREAD = 0.25


@dataclass(frozen=True)
class Setting:
    """How one rank runs a sequence. item: the bytes of an activation. lora: the adapters' rank, or 0.

    tokens: the rank's, over all rows. gathered: those that a recurrent block runs on. ep: the ranks that split experts.
    """

    tokens: float
    gathered: float
    item: int
    tp: int
    lora: int
    tiles: int
    attention: Mapping[str, AttentionCost]
    ep: int = 1

    @property
    def accum_item(self) -> int:
        return max(self.item, 4)

    def size(self, width: float) -> float:
        """The bytes of an activation."""
        return self.tokens * width * self.item


class Footprint(NamedTuple):
    """In bytes."""

    saved: float
    temporary: float


def peak_of(stages: Sequence[Footprint]) -> float:
    return max((sum(s.saved for s in stages[: i + 1]) + stage.temporary for i, stage in enumerate(stages)), default=0)


class Linear(NamedTuple):
    """cut: which side tensor parallelism divides. copies, active: the experts that exist, and that a token uses."""

    inputs: int
    outputs: int
    cut: Literal["inputs", "outputs"] | None = None
    copies: int = 1
    active: int = 1

    def on_rank(self, tp: int) -> tuple[float, float]:
        return self.inputs / (tp if self.cut == "inputs" else 1), self.outputs / (tp if self.cut == "outputs" else 1)


def _projections(linears: Sequence[Linear], at: Setting, *, input_is_saved: bool = False) -> Footprint:
    """Linear layers that read one tensor. A frozen one saves nothing, and PEFT gives each adapter a float32 copy."""
    sizes = [linear.on_rank(at.tp) for linear in linears]
    shared = 0 if input_is_saved else at.size(sizes[0][0])
    if not at.lora:
        return Footprint(shared, 0)
    widest, adapter_bytes = max(outputs for _, outputs in sizes), at.tokens * max(ADAPTER_ITEM, at.item)
    saved = len(sizes) * sizes[0][0] * adapter_bytes if at.item < ADAPTER_ITEM else shared
    return Footprint(saved + len(sizes) * at.lora * adapter_bytes, at.size(widest) + 2 * widest * adapter_bytes)


@dataclass(frozen=True)
class Block:
    """width: of the residual stream."""

    width: int

    def linears(self) -> list[Linear]:
        return []

    def tokens(self, at: Setting) -> float:
        return at.tokens

    def stages(self, at: Setting) -> list[Footprint]:
        raise NotImplementedError

    @property
    def is_tiled(self) -> bool:
        """Whether `memory.mlp_tiles` applies."""
        return True

    def held(self, at: Setting) -> list[Footprint]:
        """The stages, or in tiles one that saves only the input. The tiles' results are joined by a copy."""
        if at.tiles == 1 or not self.is_tiled:
            return self.stages(at)
        whole, tile = at.size(self.width), peak_of(self.stages(replace(at, tokens=at.tokens / at.tiles)))
        return [Footprint(whole, max(2 * whole, whole + tile))]


@dataclass(frozen=True)
class Norm(Block):
    """fused: one op, as nn.LayerNorm is. transformers' RMSNorm is six, in float32.

    scales_wide: it applies its weight before it rounds, as Gemma's does.
    """

    fused: bool = False
    scales_wide: bool = False

    def stages(self, at: Setting) -> list[Footprint]:
        narrow, wide = at.size(self.width), at.tokens * self.width * at.accum_item
        if self.fused:
            return [Footprint(narrow, 2 * narrow)]
        normalised = 0 if at.lora else wide if self.scales_wide else narrow
        return [Footprint(wide, 5 * wide), Footprint(normalised, 3 * (wide if self.scales_wide else narrow))]

    def saves_input(self, at: Setting) -> bool:
        """As it is, and not a float32 copy."""
        return self.fused or at.tiles > 1 or at.item == at.accum_item


@dataclass(frozen=True)
class Mlp(Block):
    inner: int
    gated: bool = True

    def linears(self) -> list[Linear]:
        return [Linear(self.width, self.inner, "outputs")] * (1 + self.gated) + [
            Linear(self.inner, self.width, "inputs")
        ]

    def stages(self, at: Setting) -> list[Footprint]:
        *up, down = self.linears()
        inner, first, last = at.size(self.inner / at.tp), _projections(up, at), _projections([down], at)
        # Backward frees the product before it makes the gradients of its factors.
        activation = Footprint((3 if self.gated else 1) * inner, (3 if self.gated else 2) * inner)
        return [
            first._replace(temporary=first.temporary + inner),
            activation,
            Footprint(last.saved, last.temporary + inner),
        ]


@dataclass(frozen=True)
class Experts(Block):
    """Each token is copied for each of its `active` experts, and sorted by expert.

    latent: the width to which a token is projected for them, or 0.
    """

    inner: int
    count: int
    active: int
    gated: bool = True
    latent: int = 0

    @property
    def routed_width(self) -> int:
        return self.latent or self.width

    def skew(self, ep: int) -> float:
        """The tokens that the busiest of so many ranks gets, over the mean."""
        return 1 + _SPREAD * sqrt(2 * log(ep) * ep / self.count)

    def linears(self) -> list[Linear]:
        up = Linear(self.routed_width, self.inner * (1 + self.gated), None, self.count, self.active)
        down = Linear(self.inner, self.routed_width, None, self.count, self.active)
        around = [Linear(self.width, self.latent), Linear(self.latent, self.width)] * bool(self.latent)
        return [Linear(self.width, self.count), up, down, *around]

    def stages(self, at: Setting) -> list[Footprint]:
        copies = self.active * self.skew(at.ep)
        outer, inner = at.size(copies * self.routed_width), at.size(copies * self.inner)
        trained, scores = not at.lora, at.tokens * self.count * at.accum_item
        # Each copy of a token has a few int64 indices.
        router = Footprint(at.size(self.width) + scores + at.tokens * self.active * 40, 2 * scores)
        activation = Footprint(outer * trained + (3 if self.gated else 1) * inner, 3 * inner)
        # Under ep the copies are held once more, while they are sent.
        return [router, activation, Footprint(inner * trained + 2 * outer, (2 + (at.ep > 1)) * outer)]


@dataclass(frozen=True)
class AttentionBlock(Block):
    """layer_type: its entry in the spec. norm: of each head's q and k. gated: q's projection also gives a gate.

    latent: for multi-latent attention, the ranks of queries and of keys, and the keys' rotary dim.
    """

    layer_type: str
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    norm: Norm | None = None
    gated: bool = False
    latent: tuple[int, int, int] | None = None

    @property
    def is_tiled(self) -> bool:
        return False

    def linears(self) -> list[Linear]:
        return [linear for group in self._inputs() for linear in group] + [self._output()]

    def _inputs(self) -> list[list[Linear]]:
        """The projections, by the tensor that they read."""
        q, k, v = self.heads * self.head_dim, self.kv_heads * self.head_dim, self.kv_heads * self.value_dim
        if self.latent is None:
            return [[Linear(self.width, size, "outputs") for size in (q * (1 + self.gated), k, v)]]
        q_rank, kv_rank, rotary = self.latent
        down = [Linear(self.width, q_rank or q), Linear(self.width, kv_rank + rotary)]
        down += [Linear(self.width, self.heads * self.value_dim)] * self.gated
        return [down, *[[Linear(q_rank, q)]] * bool(q_rank), [Linear(kv_rank, k + v - self.heads * rotary)]]

    def _output(self) -> Linear:
        return Linear(self.heads * self.value_dim, self.width, "inputs")

    def stages(self, at: Setting) -> list[Footprint]:
        first, *from_latents = self._inputs()
        stages, out = [_projections(first, at)], at.size(self.heads * self.value_dim / at.tp)
        for group in from_latents:
            stages += [*Norm(group[0].inputs).stages(at), _projections(group, at)]
        for heads in (self.heads, self.kv_heads) if self.norm else ():
            stages += replace(self.norm or Norm(0), width=heads * self.head_dim // at.tp).held(at)
        if self.latent is not None:
            # The values are a view, which keeps the keys of the same projection alive.
            stages.append(Footprint(at.size(self.heads * (self.head_dim - self.latent[2])), 0))
        cost = at.attention.get(self.layer_type)
        if cost is not None:
            stages.append(Footprint(cost.saved, cost.peak - cost.saved))
        shares_output = cost is not None and cost.saves_output
        if self.gated:
            stages.append(Footprint(out * (2 - shares_output), 3 * out))
        return [*stages, _projections([self._output()], at, input_is_saved=shares_output and not self.gated)]


@dataclass(frozen=True)
class Recurrent(Block):
    """A gated delta rule, Mamba or a short convolution, with fused kernels.

    projected: the width after its input projection. inner: before its output projection.
    has_state: false for a convolution alone. selective: what Mamba projects each inner channel to, and back from.
    """

    projected: int
    inner: int
    has_state: bool = True
    selective: int = 0

    @property
    def is_tiled(self) -> bool:
        return False

    def tokens(self, at: Setting) -> float:
        return at.gathered

    def linears(self) -> list[Linear]:
        ends = [Linear(self.width, self.projected), Linear(self.inner, self.width)]
        return ends + [Linear(self.inner, self.selective)] * bool(self.selective)

    def stages(self, at: Setting) -> list[Footprint]:
        at, (into, out, *_) = replace(at, tokens=at.gathered), self.linears()
        # The convolution saves its input, and the recurrence its output.
        convolved = self.projected * self.has_state
        mixing = Footprint(at.size(self.projected + convolved + 2 * self.inner), at.size(convolved + 3 * self.inner))
        return [_projections([into], at), mixing, _projections([out], at)]


class ParameterCounts(NamedTuple):
    """Counts of parameters on one tensor-parallel rank. largest: the biggest tensor that is trained.

    split: those among them that are the rank's own share of the experts, under `ep`.
    """

    frozen: float = 0
    trained: float = 0
    largest: float = 0
    split: float = 0

    def plus(self, other: "ParameterCounts", times: float = 1) -> "ParameterCounts":
        frozen, trained = self.frozen + times * other.frozen, self.trained + times * other.trained
        return ParameterCounts(frozen, trained, max(self.largest, other.largest), self.split + times * other.split)


def weights_of(blocks: Sequence[Block], *, tp: int, lora: int, ep: int = 1) -> ParameterCounts:
    """Biases and norms are left out: they are a few thousandths."""
    total = ParameterCounts()
    for linear in (linear for block in blocks for linear in block.linears()):
        inputs, outputs = linear.on_rank(tp)
        size, adapter = inputs * outputs * linear.copies, lora * (inputs + outputs) * (linear.copies == 1)
        size /= ep if linear.copies > 1 else 1
        own = ParameterCounts(size, adapter, adapter) if lora else ParameterCounts(0, size, size)
        total = total.plus(own._replace(split=size * (linear.copies > 1 and ep > 1)))
    return total


def forward_flops(block: Block, at: Setting) -> float:
    """Of its linear layers on one rank."""
    skew = block.skew(at.ep) if isinstance(block, Experts) else 1
    sizes = ((x.active * (skew if x.copies > 1 else 1), *x.on_rank(at.tp)) for x in block.linears())
    return 2 * block.tokens(at) * sum(active * inputs * outputs for active, inputs, outputs in sizes)
