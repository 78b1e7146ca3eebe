"""From a config.json to the blocks of each layer. The attention's sizes are the spec's."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from planner.job.blocks import AttentionBlock, Block, Experts, Mlp, Norm, Recurrent, weights_of
from planner.spec.resolve import heads_of
from planner.spec.schema import Spec

Layer = tuple[Block, ...]

_WIDTH = ("hidden_size", "d_model", "n_embd", "n_embed", "dim")
_INNER = ("intermediate_size", "n_inner", "d_ff", "ffn_dim", "ffn_hidden_size")
_LAYERS = ("num_hidden_layers", "depth", "n_layer", "n_layers", "num_layers", "encoder_layers")
_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts")
_SHARED = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size")
_LARGEST = 1 << 32

# What a config.json does not say. A name stands for each model type that begins with it.
_UNGATED = ("gpt2", "gpt_neo", "gptj", "bert", "roberta", "vit", "whisper", "opt", "starcoder2", "nemotron", "bloom")
_FUSED_NORMS = (*(name for name in _UNGATED if name != "nemotron"), "modernbert", "stablelm", "falcon")
_HEAD_NORMS = ("qwen3", "gemma3", "gemma4", "olmo2", "olmo3", "olmoe", "lfm2", "minimax_m2")
_WIDE_SCALES = ("gemma", "qwen3_next", "qwen3_5", "olmo2", "olmo3", "gpt_oss", "nemotron_h", "cohere")
_NORMS_AFTER = ("gemma2", "gemma3", "gemma4")
_TIED = ("gemma", "gpt2", "bert", "modernbert", "t5", "whisper", "cohere", "lfm2", "smollm3")


class UnknownSizeError(Exception):
    """The config lacks a size that the job's price needs. Its text is the key."""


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
    """stacks: in the order in which they run, so the decoder is last. tied: its head is its embedding."""

    model_type: str
    stacks: tuple[LayerStack, ...]
    vocabulary: int
    tied: bool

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
        return layers + self.embedding * (2 - self.tied)

    def has(self, kind: type[Block]) -> bool:
        return any(isinstance(block, kind) for stack in self.stacks for _, layer in stack.runs for block in layer)


class _Sizes:
    """One section of a config, read under any of a size's spellings."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config, self.model_type = config, str(config.get("model_type", ""))

    def __call__(self, *keys: str, default: int | None = None) -> int:
        for key in keys:
            if (value := self.config.get(key)) is not None:
                if not isinstance(value, int) or not 0 <= value < _LARGEST:
                    raise UnknownSizeError(key)
                if value or default is not None:
                    return value
        if default is None:
            raise UnknownSizeError(keys[0])
        return default

    def section(self, key: str) -> "_Sizes | None":
        return _Sizes(self.config[key]) if isinstance(self.config.get(key), dict) else None

    def listed(self, key: str) -> list[Any]:
        return list(value) if isinstance(value := self.config.get(key), list | str) else []

    def is_a(self, names: tuple[str, ...]) -> bool:
        return self.model_type.startswith(names)


def read_architecture(spec: Spec) -> Architecture:
    """spec: resolved, and with a `config`. Raises `UnknownSizeError`."""
    whole = _Sizes(spec.config or {})
    whole = whole.section("thinker_config") or whole
    text = whole.section("text_config") or whole
    text.model_type = text.model_type or whole.model_type
    towers = {name: tower for name in ("vision", "audio") if (tower := whole.section(f"{name}_config"))}
    stacks = [_tower(spec, name, tower) for name, tower in towers.items()]
    stacks += [_stack(spec, name, text) for name in spec.sequences if name not in towers]
    tied = whole.config.get("tie_word_embeddings", text.config.get("tie_word_embeddings", text.is_a(_TIED)))
    vocabulary = text(
        "vocab_size", default=0 if "text" not in spec.sequences else whole("vocab_size", default=0) or None
    )
    return Architecture(whole.model_type, tuple(stacks), vocabulary, bool(tied))


def _stack(spec: Spec, sequence: str, sizes: _Sizes) -> LayerStack:
    width = sizes(*_WIDTH)
    norm = Norm(width, sizes.is_a(_FUSED_NORMS) or sizes.model_type == "phi", sizes.is_a(_WIDE_SCALES))
    own, cross = (list(_attentions(spec, sequence, sizes, norm, cross=cross)) for cross in (False, True))
    layers: list[Layer] = []
    if pattern := sizes.listed("hybrid_override_pattern") or (
        sizes.is_a(("nemotron_h",)) and sizes.listed("layers_block_type")
    ):
        # Each layer is one block.
        for kind in pattern:
            if kind in ("-", "E", "mlp", "moe"):
                layers.append((norm, *(_experts(sizes, width) if kind in ("E", "moe") else [_mlp(sizes, width)])))
            else:
                layers.append(
                    (norm, own.pop() if own and "*" in kind.replace("attention", "*") else _mixer(sizes, width))
                )
        return _in_runs(sequence, layers, norm)
    count = max(len(own), 0 if len(spec.sequences) > 1 and not _is_hybrid(sizes) else sizes(*_LAYERS, default=0))
    mixers: list[Block] = [*[_mixer(sizes, width) for _ in range(count > len(own))] * (count - len(own)), *own]
    after = (norm,) * (sizes.is_a(_NORMS_AFTER) or sizes.model_type == "glm4")
    for index, mixer in enumerate(mixers):
        second = (norm, cross[index]) if index < len(cross) else ()
        feed_forward = _experts(sizes, width) if _has_experts(sizes, index) else [_mlp(sizes, width)]
        layers.append((norm, mixer, *after, *second, norm, *feed_forward, *after))
    return _in_runs(sequence, layers, norm)


def _tower(spec: Spec, sequence: str, sizes: _Sizes) -> LayerStack:
    """A ViT or an audio encoder, whose absent sizes are those of ViT-Base."""
    width = sizes("embed_dim", *_WIDTH, default=768)
    inner = sizes(*_INNER, "encoder_ffn_dim", default=width * sizes("mlp_ratio", default=4))
    gated = sizes.config.get("hidden_act") == "silu" or "hidden_activation" in sizes.config
    norm = Norm(width, fused=not gated)
    unsplit = [AttentionBlock(width, "", 1, 1, width, width)] * sizes(*_LAYERS, default=12)
    attentions = list(_attentions(spec, sequence, _Sizes({}), norm, cross=False)) or unsplit
    return _in_runs(sequence, [(norm, each, norm, Mlp(width, inner, gated)) for each in attentions], norm)


def _in_runs(sequence: str, layers: list[Layer], norm: Norm) -> LayerStack:
    return LayerStack(sequence, norm.width, tuple((count, layer) for layer, count in Counter(layers).items()), norm)


def _attentions(spec: Spec, sequence: str, sizes: _Sizes, norm: Norm, *, cross: bool) -> Iterator[AttentionBlock]:
    for name, layer in spec.attention.items():
        heads = heads_of(layer, 1)
        if heads is None or layer.sequence != sequence or (layer.kv_sequence != sequence) != cross:
            continue
        block = AttentionBlock(norm.width, name, heads.heads, heads.kv_heads, heads.head_dim, heads.value_dim)
        if sizes.is_a(_HEAD_NORMS) or sizes.config.get("use_qk_norm"):
            block = replace(block, norm=norm, gated=sizes.is_a(("qwen3_next", "qwen3_5")))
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


def _is_hybrid(sizes: _Sizes) -> bool:
    return any(key.startswith(("linear_", "mamba_", "conv_L")) for key in sizes.config)


def _mixer(sizes: _Sizes, width: int) -> Recurrent:
    if value_heads := sizes("linear_num_value_heads", default=0):
        keys = sizes("linear_num_key_heads") * sizes("linear_key_head_dim")
        inner = value_heads * sizes("linear_value_head_dim")
        return Recurrent(width, 2 * (keys + inner + value_heads), inner)
    if state := sizes("ssm_state_size", "mamba_d_state", "state_size", default=0):
        heads = sizes("mamba_num_heads", "mamba_n_heads", default=0)
        inner = heads * sizes("mamba_head_dim", "mamba_d_head", default=0) or 2 * width
        return Recurrent(width, 2 * (inner + state * sizes("n_groups", "mamba_n_groups", default=1)) + heads, inner)
    return Recurrent(width, 3 * width, width, has_state=False)


def _is_gated(sizes: _Sizes) -> bool:
    if sizes.model_type == "t5":
        return "gated" in str(sizes.config.get("feed_forward_proj"))
    return not sizes.is_a(_UNGATED) and sizes.model_type not in ("phi", "falcon")


def _mlp(sizes: _Sizes, width: int) -> Mlp:
    inner = sizes(*_INNER, "decoder_ffn_dim", default=None if _is_gated(sizes) else 4 * width)
    inner = sizes("intermediate_size_mlp", default=inner)
    if sizes.is_a(("lfm2",)) and sizes.config.get("block_auto_adjust_ff_dim", True):
        multiple = sizes("block_multiple_of", default=256) or 1
        inner = -(-(2 * sizes("block_ff_dim", default=inner) // 3) // multiple) * multiple
    return Mlp(width, inner, _is_gated(sizes))


def _has_experts(sizes: _Sizes, index: int) -> bool:
    if not sizes(*_EXPERTS, default=0) or sizes.config.get("enable_moe_block") is False:
        return False
    period = sizes("decoder_sparse_step", "interleave_moe_layer_step", default=1) or 1
    is_dense = index < sizes("first_k_dense_replace", "num_dense_layers", default=0)
    return not is_dense and index not in sizes.listed("mlp_only_layers") and (index + 1) % period == 0


def _experts(sizes: _Sizes, width: int) -> list[Block]:
    """The routed experts, and the MLP beside them that every token takes."""
    inner, gated = sizes("moe_intermediate_size", "intermediate_size"), _is_gated(sizes)
    active = sizes("num_experts_per_tok", "top_k_experts", "experts_per_token")
    shared = sizes(*_SHARED, default=inner * sizes("n_shared_experts", default=0))
    if sizes.is_a(("llama4", "gemma4")):
        shared = sizes("intermediate_size")
    return [Experts(width, inner, sizes(*_EXPERTS), active, gated), *[Mlp(width, shared, gated)] * bool(shared)]
