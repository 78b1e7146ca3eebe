"""Whatever is patched, before or after `apply`, a model gives one device's gradients or is refused."""

import random
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.loss import loss_utils
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import runtime
from runtime.wrapper.forward import Wrapper
from tests.support.families import plan_of
from tests.support.models import assert_close, assert_same_gradients, tiny, token_ids
from tests.support.sweeps import slow

IDS = token_ids(2, 37)
FAMILIES = ("llama", "mixtral", "gemma2", "qwen3_5_text")


def mixed(value):
    """Each token gets some of its neighbour, wherever the tokens lie."""
    if isinstance(value, tuple):
        return (mixed(value[0]), *value[1:])
    dims = [dim for dim, size in enumerate(getattr(value, "shape", ())) if size in (37, 2 * 37)]
    return value + 0.5 * value.roll(1, dims[0]) if dims and value.is_floating_point() else value


def mixing(function):
    return lambda *args, **kwargs: mixed(function(*args, **kwargs))


def inner_module(model, draw):
    modules = [
        m for m in model.modules() if type(m).forward is not nn.Module.forward and not hasattr(m, "config_class")
    ]
    return draw.choice([m for m in modules if "Rotary" not in type(m).__name__])


# Each takes both models, and yields the context managers that change them alike.
def method_of_a_class(models, draw):
    cls = type(inner_module(models[0], draw))
    yield patch.object(cls, "forward", mixing(cls.forward))


def method_of_an_instance(models, draw):
    seed = draw.random()
    for module in (inner_module(model, random.Random(seed)) for model in models):
        yield patch.dict(vars(module), forward=mixing(module.forward))


def function_of_the_modeling_file(models, draw):
    file, name = (
        __import__(type(models[0]).__module__, fromlist=["_"]),
        draw.choice(["apply_rotary_pos_emb", "rotate_half"]),
    )
    yield patch.object(file, name, mixing(getattr(file, name)))


def function_of_torch(models, draw):
    name = draw.choice(["linear", "silu", "embedding"])
    yield patch.object(F, name, mixing(getattr(F, name)))


def another_function_of_torch_as_activation(models, draw):
    for model in models:
        mlp = model.model.layers[1].mlp
        yield patch.dict(vars(getattr(mlp, "experts", mlp)), act_fn=partial(F.softmax, dim=-2))


def attention_function(models, draw):
    file = __import__(type(models[0]).__module__, fromlist=["_"])
    yield patch.object(file, "eager_attention_forward", mixing(file.eager_attention_forward))


def experts_function(models, draw):
    def own(module, *args, **kwargs):
        return mixed(type(module).forward.__wrapped__(module, *args, **kwargs))

    yield patch.dict(ALL_EXPERTS_FUNCTIONS._global_mapping, batched_mm=own)
    for model in models:
        yield patch.dict(vars(model.config), _experts_implementation_internal="batched_mm")


def loss(models, draw):
    def squared(*args, stock=loss_utils.fixed_cross_entropy, **kwargs):
        return stock(*args, **kwargs).square()

    kind = draw.choice(["type", "entry", "function", "property"])
    if kind == "type":
        yield from (patch.object(model, "loss_type", "ForMaskedLM") for model in models)
    elif kind == "entry":
        yield patch.dict(loss_utils.LOSS_MAPPING, ForCausalLM=loss_utils.ForMaskedLMLoss)
    elif kind == "function":
        yield patch.object(loss_utils, "fixed_cross_entropy", squared)
    else:
        own = property(lambda model: lambda logits, labels, **_: logits.square().mean())
        yield patch.object(type(models[0]), "loss_function", own, create=True)


def hook(models, draw):
    seed = draw.random()
    for model in models:
        yield inner_module(model, random.Random(seed)).register_forward_hook(lambda module, args, out: mixed(out))


def global_hook(models, draw):
    cls = type(inner_module(models[0], draw))
    yield nn.modules.module.register_module_forward_hook(lambda m, args, out: mixed(out) if type(m) is cls else None)


def computed_weight(models, draw):
    """Its leaf is no parameter of the model."""
    seed, as_attribute = draw.random(), draw.random() < 0.5
    for model in models:
        linear = random.Random(seed).choice([m for m in model.model.modules() if type(m) is nn.Linear])
        model.outside = [linear.weight.detach().clone().requires_grad_()]
        table = vars(linear) if as_attribute else linear._parameters
        del linear._parameters["weight"]
        yield patch.dict(table, weight=model.outside[0] * 1.5)


PLACES = (
    *(method_of_a_class, method_of_an_instance, function_of_the_modeling_file, function_of_torch),
    *(another_function_of_torch_as_activation, attention_function, experts_function),
    *(loss, hook, global_hook, computed_weight),
)


def patched_step(place, seed):
    """Whether the model was refused."""
    draw = random.Random(seed)
    family, when = "mixtral" if place is experts_function else draw.choice(FAMILIES), seed % 3
    model, reference = models = tiny(family), tiny(family)
    if when > 0:
        runtime.apply(plan_of(), model)
    if when > 1:
        model(input_ids=IDS, labels=IDS)
    with ExitStack() as stack:
        for change in place(models, draw):
            stack.enter_context(change)
        try:
            ours = (model if when else runtime.apply(plan_of(), model))(input_ids=IDS, labels=IDS).loss
        except ValueError as error:
            if "not transformers' own code" not in str(error):
                raise
            return True
        theirs = reference(input_ids=IDS, labels=IDS, use_cache=False).loss
        for each in (ours, theirs):
            each.backward()
    assert_close(ours, theirs)
    assert_same_gradients(model, reference)
    for got, want in zip(*(getattr(each, "outside", ()) for each in models), strict=True):
        assert_close(got.grad, want.grad)
    return False


# The first six seeds draw each family, each moment, each kind of loss and each function.
@pytest.mark.parametrize(
    "seeds", [range(3), pytest.param(range(3, 6), marks=pytest.mark.sweep), slow(range(6, 12))], ids=str
)
@pytest.mark.parametrize("place", PLACES)
def test_a_patch_has_its_one_device_meaning_or_is_refused(ranks, place, seeds):
    for seed in seeds:
        assert ranks(2).run(patched_step, place, seed) == [place is attention_function] * 2, seed


def with_a_sigmoid():
    def sigmoid(module, q, k, v, mask, **options):
        return ((q @ k.repeat_interleave(2, 1).mT).sigmoid().tril() @ v.repeat_interleave(2, 1)).transpose(1, 2), None

    with patch.dict(ALL_ATTENTION_FUNCTIONS._global_mapping):
        transformers.AttentionInterface.register("sigmoid", sigmoid)
        (model := tiny()).set_attn_implementation("sigmoid")
        with pytest.raises(ValueError, match="'sigmoid', for which sigmoid is not transformers' own"):
            runtime.apply(plan_of(), model)(input_ids=IDS)


def test_a_registered_attention_function_is_refused_by_name(ranks):
    ranks(2).run(with_a_sigmoid)


def hooked_before_a_refused_forward():
    model, seen = runtime.apply(plan_of(), tiny()), []
    model(input_ids=IDS)
    model.model.layers[1].register_forward_hook(lambda module, args, out: seen.append(args[0].shape[1]))
    own_mask = patch.dict(ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, eager=lambda **options: None)
    with own_mask, pytest.raises(ValueError, match="not transformers' own"):
        model(input_ids=IDS)
    model(input_ids=IDS)
    return seen


def test_a_hook_sees_whole_tensors_after_a_forward_was_refused(ranks):
    assert ranks(2).run(hooked_before_a_refused_forward) == [[37]] * 2


def regions_around_a_patch():
    model, found = runtime.apply(plan_of(), tiny()), []
    for change in (ExitStack(), next(function_of_the_modeling_file([model], random.Random(0))), ExitStack()):
        with change:
            model(input_ids=IDS, labels=IDS)
        found.append(model.model.layers[0] in Wrapper.within(model)[0].state.modes.regions)
    return found


def test_the_fast_path_returns_when_the_patch_is_gone(ranks):
    assert ranks(2).run(regions_around_a_patch) == [[True, False, True]] * 2


def differentiated_twice():
    model = runtime.apply(plan_of(), tiny())
    x = model.model.embed_tokens(IDS).detach()
    with pytest.raises(RuntimeError, match="cannot be differentiated twice"):
        torch.autograd.functional.vhp(lambda x: model(inputs_embeds=x, labels=IDS).loss, x, x)


def test_a_second_derivative_is_refused(ranks):
    ranks(2).run(differentiated_twice)


def hooked_under_sharding(before):
    model, plan = tiny(), plan_of(topology={"weights": "sharded"})
    with pytest.raises(ValueError, match="has a hook, which would never run"):  # noqa: PT012
        if not before:
            runtime.apply(plan, model)
        model.model.norm.weight.register_hook(torch.zeros_like)
        (runtime.apply(plan, model) if before else model)(input_ids=IDS, labels=IDS)


@pytest.mark.parametrize("before", [True, False])
def test_a_hook_on_a_sharded_parameter_is_refused(ranks, before):
    ranks(2).run(hooked_under_sharding, before)


def cut_by_transformers(folder):
    if dist.get_rank() == 0:
        tiny(vocab_size=62).save_pretrained(folder)
    dist.barrier()
    with patch.dict("os.environ", LOCAL_RANK=str(dist.get_rank()), RANK=str(dist.get_rank()), WORLD_SIZE="2"):
        config = transformers.distributed.DistributedConfig(tp_size=2)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)
    with pytest.raises(ValueError, match="is cut over ranks of one CP group"):
        runtime.apply(plan_of(), model)


def test_transformers_own_tensor_parallelism_over_the_same_ranks_is_refused(ranks, tmp_path):
    ranks(2).run(cut_by_transformers, tmp_path)
