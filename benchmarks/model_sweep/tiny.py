"""Build any transformers model at a tiny size, with windows, chunks and logit scales that change its result."""

import copy
import dataclasses
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from runtime.adapters.hf.internals import Config

TASKS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "image-text": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
_MAX_PARAMETERS, _MAX_LAYERS = 10_000_000, 4
_DEPTH = "num_hidden_layers|n_layers?|num_layers|num_blocks"

# The first pattern that fits the whole name of a config's positive number gives its tiny value.
_NUMBERS = {
    r".*(dropout|pdrop|layerdrop|jitter|drop_path|drop_rate).*": 0,
    r"(pad|bos|eos|decoder_start)_token_id": 1,
    r"make_.*_divisible_by|hidden_size_per_layer_input|query_pre_attn_scalar": 8,
    r".*vocab(_size.*)?": 128,
    r".*(max_position_embeddings|_positions|max_seq_len|context_length|model_max_length)|n_ctx|mamba_d_ssm": 64,
    r"(moe|shared).*intermediate_size|expert_ffn_hidden_size|router_hidden_size|.*_lora_rank|block_multiple_of": 16,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_inner|dff|dim_ff|feed_forward_size|hidden_dim": 48,
    r"(index|indexer|global|qk|mamba)_head_?dim|mamba_d_head|prompt_mid_dim|rel_extent": 16,
    r"(.*_)?hidden_size(_global)?|d_model|dim|n_embd|(.*_)?emb(ed|edding)?_(dim|size)|word_embed_proj_dim": 32,
    r"lru_width": 32,
    r".*head_dim|d_head|dim_head|kv_channels|attention_head_size|.*state_size|mamba_d_state|.*chunk_size": 8,
    r"index_topk|indexer_budget|(laurel|adapter|gated_norm|loop_gate)_rank|hc_lowrank": 8,
    r"keep_window_size|local_attention": 8,
    r"(sliding|attention)_window(_size)?|window_size": 7,
    r".*key_value_heads|kv_n_heads|linear_num_key_heads|n_mamba_heads|heads_per_ngram|split_ngram_parts": 2,
    r"num_experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts|zero_expert_num|o_groups|index_topk_blocks": 2,
    r"(num_)?(en|de)coder_layers|depth|max_window_layers|hc_sinkhorn_iters": 2,
    r"(.*_)?(n|num|attention|value|kv)_heads?|(.*_)?(num|local|routed)_experts": 4,
    r"rotary_dim|mamba_dt_rank|time_step_rank|.*floor(_scale)?|index_block_size|d_rel|prompt_length": 4,
    r"(mamba_)?n_groups?|topk_group|num_expert_group|first_k_dense_replace": 1,
    r"logits_scaling|final_logit_softcapping": 3,
}

_FULL, _WINDOW, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": [_WINDOW, _FULL] * 2, "num_kv_shared_layers": 2}
_HYBRID = {"num_hidden_layers": 4, "layers_block_type": [_LINEAR, "hybrid"] * 2}
_INDEXED = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_compress_ratio": 2}
# By the config's type: keys whose defaults are absent, or that must fit each other.
_BY_TYPE = {
    "hunyuan_v1_dense hunyuan_v1_moe ministral": {"head_dim": 8},
    "qwen4_text qwen4_moe_text qwen4_exp_text": _INDEXED | {"indexer_budget": 8, "head_dim": 16},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", _FULL]},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", _FULL], "num_dense_layers": 1},
    "gemma4_text gemma4_unified_text": _SHARED_KEYS | {"global_head_dim": 16, "final_logit_softcapping": 3.0},
    "gemma3n_text": _SHARED_KEYS | {"intermediate_size": 48, "activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0]},
    "deepseek_v2 dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "qwen2_5_vl_vision qwen2_5_omni_vision_encoder": {"window_size": 112},
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 16, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "llama4_vision_model": {"image_size": 8, "patch_size": 2, "vision_output_dim": 32, "intermediate_size": 128}
    | {"projector_input_dim": 32, "projector_output_dim": 32},
    "qwen3_5_vision qwen3_5_moe_vision": {"num_position_embeddings": 16},
    "qwen3_vl_vision qwen3_vl_moe_vision": {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
    "gemma4": {
        "vision_config": {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "patch_size": 2}
        | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 8}
    },
    "paligemma": {"projection_dim": 32},
    "siglip_vision_model": {"image_size": 8, "patch_size": 2},
    "gemma3": {"mm_tokens_per_image": 4},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": [_LINEAR, _FULL]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "llama4_text": {"moe_layers": [1, 3]},
    "longformer": {"attention_window": 8},
    "esm": {"vocab_size": 128, "pad_token_id": 1},
    "chameleon emu3": {"vocabulary_map": {"<image>": 100, "<|extra_200|>": 101}},
    "hunyuan_vl_text": {"head_dim": 8},
    "mega": {"use_cache": False},
    "mamba2": {"num_heads": 8},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "nemotron": {"num_key_value_heads": 2},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID | {"attention_hidden_size": 64, "attention_head_dim": 16},
    "zamba2": _HYBRID | {"num_key_value_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_model(model_type, task="causal", **changes):
    """In float64, where the order of a sum does not show. changes: for the config of its text."""
    name = TASKS[task][model_type]
    cls = getattr(transformers, name if isinstance(name, str) else name[0])
    config = cls.config_class(**_tiny_keys(cls.config_class(), is_decoder=task == "causal"))
    config.get_text_config().update(changes)
    options = {"attn_implementation": "eager"}
    if hasattr(config, "_experts_implementation"):
        options["experts_implementation"] = "eager"
    with torch.device("meta"):
        size = sum(x.numel() for x in cls._from_config(copy.deepcopy(config), **options).state_dict().values())
    if size > _MAX_PARAMETERS:
        raise MemoryError(f"It still has {size:,} parameters.")
    torch.manual_seed(0)
    model = cls._from_config(config, **options).double().train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        if hasattr(module, "mrope_section") and hasattr(module, "inv_freq"):
            pairs = len(module.inv_freq)
            module.mrope_section = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    # Large weights make attention sharp, and noise leaves no gate at 0.
    for x in (x.detach() for x in model.parameters() if x.is_floating_point()):
        x.copy_(torch.randn_like(x) * max(x.shape[-1], 4) ** -0.5 if x.ndim > 1 else x + 0.1 * torch.randn_like(x))
    return model


def _key_names(config):
    if dataclasses.is_dataclass(config):
        return [field.name for field in dataclasses.fields(config)]
    return [*inspect.signature(type(config)).parameters, "pad_token_id", "bos_token_id", "eos_token_id", "is_decoder"]


def _tiny_keys(default, *, is_decoder):
    names = _key_names(default)
    given = {name: vars(default)[name] for name in names if name in vars(default)}
    depth = next((size for name, size in given.items() if re.fullmatch(_DEPTH, name) and isinstance(size, int)), 0)
    by_layer = {n: x for n, x in given.items() if isinstance(x, list | tuple) and len(x) == depth > _MAX_LAYERS}
    # Keep the last layer, and the first of each kind.
    first_of_kind = {repr([x[layer] for x in by_layer.values()]): layer for layer in reversed(range(depth))}
    layers = [*dict.fromkeys([depth - 1, *sorted(first_of_kind.values()), *range(depth)])]
    layers = sorted(layers[:_MAX_LAYERS]) if by_layer else range(2)
    keys = {name: [x[layer] for layer in layers] for name, x in by_layer.items()}
    for index, (name, value) in enumerate(given.items()):
        size = next((size for pattern, size in _NUMBERS.items() if re.fullmatch(pattern, name)), None)
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if isinstance(value, Config):
            keys[name] = _tiny_keys(value, is_decoder=is_decoder)
            keys[name] |= {"model_type": value.model_type} if value.model_type else {}
        elif is_number and re.fullmatch(_DEPTH, name):
            keys[name] = len(layers)
        elif is_number and value > 0 and size is not None:
            keys[name] = type(value)(size)
        elif re.search("token_(id|index)$", name) and value is not None and not (is_number and value < 4):
            keys[name] = 100 + index % 28
    switches = {
        "is_decoder": is_decoder,
        "use_mamba_kernels": False,
        "output_router_logits": False,
        "logit_scale": 0.25,
    }
    keys |= {name: value for name, value in switches.items() if given.get(name) is not None}
    keys |= {"num_key_value_heads": 4} if {"kv_lora_rank", "num_key_value_heads"} <= keys.keys() else {}
    for types, changes in _BY_TYPE.items():
        keys |= copy.deepcopy(changes) if default.model_type in types.split() else {}
    return keys
