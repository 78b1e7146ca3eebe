"""Diffusion transformers of diffusers, wrapped with only `topology: {cp: N}`, give the numbers of one process."""

import warnings
from unittest.mock import patch

import diffusers
import peft
import pytest
import torch
import torch.distributed as dist

import runtime
from runtime.sharded_tensor import placement
from tests.support.diffusion import MODELS, WORDS, diffusion_batch, tiny_diffusion
from tests.support.families import noise, plan_of
from tests.support.models import assert_close, assert_same_gradients
from tests.support.spies import computed_pairs


def step(model, reference, batch):
    """The pairs that this rank computed, and the kind of each exchange outside attention."""
    with computed_pairs() as pairs, patch.object(placement, "_all_to_all", wraps=placement._all_to_all) as moves:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ours = model(**batch).sample
        count = sum(pairs)
        (ours - noise(*ours.shape)).square().mean().backward()
    theirs = reference(**batch).sample
    (theirs - noise(*ours.shape)).square().mean().backward()
    assert not [each for each in caught if "gathered" in str(each.message)]
    assert_close(ours, theirs)
    assert_same_gradients(model, reference)
    return count, [call.args[-1] for call in moves.call_args_list]


def two_resolutions(name):
    model, reference = runtime.apply(plan_of(), tiny_diffusion(name)), tiny_diffusion(name)
    first = step(model, reference, diffusion_batch(name, 7, 5))
    model.enable_gradient_checkpointing()
    step(model, reference, diffusion_batch(name, 2, 4))
    return first


@pytest.mark.parametrize(
    "name",
    [name if name in ("flux", "wan", "qwen_image") else pytest.param(name, marks=pytest.mark.sweep) for name in MODELS],
)
def test_training_at_two_resolutions_is_split_and_no_block_moves_its_tokens(ranks, name):
    pairs, moves = zip(*ranks(3).run(two_resolutions, name), strict=True)
    assert 0 < max(pairs) < 0.38 * sum(pairs)
    assert "move" not in moves[0]
    assert len(moves[0]) <= 5


def pipeline_images():
    def generated(transformer):
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        absent = dict.fromkeys(("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
        pipeline = diffusers.FluxPipeline(scheduler=scheduler, transformer=transformer.eval(), **absent)
        pipeline.set_progress_bar_config(disable=True)
        options = {"prompt_embeds": noise(1, WORDS, 12), "pooled_prompt_embeds": noise(1, 6), "output_type": "latent"}
        return lambda seed: (
            pipeline(
                **options, height=80, width=112, num_inference_steps=3, generator=torch.Generator().manual_seed(seed)
            ).images
        )

    ours, theirs = generated(runtime.apply(plan_of(), tiny_diffusion("flux"))), generated(tiny_diffusion("flux"))
    with pytest.raises(ValueError, match="disagree on hidden_states"):
        ours(dist.get_rank())
    with computed_pairs() as pairs:
        assert_close(ours(0), theirs(0))
    return sum(pairs)


def test_a_pipeline_gives_one_devices_latents_and_refuses_other_noise_on_one_rank(ranks):
    assert sum(ranks(3).run(pipeline_images)) == 3 * 3 * 2 * (35 + WORDS) ** 2


def adapted_and_sharded():
    def adapted():
        model = tiny_diffusion("wan")
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_k", "to_out.0"], init_lora_weights=False))
        return model

    model = runtime.apply(plan_of(topology={"weights": "sharded"}), adapted())
    step(model, adapted(), diffusion_batch("wan", 3, 3))


@pytest.mark.sweep
def test_lora_with_sharded_weights(ranks):
    ranks(3).run(adapted_and_sharded)


def test_a_model_without_transformer_blocks_and_a_key_without_effect_are_refused():
    unet = diffusers.UNet2DModel(
        block_out_channels=(32,), down_block_types=["AttnDownBlock2D"], up_block_types=["UpBlock2D"]
    )
    with pytest.raises(ValueError, match="UNet2DModel has no list of transformer blocks"):
        runtime.apply(plan_of(1), unet)
    with pytest.raises(ValueError, match="`loss` has no effect"):
        runtime.apply(plan_of(1, loss={"reduction": "sum"}), tiny_diffusion("wan"))


def offloaded_and_called_again():
    """A pipeline takes accelerate's hooks off and puts them on again after each call."""
    from accelerate import hooks

    model, batch, counts = tiny_diffusion("wan").eval(), diffusion_batch("wan", 4, 6), []
    hooks.add_hook_to_module(model, hooks.CpuOffload("cpu"))
    runtime.apply(plan_of(), model)
    for _ in range(2):
        with torch.no_grad(), computed_pairs() as pairs:
            model(**batch)
        counts.append(sum(pairs))
        hooks.remove_hook_from_module(model)
        hooks.add_hook_to_module(model, hooks.CpuOffload("cpu"))
    return counts


def test_an_offloaded_model_stays_split(ranks):
    assert all(first == second > 0 for first, second in ranks(2).run(offloaded_and_called_again))


def with_every_block_skipped():
    model = runtime.apply(plan_of(), tiny_diffusion("wan").eval())
    for block in model.blocks:
        block.forward = lambda hidden_states, *args: hidden_states
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model(**diffusion_batch("wan", 4, 6))
    return [str(each.message) for each in caught]


def test_a_step_that_a_cache_skips_brings_no_warning(ranks):
    assert ranks(2).run(with_every_block_skipped) == [[], []]
