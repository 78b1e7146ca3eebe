"""DeepStack's features mix no tokens, also where the tower is not split."""

import torch
import transformers

import runtime
from tests.support.families import noise, plan_of
from tests.support.models import SIZES, assert_close, assert_same_gradients, token_ids

IMAGE = 60


def thinker():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text = SIZES | {"rope_parameters": rope, "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
    vision |= {"out_hidden_size": 32, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    audio = {"encoder_layers": 1, "d_model": 16, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
    audio |= {"output_dim": 32, "downsample_hidden_size": 4}
    config = transformers.Qwen3OmniMoeThinkerConfig(
        text_config=text, vision_config=vision, audio_config=audio, image_token_id=IMAGE, initializer_range=0.2
    )
    torch.manual_seed(0)
    return transformers.Qwen3OmniMoeThinkerForConditionalGeneration._from_config(config).train()


def sample(length, seed):
    ids = token_ids(1, length, seed).clamp(max=IMAGE - 1)
    ids[0, 3:7] = IMAGE
    return {
        "input_ids": ids,
        "position_ids": torch.arange(length).expand(4, 1, -1),
        "pixel_values": noise(16, 24, seed=seed),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
    }


def two_samples_in_a_row():
    model, reference, samples = runtime.apply(plan_of(), thinker()), thinker(), [sample(11, 0), sample(14, 1)]
    row = {name: torch.cat([each[name] for each in samples], -1 if "ids" in name else 0) for name in samples[0]}
    ours = model(**row, use_cache=False).logits
    theirs = torch.cat([reference(**each, use_cache=False).logits for each in samples], 1)
    assert_close(ours, theirs)
    for logits in (ours, theirs):
        logits.square().mean().backward()
    assert_same_gradients(model, reference)


def test_packed_samples_of_qwen3_omni_equal_each_one_alone(ranks):
    ranks(2).run(two_samples_in_a_row)
