"""Tiny transformers models, and their one-process results. Nothing here uses seqplan."""

import torch
import torch.nn.functional as F
import transformers
from torch.distributed.tensor import DTensor

VOCABULARY = 61
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GPT2_SIZES = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128}
GPT2_SIZES |= {key: SIZES[key] for key in ("vocab_size", "bos_token_id", "eos_token_id")}
GPT2_SIZES |= dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)

_ENCODER = {key: SIZES[key] for key in ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")}
_ENCODER |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_GEMMA = SIZES | {"sliding_window": 4, "query_pre_attn_scalar": 5}
_EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5, "experts_implementation": "eager"}
_DELTA = SIZES | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_DELTA |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_DELTA_EXPERTS = (
    _DELTA | _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
)
_SEQ2SEQ = {"vocab_size": VOCABULARY, "d_model": 32, "pad_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 1}
_LATENT = (
    {key: size for key, size in SIZES.items() if key != "head_dim"}
    | {"num_key_value_heads": 4, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16, "q_lora_rank": 12}
    | {"kv_lora_rank": 12, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    | {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "experts_implementation": "eager"}
)
_SPARSE = {"index_topk": 6, "index_n_heads": 3, "index_head_dim": 16}
_COMPRESSED = {key: SIZES[key] for key in ("vocab_size", "hidden_size", "num_attention_heads")} | _EXPERTS | _SPARSE
_COMPRESSED |= {"head_dim": 16, "qk_rope_head_dim": 4, "q_lora_rank": 12, "o_groups": 2, "o_lora_rank": 8}
_COMPRESSED |= {"n_routed_experts": 4, "moe_intermediate_size": 16, "hc_mult": 2, "hc_sinkhorn_iters": 2}
_COMPRESSED |= {"num_hidden_layers": 3, "compress_ratios": [4, 128, 0], "num_hash_layers": 1, "sliding_window": 4}
_COMPRESSED |= {"compress_rate_csa": 3, "compress_rate_hca": 7, "index_topk": 3}
_MAMBA = {key: SIZES[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers")} | {"state_size": 4}
_MAMBA2 = {key: size for key, size in SIZES.items() if key != "head_dim"} | {"mamba_chunk_size": 8}
_MAMBA2 |= {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 4}
FAMILY_SIZES = {
    "gpt2": GPT2_SIZES,
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 1.5},
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 2},
    "gpt_oss": SIZES | _EXPERTS | {"sliding_window": 4, "num_local_experts": 4, "max_position_embeddings": 131072},
    "mixtral": SIZES | _EXPERTS | {"num_local_experts": 4},
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT | _SPARSE,
    "glm_moe_dsa": _LATENT | _SPARSE | {"indexer_types": ["full", "shared"]},
    "deepseek_v4": _COMPRESSED,
    "olmo_hybrid": _DELTA,
    "kimi_linear": _LATENT
    | {"layer_types": _DELTA["layer_types"], "linear_head_dim": 8, "linear_num_heads": 2, "num_local_experts": 4}
    | {"q_lora_rank": None, "mlp_layer_types": ["dense", "dense"]},
    "lfm2_moe": SIZES | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 2},
    "nemotron_h": SIZES
    | {"layers_block_type": ["mamba", "attention"], "mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2}
    | {"ssm_state_size": 4, "chunk_size": 8},
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 64},
    "granitemoehybrid": _MAMBA2
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 48},
    "bamba": _MAMBA2 | {"attn_layer_indices": [1]},
    "mamba2": _MAMBA | {"num_heads": 4, "head_dim": 16, "n_groups": 2, "chunk_size": 8},
    "mamba": _MAMBA,
    "falcon_mamba": _MAMBA,
    "jamba": SIZES | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4},
    "qwen3_next": _DELTA_EXPERTS,
    "qwen3_5_moe_text": _DELTA_EXPERTS,
    "qwen3_5_text": _DELTA,
    "lfm2": SIZES | {"full_attn_idxs": [1], "block_auto_adjust_ff_dim": False},
    "bert": _ENCODER | {"vocab_size": VOCABULARY, "max_position_embeddings": 64},
    "vit": _ENCODER | {"image_size": [8, 10], "patch_size": 2},
    "t5": _SEQ2SEQ
    | {"d_kv": 6, "d_ff": 48, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}
    | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12},
    "whisper": _SEQ2SEQ
    | {"num_mel_bins": 5, "max_source_positions": 19, "max_target_positions": 32, "init_std": 0.2, "bos_token_id": 1}
    | {"encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 48, "begin_suppress_tokens": None}
    | {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 48},
}


def tiny(family="llama", seed=0, auto=transformers.AutoModelForCausalLM, **changes):
    """The weights are large enough for attention to be sharp, which a wrong mask cannot hide behind."""
    sizes = FAMILY_SIZES.get(family, SIZES)
    config = transformers.AutoConfig.for_model(family, **sizes | {"initializer_range": 0.2} | changes)
    torch.manual_seed(seed)
    auto = getattr(transformers, auto) if isinstance(auto, str) else auto
    build = auto.from_config if hasattr(auto, "from_config") else auto._from_config
    model = build(config, attn_implementation="eager").train()
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data = torch.tensor([-2.0, 0.0, 1.0, 3.0])
        if name.endswith("relative_attention_bias.weight"):
            parameter.data *= 8
        if name.endswith(("compressor.position_bias", "indexer.position_bias")):
            parameter.data.normal_()
        if name.endswith("A_log"):
            # A slow decay, so that a recurrent state which is lost or carried over shows.
            parameter.data.fill_(-3.0)
    for name, buffer in model.named_buffers():
        if name.endswith("tid2eid"):
            buffer.copy_(torch.rand(len(buffer), 4).argsort()[:, :2])
    return model


def token_ids(rows, length, seed=0):
    return torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))


def restarting_positions(rows):
    return torch.stack([torch.cat([torch.arange(size) for size in row]) for row in rows])


def document_losses(model, ids, rows, labels=None):
    """The losses of each document's targets, with the document run alone."""
    labels = ids if labels is None else labels
    losses = []
    for row, documents in enumerate(rows):
        for tokens, wanted in zip(ids[row].split(documents), labels[row].split(documents), strict=True):
            logits = model(input_ids=tokens[None]).logits[0]
            losses.append(F.cross_entropy(logits[:-1], wanted[1:], reduction="none")[wanted[1:] != -100])
    return losses


def assert_close(got, want, tolerance=1e-4):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance * min(1, float(want.detach().abs().max())))


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def assert_same_gradients(model, reference, tolerance=1e-4):
    """Every gradient is within the tolerance, relative to its largest entry, and absent where one process has none."""
    theirs = dict(reference.named_parameters())
    assert [name for name, _ in model.named_parameters()] == list(theirs)
    largest = max(float(p.grad.abs().max()) for p in theirs.values() if p.grad is not None)
    assert largest > 0
    for name, parameter in model.named_parameters():
        want = theirs[name].grad
        assert (parameter.grad is None) == (want is None), name
        if want is not None:
            # A gradient that is 0 in exact arithmetic, as a key bias has, holds only rounding errors.
            scale = min(max(float(want.abs().max()), 0.01 * largest), 1)
            assert float((whole(parameter.grad) - want).abs().max()) <= tolerance * scale, name
