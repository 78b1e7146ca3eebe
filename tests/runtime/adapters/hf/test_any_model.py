"""Each family's layers are regions that compute what shards do, and a model without a family is right too."""

import copy
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers

import runtime
from benchmarks.model_sweep.compare import BATCHES, TOLERANCE, batch_of, difference, linear_work, step
from benchmarks.model_sweep.tiny import TASKS, tiny_model
from planner.backend import FAMILIES
from runtime.adapters.hf.internals import is_as_described
from runtime.adapters.hf.mixers import SPLIT_FILES, has_split_form, is_mixer
from runtime.wrapper.deferred import Deferred
from runtime.wrapper.forward import Wrapper
from tests.support.families import noise, own_rows, plan_of
from tests.support.models import assert_close, token_ids

# The other families have tests of their own, with their heads and towers.
LANGUAGE_FAMILIES = [name for name in FAMILIES if name in TASKS["causal"] and not FAMILIES[name].decoder]
LANGUAGE_FAMILIES = [*(name for name in LANGUAGE_FAMILIES if name not in ("bert", "whisper")), "modernbert"]
LANGUAGE_FAMILIES = list(filter(is_as_described, LANGUAGE_FAMILIES))
IN_THE_DEFAULT_RUN = ("qwen3_moe", "llama4_text", "gemma4_text", "granite", "modernbert", "deepseek_v32")


def assert_same_steps(model, reference, *, shifts=True, kinds=BATCHES):
    for kind in kinds:
        batch, weighted = batch_of(kind, shifts=shifts)
        assert difference(step(model, [(1, batch)]), step(reference, weighted)) < TOLERANCE, kind


def has_float64_experts(model):
    """transformers 4 adds up the experts of DeepSeek-V3 and GLM in float32 alone."""
    return not any(hasattr(type(module), "moe") for module in model.modules())


def family_steps(name):
    task = "masked" if name == "modernbert" else "causal"
    reference = tiny_model(name, task, **{"gemma4_text": {"num_kv_shared_layers": 0}}.get(name, {}))
    # In float64 their own attention gives nan on padded rows.
    reference = reference.float() if FAMILIES[name].mixing or not has_float64_experts(reference) else reference
    model = runtime.apply(plan_of(), copy.deepcopy(reference))
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    # A family whose layers are regions builds no mask.
    with patch("transformers.masking_utils.sdpa_mask", wraps=transformers.masking_utils.sdpa_mask) as dense:
        assert isinstance(model(**batch_of("padded")[0]).logits, Deferred)
    assert FAMILIES[name].mixing or not dense.called
    assert_same_steps(model, reference, shifts=task == "causal")
    # In older releases Granite's experts record no logits, and its own loss then fails.
    if (
        FAMILIES[name].balanced
        and reference(**batch_of("plain")[0] | {"labels": None}, output_router_logits=True).router_logits
    ):
        for each in (model, reference):
            each.config.output_router_logits = True
        assert_same_steps(model, reference, kinds=["padded"])
    [wrapper] = Wrapper.within(model)
    layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    # In a layer with a convolution or a recurrence, that module is the region.
    mixers = [module for module in model.modules() if is_mixer(module)]
    mixing = {*mixers, *(m for m in model.modules() if type(m).__name__.endswith(FAMILIES[name].mixing))}
    plain = [layer for layer in layers if mixing.isdisjoint(layer.modules())]
    return [module in wrapper.state.modes.regions for module in (*plain, *filter(has_split_form, mixers))]


@pytest.mark.parametrize(
    "name",
    [name if name in IN_THE_DEFAULT_RUN else pytest.param(name, marks=pytest.mark.sweep) for name in LANGUAGE_FAMILIES],
)
def test_a_familys_layers_are_regions_and_its_chunked_loss_is_the_models_own(ranks, name):
    for regions in ranks(2).run(family_steps, name):
        assert all(regions)
        assert regions or FAMILIES[name].mixing or name in SPLIT_FILES


def step_on_local_inputs(name):
    """Returns whether tokens moved."""
    task = "causal" if name in TASKS["causal"] else "masked"
    reference = tiny_model(name, task, **{"gemma4_text": {"num_kv_shared_layers": 0}}.get(name, {}))
    reference = reference.float() if FAMILIES[name].mixing else reference
    model = runtime.apply(plan_of(inputs="local"), copy.deepcopy(reference))
    asked = {"output_hidden_states": True, "use_cache": False}
    ids = token_ids(1, 3)
    batches = [batch_of("padded")[0] | asked, {"input_ids": ids, "labels": ids} | asked]
    own = batches[dist.get_rank()]
    (_, *found), (_, *expected) = step(model, [(1, own)]), step(reference, [(0.5, each) for each in batches])
    sent, ours, theirs = runtime.stats(model)["bytes_sent"], model(**own), reference(**own)
    assert difference([ours.loss.detach(), *found], [theirs.loss.detach(), *expected]) <= TOLERANCE
    for got, want in zip(ours.hidden_states, theirs.hidden_states, strict=True):
        assert_close(got[0], want[0])
    return sent > 0


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.sweep) for name in LANGUAGE_FAMILIES])
def test_under_local_inputs_a_familys_layers_move_and_give_ddps_numbers(ranks, name):
    assert ranks(2).run(step_on_local_inputs, name) == [not FAMILIES[name].mixing] * 2


def generated(name):
    reference = tiny_model(name).eval()
    model, options = runtime.apply(plan_of(), copy.deepcopy(reference)), {"max_new_tokens": 4, "eos_token_id": None}
    options |= {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    assert_close(*(torch.stack(each.generate(token_ids(1, 14), **options).logits) for each in (model, reference)))


@pytest.mark.parametrize(
    "name",
    [
        "llama4_text",
        "opt",
        *(pytest.param(each, marks=pytest.mark.sweep) for each in ("gemma4_text", "phi3", "cohere2", "mamba")),
    ],
)
def test_generation(ranks, name):
    ranks(2).run(generated, name)


def unknown_steps(name, task):
    reference = tiny_model(name, task)
    model = runtime.apply(plan_of(), copy.deepcopy(reference))
    assert name not in FAMILIES
    assert_same_steps(model, reference, shifts=task != "masked")
    return linear_work(model, batch_of("plain")[0]) / linear_work(reference, batch_of("plain")[0])


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("starcoder2", "causal"),
        ("bloom", "causal"),  # Its attention is written by hand, and it drops position_ids.
        ("roberta", "masked"),
        pytest.param("zaya", "causal", marks=pytest.mark.sweep),  # Convolutions, and a shift of the values.
        pytest.param("falcon", "causal", marks=pytest.mark.sweep),  # It calls torch's attention itself.
        pytest.param("doge", "causal", marks=pytest.mark.sweep),  # It computes with its mask.
        pytest.param("zamba2", "causal", marks=pytest.mark.sweep),  # Recurrences beside attention that no spec names.
        pytest.param("got_ocr2", "image-text", marks=pytest.mark.sweep),  # It holds the decoder of a family.
    ],
)
def test_a_model_without_a_family_is_right_and_split(ranks, name, task):
    assert sum(ranks(2).run(unknown_steps, name, task)) < 1.1


def checkpointed_on_a_mesh(name, task, topology):
    reference, (batch, weighted) = tiny_model(name, task), batch_of("padded")
    model = runtime.apply(plan_of(2, topology=topology), copy.deepcopy(reference))
    model.gradient_checkpointing_enable()
    found = step(model, [(1, batch if "tp" in topology else own_rows(batch, 2))])
    found = [x.full_tensor() if hasattr(x, "full_tensor") else x for x in found]
    assert difference(found, step(reference, weighted)) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "task", "topology"),
    [
        ("starcoder2", "causal", {"weights": "sharded"}),
        ("starcoder2", "causal", {"tp": 2}),
        ("roberta", "masked", {}),
        ("llama", "causal", {"tp": 2}),
    ],
)
def test_checkpointing_under_replicas_fsdp_and_tp(ranks, name, task, topology):
    ranks(4).run(checkpointed_on_a_mesh, name, task, topology)


def pictures(name, config):
    """The arguments for one image, and how many placeholders it takes."""
    vision = config.vision_config
    if name.startswith("qwen"):
        width = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        return {"pixel_values": noise(16, width), "image_grid_thw": torch.tensor([[1, 4, 4]])}, 4
    if name == "gemma4":
        grid = torch.cartesian_prod(torch.arange(6), torch.arange(6))[None]
        return {"pixel_values": noise(1, 36, 3 * vision.patch_size**2), "image_position_ids": grid}, 4
    side = 4 * vision.patch_size
    sizes = {"image_sizes": torch.tensor([[side, side]])} if name == "mistral3" else {}
    return {"pixel_values": noise(1, 3, side, side), **sizes}, 16 if name == "paligemma" else 4


def image_batch(name, config):
    ids, (batch, count) = token_ids(1, 40), pictures(name, config)
    ids[0, 3 : 3 + count] = config.image_token_id
    batch = {key: x.double() if x.is_floating_point() else x for key, x in batch.items()} | {"input_ids": ids}
    is_image = (ids == config.image_token_id).long()
    batch |= {"token_type_ids": 1 - is_image} if name == "paligemma" else {}
    batch |= {"mm_token_type_ids": is_image} if name.startswith(("qwen", "gemma")) else {}
    return batch | {"labels": ids.masked_fill(is_image == 1, -100)}


def image_step(name):
    reference = tiny_model(name, "image-text", **{"gemma4": {"use_bidirectional_attention": "vision"}}.get(name, {}))
    model, batch = runtime.apply(plan_of(), copy.deepcopy(reference)), image_batch(name, reference.config)
    ids, weighted = batch["input_ids"], [(1, batch)]
    assert difference(step(model, weighted), step(reference, weighted)) < TOLERANCE
    assert isinstance(model(**weighted[0][1]).logits, Deferred) == (name in FAMILIES)
    ours, theirs = (linear_work(each, {"input_ids": ids[:, 20:], "use_cache": False}) for each in (model, reference))
    return ours / theirs * dist.get_world_size()


@pytest.mark.parametrize(
    "name",
    [
        "gemma4",
        *(
            pytest.param(n, marks=pytest.mark.sweep)
            for n in ("qwen3_5", "qwen3_5_moe", "qwen3_vl_moe", "llama4", "mistral3", "paligemma")
        ),
    ],
)
def test_the_multimodal_classes_that_people_load(ranks, name):
    assert max(ranks(2).run(image_step, name)) < (1.3 if name.startswith("qwen3_5") else 1.05)
