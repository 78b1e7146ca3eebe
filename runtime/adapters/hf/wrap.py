"""Wrap a transformers model: find its parts, and put an entry in front of each that a caller may call."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from planner.backend import DEFAULT_SEQUENCE, Compiled, Family, SpecError, describe, either
from runtime.adapters.hf.backbone import SplitStack
from runtime.adapters.hf.find_parts import find_family, find_pretrained, stock_name
from runtime.adapters.hf.forward import ModelForward, StackForward
from runtime.adapters.hf.generation.generate import install_generation
from runtime.adapters.hf.inputs import PER_TOKEN, argument_prefix
from runtime.adapters.hf.internals import (
    TESTED_RELEASES,
    is_tested_release,
    require_no_need_of_a_cache,
    takes_any_attention,
)
from runtime.adapters.hf.multimodal.fusion import install_deepstack
from runtime.adapters.hf.patches import install_patch
from runtime.adapters.hf.shared_prefixes import check_sharing
from runtime.adapters.hf.token_mixing import install_token_mixing
from runtime.adapters.hf.wrapper import HFWrapper
from runtime.base.patching import override_forward
from runtime.wrapper.context import warn_once


def wrap_pretrained(compiled: Compiled, outer: nn.Module) -> None:
    model: Any
    model, *others = find_pretrained(outer)
    if others:
        raise ValueError(f"{type(outer).__name__} holds several transformers models. Apply a plan to each of them.")
    _refuse_prefix_tuning(outer)
    require_no_need_of_a_cache(model.config)
    family = find_family(model)
    if family is not None and not is_tested_release():
        cost = "layers see shards, and the loss is not chunked"
        message = f"seqplan has not been tested with this transformers, so {cost}."
        warn_once(compiled, "release", f"{message} For full speed, install {either(TESTED_RELEASES)}.")
    wrapper = HFWrapper(_with_config(compiled, model, family), outer, model, family)
    wrapper.written = compiled
    stacks, head, fusion = wrapper.stacks, wrapper.head, wrapper.fusion
    _check_tensors(wrapper.compiled, model, family, stacks)
    check_sharing(wrapper.compiled, stacks)
    base, known = model.base_model, all(found.known for found in stacks)
    wrapper.install()
    install_token_mixing(model)
    switched = [found.module for found in stacks if takes_any_attention(found.module)]
    if fusion is not None or (known and family and family.decoder is None):
        switched = [model]
    wrapper.configs.switch(() if family and family.mixing else switched)
    is_base = known and family is not None and family.heads is not None and stock_name(base).endswith("Model")
    entries = {base: ModelForward(wrapper, base, stacks, is_base, fusion=fusion)}
    if model is not base or head is not None:
        entries[model] = ModelForward(wrapper, model, stacks, head is not None, head, fusion=fusion)
    for found in stacks:
        entries[found.module] = StackForward(wrapper, found.module, [found], found.known)
        for module in found.layer_types:
            install_patch(found.patch, module)
    for module, entry in entries.items():
        override_forward(module, entry.forward)
    install_deepstack(stacks[0].module)
    install_generation(entries[model])


def _refuse_prefix_tuning(outer: nn.Module) -> None:
    for config in getattr(outer, "peft_config", {}).values():
        if config.peft_type == "PREFIX_TUNING":
            raise ValueError(
                "Prefix tuning hands each layer a cache of learned keys, which a context-parallel model cannot take. "
                "Use LoRA or prompt tuning."
            )


def _with_config(compiled: Compiled, model: PreTrainedModel, family: Family | None) -> Compiled:
    """Where no family describes the model, its config only guides the layout, and may be of no use."""
    config = model.config.to_dict()
    if family is None:
        for part in (config, config.get("text_config") or {}):
            part.pop("model_type", None)
        try:
            compiled.with_spec(compiled.user_spec.model_copy(update={"attention": {}})).with_config(config)
        except SpecError:
            if list(compiled.spec.sequences) != [DEFAULT_SEQUENCE]:
                raise
            return compiled
    return compiled.with_config(config)


def _check_tensors(compiled: Compiled, model: PreTrainedModel, family: Family | None, stacks: list[SplitStack]) -> None:
    """The stacks decide which arguments are split, so a spec can only repeat that."""
    known: dict[str, tuple[str, ...]] = {"labels": ("batch", DEFAULT_SEQUENCE)}
    if family is not None:
        described = describe(model.config.to_dict(), all_towers=True)
        known = {name: tensor.dims for name, tensor in described.tensors.items()}
    for found in stacks:
        prefix = argument_prefix(found.stack, [each.stack for each in stacks])
        for name in {*PER_TOKEN, "position_ids", "attention_mask"} & set(found.stack.arguments):
            known[prefix + name] = ("batch", found.stack.sequence)
    for name, tensor in compiled.spec.tensors.items():
        if tensor.dims[:2] != known.get(name) or len(tensor.dims) != 2 + name.endswith("inputs_embeds"):
            raise ValueError(
                f"tensors.{name} is [{', '.join(tensor.dims)}], but {type(model).__name__} is not split along such an "
                "argument. Remove the entry: the model's family says which arguments are split."
            )
