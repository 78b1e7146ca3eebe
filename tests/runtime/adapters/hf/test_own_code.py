"""A caller's patches, hooks and subclasses mean on a wrapped model what they mean on one device."""

import copy
import logging
import random
import time
import warnings
from types import MethodType
from unittest.mock import patch

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.integrations.neftune import activate_neftune
from transformers.masking_utils import create_causal_mask

import runtime
from tests.support.families import plan_of
from tests.support.models import (
    assert_close,
    assert_same_gradients,
    document_losses,
    restarting_positions,
    tiny,
    token_ids,
)
from tests.support.spies import computed_pairs

LONG = {"max_position_embeddings": 512}


def with_z_loss(original):
    def forward(self, *args, **kwargs):
        output = original(self, *args, **kwargs)
        output.loss = output.loss + 0.1 * output.logits.logsumexp(-1).square().mean()
        return output

    return forward


def smoothed(logits, labels, vocab_size, **_):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.3)


def halved(module, args, output):
    output.last_hidden_state = output.last_hidden_state / 2
    return output


class Before(nn.Module):
    def __init__(self, inner, change):
        super().__init__()
        self.inner, self.change = inner, change

    def forward(self, x):
        return self.inner(self.change(x) if self.training else x)


def over_capacity(x):
    chosen = F.one_hot(x[..., :2].argmax(-1), 2)
    return x * ((chosen.cumsum(1) * chosen).sum(-1) <= x.shape[1] // 3)[..., None]


def before_mlp(change):
    return lambda model: setattr(model.model.layers[0], "mlp", Before(model.model.layers[0].mlp, change))


def wrap_forward(model):
    bound = model.forward
    model.forward = MethodType(with_z_loss(lambda _, *args, **kwargs: bound(*args, **kwargs)), model)


def clamp_gradients(model):
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))


def centre_logits(model):
    model.lm_head.register_forward_hook(lambda _, args, logits: logits - logits.mean(1, keepdim=True))


CHANGES = {
    "forward of the instance": wrap_forward,
    "loss_function": lambda model: setattr(model, "loss_function", smoothed),
    "hook on the base model": lambda model: model.model.register_forward_hook(halved),
    "an expert's capacity": before_mlp(over_capacity),
    "the token 8 back": before_mlp(lambda x: x + F.pad(x, (0, 0, 8, -8))),
    "gradient hooks": clamp_gradients,
    "hook on the head": centre_logits,
    "hook inside a layer": lambda m: m.model.layers[1].mlp.register_forward_hook(lambda *a: a[2] / a[2].shape[1]),
}


def changed_step(name, tokens, before_apply):
    model, reference = tiny(**LONG), tiny(**LONG)
    plan = plan_of(hooks="whole" if "hook on the head" in name or "inside" in name else None)
    if not before_apply:
        runtime.apply(plan, model)(token_ids(1, 5))
    for each in (model, reference):
        CHANGES[name](each)
    if before_apply:
        runtime.apply(plan, model)
    ids = token_ids(2, tokens)
    with computed_pairs() as pairs:
        losses = [each(input_ids=ids, labels=ids).loss for each in (model, reference)]
    assert abs(losses[1] - tiny(**LONG)(input_ids=ids, labels=ids).loss) > 1e-4 or name == "gradient hooks"
    assert_close(*losses)
    for loss in losses:
        loss.backward()
    assert_same_gradients(model, reference)
    return sum(pairs)


@pytest.mark.parametrize(
    ("cp", "tokens", "before_apply"), [(3, 37, False), pytest.param(2, 480, True, marks=pytest.mark.sweep)]
)
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_model_has_its_one_device_effect(ranks, name, cp, tokens, before_apply):
    pairs = ranks(cp).run(changed_step, name, tokens, before_apply)
    assert sum(pairs) == 2 * 2 * 4 * tokens * (tokens + 1) // 2 > 1.5 * max(pairs)


def pair(plan=None, family="llama", **changes):
    return runtime.apply(plan or plan_of(), tiny(family, **changes)), tiny(family, **changes)


def compare(step, models):
    """step: from a model to its loss."""
    losses = [step(each) for each in models]
    assert_close(*losses)
    for loss in losses:
        loss.backward()
    assert_same_gradients(*models)


IDS = token_ids(2, 37)


def usual(model):
    return model(input_ids=IDS, labels=IDS).loss


def class_forward_replaced():
    models, cls = pair(), transformers.LlamaForCausalLM
    with patch.object(cls, "forward", with_z_loss(cls.forward)):
        compare(usual, models)
        compare(usual, pair())


def neftune_keeps_its_bound():
    (model, reference), seen = pair(plan_of(hooks="whole")), []
    activate_neftune(model, 5.0)
    model.model.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    usual(model)
    noise = (seen[0] - reference.model.embed_tokens(IDS)).abs().max()
    assert 0.98 < noise / (5 / (37 * 32) ** 0.5) < 1.001


def optimizer_in_backward():
    models = pair()
    for model in models:
        for parameter in model.parameters():
            optimizer = torch.optim.SGD([parameter], lr=0.1)
            parameter.register_post_accumulate_grad_hook(lambda _, own=optimizer: (own.step(), own.zero_grad())[0])
        for _ in range(2):
            usual(model).backward()
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        assert_close(ours, theirs)


def step_inside_a_tensor_hook():
    def cached(model):
        def replay(gradient):
            with torch.enable_grad():
                (model.model(IDS)[0].mean(1) * gradient).sum().backward()

        with torch.no_grad():
            pooled = model.model(IDS)[0].mean(1)
        pooled.requires_grad_().register_hook(replay)
        return pooled.sin().sum()

    compare(cached, pair())


def loss_on_a_hooked_last_token():
    def step(model):
        kept = []
        with model.model.layers[0].register_forward_hook(lambda _, args, out: kept.append(out[:, -1])):
            return usual(model) + kept[0].square().mean()

    compare(step, pair(plan_of(hooks="whole")))


def forced_routes():
    documents, ids = [300, 60, 120], token_ids(1, 480)
    routes = torch.rand(480, 4, generator=torch.Generator().manual_seed(0)).topk(2).indices

    def forcing(model, chosen):
        def hook(gate, args, output):
            return output[0], output[0].softmax(-1).gather(1, chosen()), chosen()

        return model.model.layers[1].mlp.gate.register_forward_hook(hook)

    for hooks in ("whole", "local"):
        plan = plan_of(hooks=hooks)
        model, reference = pair(plan, "mixtral", **LONG)
        model.gradient_checkpointing_enable()
        forcing(model, lambda plan=plan, hooks=hooks: routes if hooks == "whole" else runtime.shard(plan, routes, 0))
        loss, losses = model(input_ids=ids, labels=ids, position_ids=restarting_positions([documents])).loss, []
        for own, part in zip(ids.split(documents, 1), routes.split(documents), strict=True):
            with forcing(reference, lambda part=part: part):
                losses += document_losses(reference, own, [[own.shape[1]]])
        compare({model: loss, reference: torch.cat(losses).mean()}.get, (model, reference))


def retained_gradient():
    found = []
    for model in pair():
        output = model(input_ids=IDS, labels=IDS, output_hidden_states=True)
        output.hidden_states[1].retain_grad()
        (output.loss + output.hidden_states[1].square().mean()).backward()
        found.append(output.hidden_states[1].grad)
    assert_close(*found)


def layer_drop_by_pythons_generator():
    def step(model):
        random.seed(dist.get_rank() if model is models[0] else 0)
        return sum(usual(model) for _ in range(4))

    models = pair()
    for layer in (layer for model in models for layer in model.model.layers):
        layer.forward = lambda x, *a, own=layer.forward, **k: x if random.random() < 0.5 else own(x, *a, **k)
    compare(step, models)


def floats_that_differ_between_ranks():
    model, reference = pair()
    embeds, is_last = reference.model.embed_tokens(IDS).detach(), dist.get_rank() == dist.get_world_size() - 1
    with pytest.raises(ValueError, match="disagree on inputs_embeds"):
        model(inputs_embeds=embeds.flip(1) if is_last else embeds)
    close = embeds.nextafter(2 * embeds) if is_last else embeds
    assert_close(model(inputs_embeds=close).logits, reference(inputs_embeds=embeds).logits)


def window_changed_on_the_first_config():
    model, reference = tiny("mistral", sliding_window=20), tiny("mistral", sliding_window=3)
    config = model.config
    usual(runtime.apply(plan_of(), model))
    config.sliding_window = 3
    compare(usual, (model, reference))


class TwoAhead(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.extra = transformers.models.llama.modeling_llama.LlamaDecoderLayer(config, config.num_hidden_layers)

    def forward(self, input_ids, labels):
        hidden = self.model(input_ids)[0]
        x = hidden[:, :-1] + self.model.embed_tokens(input_ids[:, 1:])
        positions = torch.arange(x.shape[1])[None]
        mask = create_causal_mask(self.config, x, None, None, positions)
        x = self.extra(x, attention_mask=mask, position_embeddings=self.model.rotary_emb(x, positions))
        losses = (F.cross_entropy(self.lm_head(y[:, :-1]).mT, labels[:, n:]) for n, y in ((1, hidden), (2, x)))
        return transformers.modeling_outputs.CausalLMOutput(loss=sum(losses))


def subclass_with_one_more_layer():
    for checkpointing in (False, True):
        models = pair(auto=TwoAhead)
        if checkpointing:
            models[0].gradient_checkpointing_enable()
        compare(usual, models)


def labels_of_the_kept_logits():
    compare(lambda model: model(input_ids=IDS, labels=IDS[:, -8:], logits_to_keep=8).loss, pair())


def mask_of_document_numbers():
    (model, reference), ids = pair(), IDS[:1]
    mask = torch.tensor([[1] * 12 + [2] * 5 + [3] * 16 + [0] * 4])
    ours = model(input_ids=ids, labels=ids.masked_fill(mask == 0, -100), attention_mask=mask).loss
    theirs = torch.cat(document_losses(reference, ids[:, :33], [[12, 5, 16]])).mean()
    compare(lambda each: ours if each is model else theirs, (model, reference))


def replicated_layers_and_learned_prompts():
    lora = {"r": 2, "target_modules": ["v_proj"], "init_lora_weights": False, "layer_replication": [(0, 2), (1, 2)]}
    for config in (peft.LoraConfig(**lora), peft.PromptTuningConfig(num_virtual_tokens=3)):
        config.task_type = "CAUSAL_LM"
        reference = peft.get_peft_model(tiny(), config)
        compare(usual, (runtime.apply(plan_of(), copy.deepcopy(reference)), reference))
    with pytest.raises(ValueError, match="Prefix tuning"):
        runtime.apply(
            plan_of(), peft.get_peft_model(tiny(), peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
        )


def two_sided_by_keyword():
    compare(lambda model: model(input_ids=IDS, labels=IDS, is_causal=False).loss, pair())


@pytest.mark.parametrize(
    "case",
    [
        class_forward_replaced,
        neftune_keeps_its_bound,
        optimizer_in_backward,
        step_inside_a_tensor_hook,
        loss_on_a_hooked_last_token,
        forced_routes,
        retained_gradient,
        layer_drop_by_pythons_generator,
        floats_that_differ_between_ranks,
        window_changed_on_the_first_config,
        subclass_with_one_more_layer,
        labels_of_the_kept_logits,
        mask_of_document_numbers,
        replicated_layers_and_learned_prompts,
        two_sided_by_keyword,
    ],
)
@pytest.mark.parametrize("cp", [pytest.param(2, marks=pytest.mark.sweep), 3])
def test_code_that_meets_a_shard(ranks, case, cp):
    ranks(cp).run(case)


def hooked_shapes(hooks):
    model, seen = runtime.apply(plan_of(hooks=hooks), tiny()), []
    model.model.layers[0].mlp.register_forward_hook(lambda _, args, out: seen.append(out.shape[1]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            model(IDS[:, :36])
    return seen[0], [str(each.message) for each in caught]


def test_the_key_hooks_says_what_a_hook_is_shown(ranks):
    assert ranks(2).run(hooked_shapes, "whole") == [(36, [])] * 2
    assert ranks(2).run(hooked_shapes, "local") == [(18, [])] * 2
    assert ranks(2).run(hooked_shapes, None) == [(36, [])] * 2


class Doubled(torch.autograd.Function):
    """As a Triton kernel, it reads its input's memory."""

    @staticmethod
    def forward(ctx, x):
        return 2 * torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach()))

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def read_alone(x):
    if dist.get_rank() == 0:
        x.mean().item()
    return x


FORBIDDEN = {"pointer": lambda x: x + 0 * x.data_ptr(), "kernel": Doubled.apply, "read": read_alone}


def forbidden_until_local(name):
    def changed():
        model = tiny()
        before_mlp(FORBIDDEN[name])(model)
        return model

    model, start = runtime.apply(plan_of(), changed()), time.monotonic()
    with pytest.raises(ValueError, match=r"(?s)model\.layers\.0\.mlp \(Before\).*sequences\.text\.local"):
        usual(model)
    assert time.monotonic() - start < 20
    compare(usual, (runtime.apply(plan_of(sequences={"text": {"local": "model.layers.0.mlp"}}), changed()), changed()))


@pytest.mark.parametrize("name", FORBIDDEN)
def test_a_raw_kernel_or_a_lone_read_is_an_error_that_names_the_key_local(ranks, name):
    ranks(2).run(forbidden_until_local, name)


def lone_read_of_a_kept_shard():
    model, kept = runtime.apply(plan_of(hooks="whole"), tiny()), []
    model.model.layers[0].register_forward_hook(lambda _, args, out: kept.append(out))
    usual(model)
    if dist.get_rank() == 0:
        waiting = patch("runtime.sharded_tensor.monitor._LONE_READ_SECONDS", 0.2)
        with waiting, pytest.raises(ValueError, match=r"model\.layers\.0 .*sequences\.text\.local"):
            kept[0].mean().item()
    dist.barrier()
    return kept[0].mean().item()


def test_a_lone_read_after_the_forward_is_an_error_too(ranks):
    first, second = ranks(2).run(lone_read_of_a_kept_shard)
    assert first == second


def reported():
    model = tiny()
    before_mlp(lambda x: x.cumsum(1))(model)
    runtime.apply(plan_of(), model)
    with patch.object(logging.getLogger("seqplan"), "warning") as log:
        for _ in range(2):
            usual(model).backward()
    return [call.args[0] for call in log.call_args_list]


def test_the_first_rank_reports_regions_shards_and_gathers_once(ranks):
    [text], others = ranks(2).run(reported)
    _, regions, shards, gathers = text.splitlines()
    assert not others
    assert "model.layers.* (LlamaDecoderLayer)" in regions
    assert "model.layers.*.mlp (Before)" in shards
    assert "cumsum in model.layers.*.mlp (Before): 9.25 KiB" in gathers


def removed():
    (model, reference), rank = pair(), dist.get_rank()
    before = {name: set(vars(module)) for name, module in reference.named_modules()}
    usual(model).backward()
    model.zero_grad()
    assert runtime.remove(model) is model
    assert {name: set(vars(module)) for name, module in model.named_modules()} == before
    own = token_ids(1, 9 + rank, seed=rank)
    with computed_pairs() as pairs:
        compare(lambda each: each(input_ids=own, labels=own).loss, (model, reference))
    assert not pairs
    with pytest.raises(ValueError, match="no plan to remove"):
        runtime.remove(model)
    for each in (model, reference):
        each.zero_grad()
    compare(usual, (runtime.apply(plan_of(), model), reference))
    with pytest.raises(ValueError, match="cannot be undone"):
        runtime.remove(pair(plan_of(topology={"weights": "sharded"}))[0])


def test_remove_gives_back_a_model_for_one_process_that_takes_a_new_plan(ranks):
    ranks(2).run(removed)
