"""From a config.json to the blocks of each layer. The attention's sizes are the spec's."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from planner.job.blocks import AttentionBlock, Block, Experts, Mlp, Norm, Recurrent, weights_of
from planner.spec.model_types import ModelType, doubt_about, main_model
from planner.spec.resolve import heads_of
from planner.spec.schema import Mixer, Spec

Layer = tuple[Block, ...]

_WIDTH = ("hidden_size", "d_model", "n_embd", "n_embed", "dim", "emb_dim")
_INNER = ("intermediate_size", "n_inner", "d_ff", "ffn_dim", "ffn_hidden_size", "dim_ff", "dff", "hidden_dim")
_LAYERS = ("num_hidden_layers", "depth", "n_layer", "n_layers", "num_layers", "encoder_layers")
_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_ACTIVE = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "experts_per_token", "moe_topk", "moe_k")
_SHARED = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size")
_SHARED_COUNT = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
_LARGEST = 1 << 32

TRAITS = ("ungated", "gated attention", "mlp beside experts", "head transform", "tower gated", "tower projector")
"""What a config.json does not say of its weights. The table of model types has them, `positions` and `ep plan`."""

# How the norms run, which matters to memory alone. A name stands for each model type that begins with it.
_FUSED_NORMS = (
    "gpt2",
    "gpt_neo",
    "gptj",
    "bert",
    "roberta",
    "vit",
    "whisper",
    "opt",
    "starcoder2",
    "bloom",
    "modernbert",
    "stablelm",
    "falcon",
)
_HEAD_NORMS = ("qwen3", "gemma3", "gemma4", "olmo2", "olmo3", "olmoe", "lfm2", "minimax_m2")
_WIDE_SCALES = ("gemma", "qwen3_next", "qwen3_5", "olmo2", "olmo3", "gpt_oss", "nemotron_h", "cohere")
_NORMS_AFTER = ("gemma2", "gemma3", "gemma4")


class UnknownSizeError(Exception):
    """The model's sizes cannot be told from its config. The text says why, and what to set."""

    @classmethod
    def of(cls, key: str) -> "UnknownSizeError":
        return cls(f"its config.json has no usable {key}. Add --set config.{key}=N.")


@dataclass(frozen=True)
class LayerStack:
    """The layers over one sequence, with equal ones counted together. A tower may have no sequence in the spec."""

    sequence: str
    width: int
    runs: tuple[tuple[int, Layer], ...]
    norm: Norm

    @property
    def layers(self) -> int:
        return sum(count for count, _ in self.runs)


@dataclass(frozen=True)
class Architecture:
    """stacks: in the order in which they run, so the decoder is last. tied: its head is its embedding.

    positions: those that it has learned, or 0. others: the parameters outside the layers, embedding and head.
    """

    model_type: str
    stacks: tuple[LayerStack, ...]
    vocabulary: int
    tied: bool
    positions: int
    others: int

    @property
    def decoder(self) -> LayerStack:
        return self.stacks[-1]

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.decoder.width

    @property
    def parameters(self) -> float:
        runs = (run for stack in self.stacks for run in stack.runs)
        layers = sum(count * weights_of(layer, tp=1, lora=0).trained for count, layer in runs)
        return layers + self.embedding * (2 - self.tied) + self.others

    @property
    def experts(self) -> Experts | None:
        return next((x for _, layer in self.decoder.runs for x in layer if isinstance(x, Experts)), None)

    def has(self, kind: type[Block]) -> bool:
        return any(isinstance(block, kind) for stack in self.stacks for _, layer in stack.runs for block in layer)


class _Sizes:
    """One section of a config, read under any of a size's spellings."""

    def __init__(self, config: Mapping[str, Any], traits: Collection[str]) -> None:
        self.config, self.traits, self.model_type = config, traits, str(config.get("model_type", ""))

    def __call__(self, *keys: str, default: int | None = None) -> int:
        for key in keys:
            if (value := self.config.get(key)) is not None:
                if not isinstance(value, int) or not 0 <= value < _LARGEST:
                    raise UnknownSizeError.of(key)
                if value or default is not None:
                    return value
        if default is None:
            raise UnknownSizeError.of(keys[0])
        return default

    def section(self, key: str) -> "_Sizes | None":
        return _Sizes(self.config[key], self.traits) if isinstance(self.config.get(key), dict) else None

    def listed(self, key: str) -> list[Any]:
        return list(value) if isinstance(value := self.config.get(key), list | str) else []

    def is_a(self, names: tuple[str, ...]) -> bool:
        return self.model_type.startswith(names)


def read_architecture(spec: Spec) -> Architecture:
    """spec: resolved, and with a `config`. Raises `UnknownSizeError`."""
    config = main_model(spec.config or {})
    if (doubt := doubt_about(config)) is not None or (known := ModelType.of(config)) is None:
        raise UnknownSizeError(doubt)
    return architecture_of(spec, config, known.traits)


def architecture_of(spec: Spec, config: Mapping[str, Any], traits: Collection[str]) -> Architecture:
    whole = _Sizes(config, traits)
    text = whole.section("text_config") or whole
    text.model_type = text.model_type or whole.model_type
    towers = {name: tower for name in ("vision", "audio") if (tower := whole.section(f"{name}_config"))}
    stacks = [_tower(spec, name, tower) for name, tower in towers.items()]
    stacks += [_stack(spec, name, text) for name in spec.sequences if name not in towers]
    tied = whole.config.get("tie_word_embeddings", text.config.get("tie_word_embeddings"))
    vocabulary = text(
        "vocab_size", default=0 if "text" not in spec.sequences else whole("vocab_size", default=0) or None
    )
    width, per_layer = stacks[-1].width, text("hidden_size_per_layer_input", default=0)
    positions = text("n_positions", "max_position_embeddings", "max_target_positions") if "positions" in traits else 0
    others = (positions + width * ("head transform" in traits)) * width + _before_layers(text, width)
    others += stacks[-1].layers * per_layer * (text("vocab_size_per_layer_input", default=0) + 3 * width)
    for tower, stack in zip(towers.values(), stacks, strict=False):
        others += _before_layers(tower, stack.width) + _after_tower(tower, stack.width, width)
    return Architecture(whole.model_type, tuple(stacks), vocabulary, bool(tied), positions, others)


def _stack(spec: Spec, sequence: str, sizes: _Sizes) -> LayerStack:
    width = sizes(*_WIDTH)
    if inner := sizes("decoder_ffn_dim" if sequence == "text" else "encoder_ffn_dim", default=0):
        sizes = _Sizes({**sizes.config, "intermediate_size": inner}, sizes.traits)
    norm = Norm(width, sizes.is_a(_FUSED_NORMS) or sizes.model_type == "phi", sizes.is_a(_WIDE_SCALES))
    own, cross = (list(_attentions(spec, sequence, sizes, norm, cross=cross)) for cross in (False, True))
    mixers = (mixer for mixer in spec.mixers.values() if mixer.kind != "sparse_attention")
    recurrent = [_recurrent(mixer, sizes, width) for mixer in mixers for _ in range(mixer.layers or 1)]
    layers: list[Layer] = []
    if sizes.is_a(("nemotron_h",)):
        # Each layer is one block.
        kinds = sizes.listed("layers_block_type") or sizes.listed("hybrid_override_pattern")
        layers += [(norm, block) for block in (*recurrent, *own)]
        layers += [(norm, _mlp(sizes, width)) for kind in kinds if kind in ("-", "mlp")]
        layers += [(norm, *_experts(sizes, width)) for kind in kinds if kind in ("E", "moe")]
        return _in_runs(sequence, layers, norm)
    mixing: list[Layer] = [(block,) for block in (*recurrent, *own)]
    if recurrent and len(recurrent) == len(own) == sizes(*_LAYERS):
        mixing = list(zip(recurrent, own, strict=True))
    after = (norm,) * (sizes.is_a(_NORMS_AFTER) or sizes.model_type == "glm4")
    for index, blocks in enumerate(mixing):
        second = (norm, cross[index]) if index < len(cross) else ()
        if "state_size" in sizes.config and not own:
            layers.append((norm, *blocks))
            continue
        feed_forward = _experts(sizes, width) if _has_experts(sizes, index) else [_mlp(sizes, width)]
        layers.append((norm, *blocks, *after, *second, norm, *feed_forward, *after))
    return _in_runs(sequence, layers, norm)


def _tower(spec: Spec, sequence: str, sizes: _Sizes) -> LayerStack:
    """A ViT or an audio encoder."""
    width = sizes("embed_dim", *_WIDTH)
    inner = sizes(*_INNER, "encoder_ffn_dim", default=width * sizes("mlp_ratio", default=4))
    gated = "tower gated" in sizes.traits and sequence == "vision"
    norm = Norm(width, fused=not gated)
    unsplit = [AttentionBlock(width, "", 1, 1, width, width)] * sizes(*_LAYERS)
    attentions = list(_attentions(spec, sequence, _Sizes({}, ()), norm, cross=False)) or unsplit
    return _in_runs(sequence, [(norm, each, norm, Mlp(width, inner, gated)) for each in attentions], norm)


def _before_layers(sizes: _Sizes, width: int) -> int:
    """The parameters that turn a spectrogram or the patches of an image into tokens."""
    if mels := sizes("num_mel_bins", default=0):
        return width * (3 * (mels + width) + sizes("max_source_positions", default=0))
    patch = sizes.config.get("patch_size", 0)
    return 3 * patch**2 * width if isinstance(patch, int) else 0


def _after_tower(sizes: _Sizes, width: int, decoder: int) -> int:
    """The parameters that turn a tower's result into the decoder's features."""
    if not (merged := sizes("spatial_merge_size", default=0) ** 2 * width):
        pools = sizes.is_a(("siglip",)) and sizes.config.get("vision_use_head") is not False
        pooling = width * (4 * width + 2 * sizes("intermediate_size", default=0)) * pools
        return pooling + decoder * (width + decoder * ("tower projector" in sizes.traits))
    mergers = 1 + len(sizes.listed("deepstack_visual_indexes"))
    return mergers * merged * (merged + sizes("out_hidden_size", default=decoder))


def _in_runs(sequence: str, layers: list[Layer], norm: Norm) -> LayerStack:
    return LayerStack(sequence, norm.width, tuple((count, layer) for layer, count in Counter(layers).items()), norm)


def _attentions(spec: Spec, sequence: str, sizes: _Sizes, norm: Norm, *, cross: bool) -> Iterator[AttentionBlock]:
    for name, layer in spec.attention.items():
        heads = heads_of(layer, 1)
        if heads is None or layer.sequence != sequence or (layer.kv_sequence != sequence) != cross:
            continue
        block = AttentionBlock(norm.width, name, heads.heads, heads.kv_heads, heads.head_dim, heads.value_dim)
        if sizes.is_a(_HEAD_NORMS) or sizes.config.get("use_qk_norm"):
            block = replace(block, norm=norm)
        block = replace(block, gated="gated attention" in sizes.traits)
        if kv_rank := sizes("kv_lora_rank", default=0):
            ranks = (sizes("q_lora_rank", default=0), kv_rank, sizes("qk_rope_head_dim", default=64))
            block = replace(block, latent=ranks)
        yield from [block] * (layer.layers or 1)
    for name, mixer in spec.mixers.items():
        if mixer.kind == "sparse_attention" and mixer.sequence == sequence and not cross:
            count, rope = mixer.heads or 1, mixer.rope_dim or 0
            dims = (sizes("qk_nope_head_dim", default=128) + rope, sizes("v_head_dim", default=128))
            ranks = (sizes("q_lora_rank", default=0), mixer.latent_dim or 0, rope)
            yield from [replace(AttentionBlock(norm.width, name, count, count, *dims), latent=ranks)] * (
                mixer.layers or 1
            )


def _recurrent(mixer: Mixer, sizes: _Sizes, width: int) -> Recurrent:
    channels, heads = mixer.conv_channels or 0, mixer.heads or 0
    if mixer.kind == "convolution":
        return Recurrent(width, 3 * width, width, has_state=False)
    if mixer.kind == "mamba":
        step_rank = sizes.config.get("time_step_rank", sizes.config.get("mamba_dt_rank"))
        step_rank = step_rank if isinstance(step_rank, int) else -(-width // 16)
        return Recurrent(width, 2 * heads, heads, selective=2 * step_rank + 3 * (mixer.key_dim or 0))
    inner = heads * (mixer.value_dim or 0)
    return Recurrent(width, channels + inner + heads * (1 + (mixer.kind == "delta_rule")), inner)


def _is_gated(sizes: _Sizes) -> bool:
    if sizes.model_type == "t5":
        return "gated" in str(sizes.config.get("feed_forward_proj"))
    return "ungated" not in sizes.traits


def _mlp(sizes: _Sizes, width: int) -> Mlp:
    usual = None if _is_gated(sizes) else sizes("expansion_ratio", default=4) * width
    inner = sizes(*_INNER, default=usual)
    inner = sizes("intermediate_size_mlp", default=inner)
    if sizes.is_a(("lfm2",)) and sizes.config.get("block_auto_adjust_ff_dim", True):
        multiple = sizes("block_multiple_of", default=256) or 1
        inner = -(-(2 * sizes("block_ff_dim", default=inner) // 3) // multiple) * multiple
    return Mlp(width, inner, _is_gated(sizes))


def _has_experts(sizes: _Sizes, index: int) -> bool:
    if sizes(*_EXPERTS, default=0) < 2 or sizes.config.get("enable_moe_block") is False:
        return False
    if index < len(listed := sizes.listed("mlp_layer_types")):
        return bool(listed[index] != "dense")
    if listed := sizes.listed("moe_layers"):
        return index in listed
    if period := sizes("expert_layer_period", default=0):
        return index % period == sizes("expert_layer_offset", default=0)
    period = sizes("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval", default=1) or 1
    is_dense = index < sizes("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", default=0)
    return not is_dense and index not in sizes.listed("mlp_only_layers") and (index + 1) % period == 0


def _experts(sizes: _Sizes, width: int) -> list[Block]:
    """The routed experts, and the MLP beside them that every token takes."""
    inner, gated = sizes("moe_intermediate_size", "intermediate_size"), _is_gated(sizes)
    shared = sizes(*_SHARED, default=inner * sizes(*_SHARED_COUNT, default=0))
    if "mlp beside experts" in sizes.traits or sizes.config.get("enable_moe_block"):
        shared = sizes("intermediate_size")
    routed = Experts(width, inner, sizes(*_EXPERTS), sizes(*_ACTIVE), gated, sizes("moe_latent_size", default=0))
    return [routed, *[Mlp(width, shared, gated)] * bool(shared)]
