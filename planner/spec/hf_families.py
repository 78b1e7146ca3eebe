"""The one table of what is known about each transformers family, by `model_type`.

Any model runs without an entry. An entry lets `planner explain` read the config exactly, and lets `runtime.apply` run
the layers as local regions and take the loss in chunks. It holds only data, since the planner imports no torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from planner.spec import hf_multimodal as towers
from planner.spec import hf_text as text
from planner.spec.hf_generic import usual_decoder
from planner.spec.hf_mixers import compressed_sizes, sparse_sizes
from planner.spec.hf_multimodal import TowerReader
from planner.spec.hf_text import MIXER, WINDOW, Config, Decoder, Reader, Sections, full_every
from planner.spec.model_types import main_model

_PACKING = ("attention_mask", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


@dataclass(frozen=True)
class Stack:
    """A module that carries one sequence through its layers.

    module: its name in the base model. None is the innermost model that holds the token embedding.
    layers: a pattern over the names of its layers, from the stack.
    splits: where the split may begin, the default first: at its `inputs`, or at its `layers`.
    takes: what its tokens are made of. arguments: those that describe them. unread: others, which are passed on.
    limits: for each argument that indexes a table, the config's key for the size of the table.
    memory: the sequence of `encoder_hidden_states`, which its cross-attention reads.
    """

    sequence: str = "text"
    module: str | None = None
    layers: str = "layers.*"
    splits: tuple[Literal["inputs", "layers"], ...] = ("inputs", "layers")
    takes: Literal["text", "image", "audio"] = "text"
    arguments: tuple[str, ...] = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids", *_PACKING)
    unread: tuple[str, ...] = ()
    limits: Mapping[str, str] = field(default_factory=lambda: {"input_ids": "vocab_size"})
    memory: str | None = None


@dataclass(frozen=True)
class Logits:
    """The config's keys for what a language head does to its logits."""

    multiply: str | None = None
    divide: str | None = None
    softcap: str | None = None


@dataclass(frozen=True)
class Family:
    """read: from the config to the sections of a spec. A multimodal family has a `decoder` in its place.

    stacks: in the order in which they run. prefix: what a spec's patterns call the base model.
    heads: which of the runtime's sets of heads it has. balanced: the language head adds the experts' balance loss.
    mixing: the ends of the class names of its modules that look across tokens, and so must see shards.
    patch: which of the runtime's patches its attention needs.

    decoder: the family of `text_config`. open: that config may name another. text_defaults: for the usual one.
    towers: the reader of each tower that is split, by the name of the runtime's code for it.
    text_too: a text model can be loaded from the same config, whose names a spec's patterns then use.
    rotary: where the base model computes multimodal rotary positions, the arguments that only those read.
    blocks: the argument that marks with 1 the runs of tokens that see each other both ways.
    """

    read: Reader | None = None
    stacks: tuple[Stack, ...] = (Stack(),)
    prefix: str = "model"
    heads: str | None = "decoder"
    logits: Logits = Logits()
    balanced: bool = False
    mixing: tuple[str, ...] = ()
    patch: str | None = None
    decoder: str | None = None
    open: bool = False
    text_defaults: Config = field(default_factory=dict)
    towers: Mapping[str, TowerReader] = field(default_factory=dict)
    text_too: bool = False
    rotary: tuple[str, ...] | None = None
    blocks: str | None = None


def read_sections(config: Config, *, all_towers: bool) -> Sections:
    """The sequences, attention and tensors of any model. all_towers: those of a `text_too` family as well."""
    config = main_model(config)
    family = FAMILIES.get(str(config.get("model_type")), Family(open=True))
    if family.read is not None:
        return family.read(config)
    if "state_size" in config and "num_attention_heads" not in config:
        return text.read_without_attention(config)
    # Early Qwen configs keep the decoder's keys at the top.
    own = config.get("text_config") or config
    name = str((family.open and own is not config and own.get("model_type")) or family.decoder)
    own = {**(family.text_defaults if name == family.decoder else {}), **own}
    read = FAMILIES.get(name, Family()).read
    decoder = read if isinstance(read, Decoder) else usual_decoder(own)
    if (module := family.stacks[0].module) and not family.text_too:
        decoder = replace(decoder, modules=decoder.modules and decoder.modules.replace("model.", f"model.{module}.", 1))
    sections = decoder(own)
    for tower in family.towers.values() if all_towers or not family.text_too else ():
        for section, entries in tower(config, own["hidden_size"]).items():
            sections[section] |= entries
    return sections


def _decoder(kv_heads: int | None = None, head_dim: int | None = None, window: int | None = None) -> Decoder:
    """With transformers' defaults for these keys."""
    return Decoder(defaults={"num_key_value_heads": kv_heads, "head_dim": head_dim, "sliding_window": window})


def _windowed(decoder: Decoder, period: int | None = None, key: str = "") -> Decoder:
    """All layers have the config's window, or all but the last of each period."""
    return replace(decoder, layer_type=(lambda *_: WINDOW) if period is None else full_every(period, WINDOW, key))


def _qwen(kv_heads: int, head_dim: int | None = None) -> Decoder:
    defaults = {**_decoder(kv_heads, head_dim, 4096).defaults, "max_window_layers": 28}
    return Decoder(defaults=defaults, layer_type=text.qwen_layer)


def _gated_delta(kv_heads: int) -> Decoder:
    layer_type = full_every(4, MIXER, "full_attention_interval")
    defaults = {**_decoder(kv_heads, 256).defaults, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
    defaults |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4}
    return Decoder(defaults=defaults, layer_type=layer_type)


def _latent(nope: int = 128, value: int = 128) -> Decoder:
    defaults = {"qk_nope_head_dim": nope, "qk_rope_head_dim": 64, "v_head_dim": value, "kv_lora_rank": 512}
    return Decoder(defaults=defaults, sizes=text.sent_latent_sizes)


def _sparse(decoder: Decoder, index_heads: int, top_k: int = 2048) -> Decoder:
    defaults = {**decoder.defaults, "index_topk": top_k, "index_n_heads": index_heads, "index_head_dim": 128}
    return replace(decoder, defaults=defaults, as_mixers=sparse_sizes)


def _multimodal(decoder: str, module: str | None = "language_model") -> Family:
    stack = Stack(
        module=module, splits=("inputs",), arguments=("input_ids", "inputs_embeds", "position_ids", *_PACKING)
    )
    return Family(stacks=(stack,), heads="multimodal", decoder=decoder)


_SOFTCAP = Logits(softcap="final_logit_softcapping")
_GEMMA3 = replace(_windowed(_decoder(4, 256, 4096), 6, "sliding_window_pattern"), adjusted=text.gemma3_two_sided)
_GEMMA4 = replace(_decoder(4, 256, 512), adjusted=text.gemma4_layers, of_full_layers=text.gemma4_full_layers)
_LLAMA4 = Decoder(defaults={**_decoder(8, 128).defaults, "attention_chunk_size": 8192}, layer_type=text.llama4_layer)
_QWEN3_MOE = replace(_decoder(4, window=4096), layer_type=lambda c, _: WINDOW if c.get("use_sliding_window") else "")
_NEMOTRON = replace(_decoder(8, 128), modules="model.layers.*.mixer", shares_names=True, adjusted=text.nemotron_layers)
_COMPRESSED = replace(_sparse(_decoder(1, 512, 128), 64, top_k=512), as_mixers=compressed_sizes)
_GPT2 = Decoder(
    "transformer.h.*.attn",
    names={"num_attention_heads": "n_head", "hidden_size": "n_embd", "num_hidden_layers": "n_layer"},
)
_GPT2_LIMITS = {"input_ids": "vocab_size", "token_type_ids": "vocab_size", "position_ids": "n_positions"}
_BERT_LIMITS = _GPT2_LIMITS | {"token_type_ids": "type_vocab_size", "position_ids": "max_position_embeddings"}
_VIT = Stack(
    "vision",
    "",
    splits=("layers",),
    takes="image",
    arguments=("pixel_values", "attention_mask"),
    unread=("bool_masked_pos", "interpolate_pos_encoding"),
)
_T5_ENCODER = Stack("encoder", "encoder", "block.*", ("inputs",), arguments=("input_ids", "inputs_embeds", *_PACKING))
_T5_DECODER = replace(
    _T5_ENCODER,
    sequence="text",
    module="decoder",
    arguments=("input_ids", "inputs_embeds", "attention_mask", "encoder_attention_mask"),
    memory="encoder",
)
_WHISPER_ENCODER = Stack(
    "audio", "encoder", splits=("layers",), takes="audio", arguments=("input_features",), unread=("attention_mask",)
)
_WHISPER_DECODER = Stack(
    "text",
    "decoder",
    splits=("layers",),
    arguments=("input_ids", "inputs_embeds", "attention_mask", "position_ids"),
    limits={"input_ids": "vocab_size", "position_ids": "max_target_positions"},
    memory="audio",
)

_7B = {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096}
_TOKEN_TYPES = ("mm_token_type_ids",)
_WINDOWED = towers.read_qwen_vision(
    depth=32, hidden_size=3584, patch_size=14, window_size=112, fullatt_block_indexes=(7, 15, 23, 31)
)
_DEEPSTACK = {"patches": towers.read_qwen_vision(depth=27, hidden_size=1152, deepstack_visual_indexes=(8, 16, 24))}
_QWEN3_5 = replace(
    _multimodal("qwen3_5_text"),
    towers={"patches": towers.read_qwen_vision(depth=27, hidden_size=1152)},
    rotary=_TOKEN_TYPES,
    text_too=True,
)
_IDEFICS3 = replace(
    _multimodal("llama", "text_model"), towers={"idefics3": towers.read_idefics3}, open=True, text_defaults=_7B
)

FAMILIES: dict[str, Family] = {
    **dict.fromkeys(("llama", "olmo", "olmo2", "phi"), Family(Decoder())),
    **dict.fromkeys(("glm", "glm4"), Family(_decoder(2, 128))),
    **dict.fromkeys(("qwen2", "qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text"), Family(_qwen(32))),
    **dict.fromkeys(("qwen3", "qwen3_vl_text"), Family(_qwen(32, 128))),
    **dict.fromkeys(("qwen3_moe", "qwen3_vl_moe_text"), Family(_QWEN3_MOE, balanced=True)),
    **dict.fromkeys(("qwen3_next", "qwen3_5_moe_text"), Family(_gated_delta(2), balanced=True)),
    **dict.fromkeys(("deepseek_v3", "kimi_k2"), Family(_latent())),
    "deepseek_v32": Family(_sparse(_latent(), 64), mixing=("Attention", "Indexer")),
    "glm_moe_dsa": Family(_sparse(_latent(192, 256), 32), mixing=("Attention", "Indexer")),
    "deepseek_v4": Family(
        _COMPRESSED, balanced=True, mixing=("Attention", "Compressor", "Indexer"), patch="compression"
    ),
    "glm4_moe": Family(_decoder(8)),
    "qwen3_5_text": Family(_gated_delta(4)),
    "mistral": Family(_windowed(_decoder(8, window=4096))),
    "ministral3": Family(_windowed(_decoder(8, 128))),
    "mixtral": Family(_windowed(_decoder(8)), balanced=True),
    "minimax_m2": Family(_decoder(8, 128), balanced=True),
    "phi3": Family(_windowed(Decoder())),
    "olmo3": Family(_windowed(_decoder(window=4096), 4)),
    "olmoe": Family(Decoder(), balanced=True),
    "granite": Family(Decoder(), logits=Logits(divide="logits_scaling")),
    "granitemoe": Family(Decoder(), logits=Logits(divide="logits_scaling"), balanced=True),
    "cohere": Family(Decoder(), logits=Logits(multiply="logit_scale")),
    "cohere2": Family(
        _windowed(_decoder(window=4096), 4, "sliding_window_pattern"), logits=Logits(multiply="logit_scale")
    ),
    "smollm3": Family(replace(_decoder(4), layer_type=text.smollm3_layer)),
    "gemma": Family(_decoder(16, 256)),
    "gemma2": Family(_windowed(_decoder(4, 256, 4096), 2), logits=_SOFTCAP),
    "gemma3_text": Family(_GEMMA3, logits=_SOFTCAP),
    "gemma4_text": Family(_GEMMA4, logits=_SOFTCAP),
    "gpt_oss": Family(_windowed(_decoder(8, 64, 128), 2), balanced=True),
    "llama4_text": Family(_LLAMA4, patch="temperature"),
    "nemotron_h": Family(_NEMOTRON),
    "lfm2": Family(Decoder(defaults={"num_key_value_heads": 8, "conv_L_cache": 3}, layer_type=text.lfm2_layer)),
    "gpt2": Family(_GPT2, (Stack(layers="h.*", splits=("inputs",), limits=_GPT2_LIMITS),), "transformer"),
    "bert": Family(text.read_bert, (Stack(layers="encoder.layer.*", limits=_BERT_LIMITS),), "bert", "bert"),
    "modernbert": Family(
        Decoder("model.layers.*.attn", adjusted=text.modernbert_layers, name="encoder"), heads="modernbert"
    ),
    "vit": Family(text.read_vit, (_VIT,), "vit", "vit"),
    "t5": Family(text.read_t5, (_T5_ENCODER, _T5_DECODER), "", "t5", patch="bucket_bias"),
    "whisper": Family(text.read_whisper, (_WHISPER_ENCODER, _WHISPER_DECODER), heads="whisper"),
    "qwen2_vl": replace(
        _multimodal("qwen2"), towers={"patches": towers.read_qwen_vision(depth=32, embed_dim=1280)}, rotary=_TOKEN_TYPES
    ),
    "qwen2_5_vl": replace(
        _multimodal("qwen2"), towers={"patches": _WINDOWED}, rotary=(*_TOKEN_TYPES, "second_per_grid_ts")
    ),
    "qwen3_vl": replace(_multimodal("qwen3"), towers=_DEEPSTACK, rotary=_TOKEN_TYPES),
    "qwen3_vl_moe": replace(_multimodal("qwen3_moe"), towers=_DEEPSTACK, rotary=_TOKEN_TYPES, balanced=True),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": replace(_QWEN3_5, decoder="qwen3_5_moe_text", balanced=True),
    "llava": replace(_multimodal("llama"), towers={"llava": towers.read_llava}, open=True, text_defaults=_7B),
    "gemma3": replace(
        _multimodal("gemma3_text"),
        towers={"gemma3": towers.read_gemma3},
        text_defaults={"num_hidden_layers": 26, "num_attention_heads": 8, "hidden_size": 2304},
        blocks="token_type_ids",
    ),
    "gemma4": replace(_multimodal("gemma4_text"), logits=_SOFTCAP, text_too=True),
    "llama4": replace(_multimodal("llama4_text", None), text_too=True),
    "mistral3": replace(_multimodal("mistral"), open=True),
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3,
    "qwen2_audio": replace(
        _multimodal("qwen2"),
        heads="qwen2_audio",
        towers={"clips": towers.read_qwen_audio()},
        open=True,
        text_defaults=_7B,
    ),
    "qwen2_5_omni_thinker": replace(
        _multimodal("qwen2"),
        towers={"patches": _WINDOWED, "chunks": towers.read_qwen_audio(n_window=100)},
        rotary=("use_audio_in_video", "video_second_per_grid"),
    ),
}
