"""The keys of a spec, format version 1. The docstring under each key goes into `planner schema`."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from planner.spec import values
from planner.spec.config_sizes import config_sizes
from planner.spec.hardware import Hardware

FORMAT_VERSION = 1
ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}


def _choice(options: Any, **aliases: str) -> BeforeValidator:
    return BeforeValidator(values.choice(get_args(options), aliases))


def _count(most: int, least: int = 1) -> BeforeValidator:
    return BeforeValidator(values.whole(least, most), json_schema_input_type=int | str)


def _hardware(value: Any) -> Any:
    return value if isinstance(value, Hardware | dict) else values.name_or_file(value)


_Strategy = Literal["auto", "ulysses", "ring", "hybrid", "allgather", "direct"]
_Layout = Literal["auto", "contiguous", "zigzag", "megatron", "per_document", "balanced"]
_Mask = Literal["causal", "full", "general", "prefix_lm"]
_Dtype = Literal["bfloat16", "float16", "float32", "float64"]
_Kernel = Literal["auto", "cpu", "cuda", "cuda-flash", "npu", "blockwise"]
_Weights = Literal["replicated", "sharded", "external"]
_Reduction = Literal["token_mean", "sample_mean", "sum"]
_Hooks = Literal["whole", "local"]
_Inputs = Literal["shared", "local"]
_Padding = Literal["left", "right"]
_Checkpoint = Literal["none", "layers"]
_Optimizer = Literal["adamw", "adamw_8bit", "adafactor", "muon", "sgd"]
_MixerKind = Literal["convolution", "delta_rule", "mamba2", "mamba", "sparse_attention", "compressed_attention"]

Strategy = Annotated[
    _Strategy,
    _choice(
        _Strategy,
        all_gather="allgather",
        ulysses_cp_algo="ulysses",
        megatron_cp_algo="ring",
        hybrid_cp_algo="hybrid",
        kvallgather_cp_algo="allgather",
        adaptive_cp_algo="direct",
        hybrid_adaptive_cp_algo="direct",
    ),
]
Degree = Annotated[int, _count(values.MAX_RANKS)]
TokenCount = Annotated[int, _count(values.MAX_TOKENS)]
Size = Annotated[int, _count(1 << 16)]
Window = Annotated[
    int | tuple[int, int], BeforeValidator(values.window, json_schema_input_type=int | str | list[int] | dict[str, int])
]
Bytes = Annotated[int, BeforeValidator(values.byte_size, json_schema_input_type=int | str)]
Patterns = Annotated[tuple[str, ...], BeforeValidator(values.patterns, json_schema_input_type=str | list[str])]


class Section(BaseModel):
    """A mapping in a spec. A key with no value counts as absent."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_blanks(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}
        return {} if data is None else data


class Topology(Section):
    """How the ranks are arranged. Global rank = tp rank + tp x (cp rank + cp x dp rank)."""

    cp: Degree
    """The ranks that share one sequence."""
    strategy: Strategy = "auto"
    """How queries and keys meet, for each layer type that does not name its own."""
    ulysses: Degree | None = None
    """The all-to-all degree. The ring degree is cp / ulysses."""
    inner_ring: Degree | None = None
    """For a double ring, the members of each inner ring. It divides the ring degree."""
    buffer_tokens: TokenCount | None = None
    """For the direct strategy, the most remote tokens that a rank fetches in a round. Default: its own share."""
    ranks_per_node: Degree | None = None
    """The consecutive global ranks that share a node. Heavy traffic is kept among them."""
    hardware: Annotated[str | Hardware, BeforeValidator(_hardware)] | None = None
    """What the predictions assume: a preset, a file that `runtime calibrate` wrote, or the keys of such a file."""
    memory_limit: Bytes | None = None
    """The most attention memory that a rank may use, in bytes or like 20GiB."""
    device_memory: Bytes | None = None
    """What the whole job must fit into on each rank, like 40GiB. Default: the hardware's."""
    dp: Annotated[int, _count(1 << 20)] | None = None
    """Data-parallel replicas. Default: what the world size leaves."""
    tp: Degree = 1
    """Tensor-parallel ranks, which divide the heads among them."""
    ep: Degree | None = None
    """Each layer's experts are split over this many consecutive ranks of dp x cp. Default: each rank has all."""
    weights: Annotated[_Weights, _choice(_Weights)] = "replicated"
    """Who keeps the weights and averages their gradients."""
    kernel: Annotated[_Kernel, _choice(_Kernel)] = "auto"
    """The attention kernel. Default: the fastest for the tensors' device. `cuda-flash` keeps to torch's own ops."""
    timeout: Annotated[float, BeforeValidator(values.seconds)] = 600
    """Seconds that a rank waits for another."""
    keep_attention: bool = False
    """Under activation checkpointing in `runtime.apply`, keep attention's result instead of recomputing it."""

    @property
    def splits_experts(self) -> bool:
        return (self.ep or 1) > 1

    @property
    def cuts_weights(self) -> bool:
        """Whether `runtime.apply` leaves a rank only parts of some weights."""
        return self.weights == "sharded" or self.tp > 1 or self.splits_experts


class Lengths(Section):
    """The keys of a sequence that `plan.bind` replaces."""

    length: TokenCount | None = None
    """Tokens in a row. Default: the sum of the documents."""
    documents: Annotated[values.Documents, BeforeValidator(values.documents)] | None = None
    """The lengths of the packed documents, or a list of them for each row. Default: one document."""
    parents: Annotated[values.Documents, BeforeValidator(values.parents)] | None = None
    """Shaped like `documents`: the earlier document that each continues and so sees, counted from 0, or -1."""
    padded_documents: Annotated[values.Documents, BeforeValidator(values.documents)] | None = None
    """Shaped like `documents`: the length of each with the padding that follows it."""
    padding: Annotated[_Padding, _choice(_Padding)] | None = None
    """The side on which rows whose documents fall short of the length are padded."""
    prefix: Annotated[int | tuple[int, ...], BeforeValidator(values.prefixes)] | None = None
    """For a prefix_lm mask, the leading tokens that see each other: one number, or one for each document."""


class Feeds(Section):
    """How the tokens of a tower become features, which replace placeholder tokens of another sequence."""

    sequence: str
    """The sequence that holds the placeholders."""
    width: Size
    """The size of a feature."""
    merge: Size = 1
    """How many neighbouring tokens make one feature."""
    levels: Size = 1
    """How many of the tower's layers give a feature for each placeholder, as in DeepStack."""


class Sequence(Lengths):
    """A token axis of the model."""

    layout: Annotated[_Layout, _choice(_Layout)] = "auto"
    """Which rank holds which token."""
    equal_shards: bool = False
    """Under the balanced layout, the ranks' token counts differ by at most one, as a pipeline's fixed shapes need."""
    share_prefixes: bool = False
    """In a wrapped transformers model, the rows and packed documents that begin alike are computed once."""
    cp: Degree | None = None
    """The ranks that share one document. It divides topology.cp, and each team of this size takes other documents."""
    ulysses: Degree | None = None
    """Overrides topology.ulysses."""
    feeds: Feeds | None = None
    """For a tower: where its features go. The documents of all rows are then packed into one."""
    modules: Patterns | None = None
    """The modules that see only a shard of it. Code before and after them sees the whole sequence."""
    gather: Patterns | None = None
    """Modules that mix tokens outside attention. The sequence is gathered around each, a document at a time."""
    local: Patterns | None = None
    """Modules that are token-wise (not checked). They get plain tensors of the rank's tokens."""


class Attention(Section):
    """A type of attention layer."""

    modules: Patterns | None = None
    """The names of its modules, where * stands for one part of a name."""
    sequence: str | None = None
    """The sequence of the queries. Default: the only one."""
    kv_sequence: str | None = None
    """The sequence of the keys, for cross-attention."""
    layers: Size | None = None
    """How many such layers the model has. Default: 1."""
    heads: Size | None = None
    """Query heads, before tensor parallelism."""
    kv_heads: Size | None = None
    """Key and value heads. Default: heads."""
    head_dim: Size | None = None
    """The size of a query or key head."""
    value_dim: Size | None = None
    """The size of a value head. Default: head_dim."""
    latent_dim: Size | None = None
    """For latent attention (MLA), the size of the latent that travels in place of the keys and values."""
    rope_dim: Size | None = None
    """For latent attention, the last part of each key, which all heads share and which travels with the latent."""
    mask: Annotated[_Mask, _choice(_Mask)] | None = None
    """Default: causal, or full for cross-attention. Documents never see each other."""
    window: Window | None = None
    """Keys seen on a side, the query's own included. Or [left, right]: those before and after it, -1 for all."""
    chunk: TokenCount | None = None
    """Cuts each document into chunks of this many tokens, which do not see each other."""
    strategy: Strategy | None = None
    """Overrides topology.strategy."""

    @property
    def reach(self) -> tuple[int | None, int | None]:
        """How many keys the window leaves before a query and after it. None is no limit."""
        left, right = self.window if isinstance(self.window, tuple) else ((self.window or 0) - 1,) * 2
        return None if left < 0 else left, None if right < 0 else right

    @property
    def window_size(self) -> int | None:
        """The keys on the window's longer side, the query's own included."""
        sides = self.reach[:1] if self.mask == "causal" else self.reach
        return None if None in sides else 1 + max(side or 0 for side in sides)


class Mixer(Section):
    """A type of layer that mixes tokens without dense attention. Its sizes are those on one tensor-parallel rank."""

    kind: Annotated[_MixerKind, _choice(_MixerKind, gated_delta_rule="delta_rule", kda="delta_rule")]
    """A causal convolution alone, a recurrence that may follow one, or attention to chosen or pooled tokens."""
    sequence: str | None = None
    """Default: the only one."""
    layers: Size | None = None
    """How many such layers the model has. Default: 1."""
    conv_width: Size | None = None
    """The tokens that the convolution sees, the current one included."""
    conv_channels: Size | None = None
    """The channels of the convolution."""
    heads: Size | None = None
    """The heads of the state or of attention. For mamba, the channels."""
    key_dim: Size | None = None
    """The size of a key. For mamba and mamba2, the state size."""
    value_dim: Size | None = None
    """The size of a value. For mamba2, the head dim."""
    top_k: TokenCount | None = None
    """The keys that an indexer chooses for a query. For compressed_attention, pooled ones."""
    latent_dim: Size | None = None
    """For sparse_attention, the size of the latent from which keys and values are made."""
    rope_dim: Size | None = None
    """For sparse_attention, the size of the rotary key that all heads share."""
    index_heads: Size | None = None
    """The indexer's heads. Left out where the layer takes an earlier layer's choice."""
    index_dim: Size | None = None
    """The size of the indexer's one key."""
    window: TokenCount | None = None
    """For compressed_attention, the latest tokens that a query sees as they are, its own included."""
    compress_rate: Size | None = None
    """For compressed_attention, the tokens for which there is one pooled token. Left out where it has only a window."""
    compress_width: Size | None = None
    """The tokens that one pooled token is made of: a multiple of `compress_rate`."""

    @property
    def attends(self) -> bool:
        """Whether a token's work grows with its place in the document."""
        return self.kind in ("sparse_attention", "compressed_attention")


class Tensor(Section):
    """An argument of the model."""

    dims: tuple[str, ...]
    """A name for each dim. The dim named after a sequence is split."""


class Loss(Section):
    """How the losses of the targets become one number."""

    reduction: Annotated[_Reduction, _choice(_Reduction)] = "token_mean"
    """Each target counts the same (token_mean), each document does (sample_mean), or they are summed."""
    ignore_index: Annotated[int, _count(1 << 62, -(1 << 62))] = -100
    """The label that marks a position with no target."""


class Memory(Section):
    """What is recomputed or moved to save device memory. None of it changes a number."""

    checkpoint: Annotated[_Checkpoint, _choice(_Checkpoint)] = "none"
    """With layers, only each layer's input is kept, and backward runs the layer again."""
    offload: bool = False
    """The checkpoints wait in host memory."""
    mlp_tiles: Annotated[int, _count(1 << 10)] = 1
    """The MLP and the norms run on this many pieces of the rank's tokens, in turn, and again in backward."""
    head_rounds: Annotated[int, _count(1 << 10)] = 1
    """Attention runs on up to this many groups of heads, in turn."""


class Training(Section):
    """How the model is trained. It sizes the estimates only."""

    optimizer: Annotated[_Optimizer, _choice(_Optimizer, adam="adamw", adamw_torch="adamw")] = "adamw"
    """Its state has the dtype of the weights, as in torch."""
    lora_rank: Size | None = None
    """Only float32 adapters of this rank are trained, on every linear layer but the head and the routed experts."""
    frozen_bits: Annotated[int, _count(16, 2)] | None = None
    """Under LoRA, the bits in which the layers' quantised weights are stored. Default: as the model's config says."""
    master_weights: bool = False
    """Weights, gradients and optimizer state are float32, and only the computation is in dtype."""
    micro_batches: Size = 1
    """The batches whose gradients a replica adds up in a step."""


class Spec(Section):
    """A seqplan spec: a model's sequences and attention, and the context-parallel topology."""

    version: Annotated[int, _count(1 << 30)] = FORMAT_VERSION
    """The version of this format."""
    model: str | None = None
    """A hub name or a folder. Only its config.json is read."""
    config: Annotated[dict[str, Any], BeforeValidator(config_sizes)] | None = None
    """The sizes in the model's config.json. `model` fills them in, and typed ones take their place."""
    dtype: Annotated[
        _Dtype, _choice(_Dtype, bf16="bfloat16", fp16="float16", half="float16", fp32="float32", fp64="float64")
    ] = "bfloat16"
    """Sizes the estimates. The real tensors decide at run time."""
    batch: Size | None = None
    """Rows in a batch, for the estimates. Default: 1, or the rows that the documents list."""
    hooks: Annotated[_Hooks, _choice(_Hooks)] | None = None
    """What a caller's module hooks are shown: whole tensors, or the rank's tokens. Default: whole."""
    inputs: Annotated[_Inputs, _choice(_Inputs)] | None = None
    """Whether a CP group is given one batch, or each rank its own, as under DDP. Default: shared."""
    topology: Topology
    sequences: dict[str, Sequence] = Field(default_factory=dict)
    attention: dict[str, Attention] = Field(default_factory=dict)
    mixers: dict[str, Mixer] = Field(default_factory=dict)
    tensors: dict[str, Tensor] = Field(default_factory=dict)
    loss: Loss = Field(default_factory=Loss)
    memory: Memory = Field(default_factory=Memory)
    training: Training = Field(default_factory=Training)

    @field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version > FORMAT_VERSION:
            raise ValueError(f"is {version}, but this release reads up to {FORMAT_VERSION}. Upgrade seqplan.")
        return version
