"""Tiny diffusion transformers, and a batch of any size for each. Nothing here uses seqplan."""

import diffusers
import torch

from tests.support.families import noise

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2}
_JOINT = _HEADS | {"patch_size": 1, "in_channels": 4, "joint_attention_dim": 12}
MODELS = {
    "flux": (
        "FluxTransformer2DModel",
        _JOINT | {"num_single_layers": 1, "pooled_projection_dim": 6, "axes_dims_rope": (2, 2, 4)},
    ),
    "sd3": (
        "SD3Transformer2DModel",
        _JOINT | {"sample_size": 8, "caption_projection_dim": 16, "pooled_projection_dim": 6, "out_channels": 4},
    ),
    "qwen_image": ("QwenImageTransformer2DModel", _JOINT | {"out_channels": 4, "axes_dims_rope": (2, 2, 4)}),
    "wan": (
        "WanTransformer3DModel",
        _HEADS
        | {"attention_head_dim": 12, "patch_size": (1, 1, 1), "in_channels": 4, "out_channels": 4}
        | {"text_dim": 12, "freq_dim": 8, "ffn_dim": 20, "rope_max_seq_len": 16},
    ),
    "cogvideox": (
        "CogVideoXTransformer3DModel",
        _HEADS
        | {"in_channels": 4, "out_channels": 4, "time_embed_dim": 6, "text_embed_dim": 12, "patch_size": 1}
        | {"sample_width": 4, "sample_height": 4, "sample_frames": 5, "max_text_seq_length": 5},
    ),
    "hunyuan_video": (
        "HunyuanVideoTransformer3DModel",
        _HEADS
        | {"in_channels": 4, "out_channels": 4, "num_single_layers": 1, "num_refiner_layers": 1, "patch_size": 1}
        | {"guidance_embeds": False, "text_embed_dim": 12, "pooled_projection_dim": 6, "rope_axes_dim": (2, 2, 4)},
    ),
    "pixart": (
        "PixArtTransformer2DModel",
        _HEADS
        | {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 16, "sample_size": 8, "patch_size": 1}
        | {"caption_channels": 12},
    ),
}
WORDS = 5


def tiny_diffusion(name):
    cls, sizes = MODELS[name]
    torch.manual_seed(0)
    return getattr(diffusers, cls)(**sizes).train()


def diffusion_batch(name, height, width):
    """Two rows. Where the model takes a text mask, the second has 3 of its 5 words."""
    batch = {"encoder_hidden_states": noise(2, WORDS, 12, seed=1), "timestep": torch.tensor([0.3, 0.8])}
    pooled, mask = {"pooled_projections": noise(2, 6)}, torch.arange(WORDS) < torch.tensor([[WORDS], [3]])
    tokens, image, video = noise(2, height * width, 4), noise(2, 4, height, width), noise(2, 4, 2, height, width)
    grid = torch.cartesian_prod(torch.zeros(1), torch.arange(height).float(), torch.arange(width).float())
    return (
        batch
        | {
            "flux": pooled | {"hidden_states": tokens, "img_ids": grid, "txt_ids": torch.zeros(WORDS, 3)},
            "sd3": pooled | {"hidden_states": image},
            "qwen_image": {
                "hidden_states": tokens,
                "encoder_hidden_states_mask": mask,
                "img_shapes": [(1, height, width)] * 2,
            },
            "wan": {"hidden_states": video},
            "cogvideox": {"hidden_states": video.transpose(1, 2)},
            "hunyuan_video": pooled | {"hidden_states": video, "encoder_attention_mask": mask.long()},
            "pixart": {"hidden_states": image, "encoder_attention_mask": mask.long()},
        }[name]
    )
