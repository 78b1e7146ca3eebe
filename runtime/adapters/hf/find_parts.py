"""Find a transformers model's stacks and towers, and the modules that a spec's patterns name in them."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from planner.backend import FAMILIES, Compiled, Family, Spec, Stack, either
from runtime.adapters.hf.backbone import SplitStack
from runtime.adapters.hf.internals import can_split_towers, image_encoder, is_as_described, model_type
from runtime.adapters.hf.multimodal.families import TOWERS
from runtime.adapters.hf.multimodal.fusion import Fusion
from runtime.adapters.hf.multimodal.towers import SplitTower
from runtime.base.patching import matching
from runtime.wrapper.stock import has_transformers_forward


def find_pretrained(model: nn.Module) -> list[PreTrainedModel]:
    """The outermost transformers models in a module, such as the one inside a PEFT wrapper."""
    if isinstance(model, PreTrainedModel):
        return [model]
    return list(dict.fromkeys(chain.from_iterable(map(find_pretrained, model.children()))))


def stock_name(module: nn.Module) -> str:
    """The name of the transformers class whose forward the module has, or "" where a subclass has its own."""
    stock = next((cls for cls in type(module).__mro__ if cls.__module__.startswith("transformers.models.")), None)
    return stock.__name__ if stock and type(module).forward is getattr(stock, "forward", None) else ""


def find_family(model: PreTrainedModel) -> Family | None:
    """A multimodal model that the table lacks may still hold the stock decoder of a family."""
    types = model_type(model.config), model_type(model.config.get_text_config())
    if getattr(model.config, "add_cross_attention", False) or not all(map(is_as_described, types)):
        return None
    family = FAMILIES.get(types[0])
    if family is not None and family.towers and not _holds_bare_decoder(model.base_model, family):
        return None
    if family is not None and not family.open:
        return family
    stack, *others = _text_stacks(model)
    name = model_type(stack.config)
    decoder = FAMILIES.get(name)
    if others or decoder is None or decoder.stacks != (Stack(),) or stock_name(stack) != MODEL_MAPPING_NAMES.get(name):
        return None
    if family is not None:
        return replace(family, mixing=decoder.mixing)
    is_read = getattr(model.config, "text_config", None) is stack.config
    return replace(decoder, stacks=(Stack(splits=("inputs",)),), heads=None, decoder=name) if is_read else None


def _holds_bare_decoder(base: nn.Module, family: Family) -> bool:
    """In older releases some multimodal classes have no base model, or hold a decoder with its head."""
    decoder = getattr(base, family.stacks[0].module or "", base)
    return not isinstance(base, GenerationMixin) and not isinstance(decoder, GenerationMixin)


def find_stacks(spec: Spec, model: PreTrainedModel, family: Family | None) -> list[SplitStack]:
    """In the order in which they run."""
    if family is None:
        names = {module: name for name, module in model.named_modules()}
        stacks = [SplitStack(Stack(), module, names[module], known=False) for module in _text_stacks(model)]
    else:
        stacks = list(_family_stacks(spec, model, family))
    if not stacks:
        raise ValueError(f"{type(model).__name__} holds no whole stack of its family. Wrap the model that contains it.")
    for found in stacks:
        found.at_layers = _begins_at_layers(spec, found)
    for name, sequence in spec.sequences.items():
        is_used = sequence.feeds or name in [found.stack.sequence for found in stacks]
        if (sequence.modules or sequence.gather) and not is_used:
            raise ValueError(
                f"sequences.{name} names modules, but {type(model).__name__} has none for it. Remove them."
            )
    return stacks


def _family_stacks(spec: Spec, model: PreTrainedModel, family: Family) -> Iterator[SplitStack]:
    """A model may have only the encoder of its family, or only the decoder."""
    for stack in family.stacks:
        if stack.module is None:
            module = _text_stacks(model)[-1]
        else:
            module = getattr(model.base_model, stack.module, None) if stack.module else model.base_model
        if module is None or stack.sequence not in spec.sequences:
            continue
        name = ".".join(filter(None, (family.prefix, None if family.text_too else stack.module)))
        known = bool(stock_name(module))
        if not known and (stack.takes != "text" or family.stacks[1:]):
            raise ValueError(f"{type(module).__name__} has a forward that seqplan does not know, and so cannot split.")
        patch = FAMILIES.get(model_type(module.config), family).patch if known else None
        yield SplitStack(stack, module, name, known, patch=patch)


def _text_stacks(model: PreTrainedModel) -> list[Any]:
    """The innermost models that take token ids or embeddings and hold layers. The last is the decoder."""

    def holds_text_layers(module: nn.Module) -> bool:
        takes = inspect.signature(type(module).forward).parameters
        is_tower = bool({"pixel_values", "input_features"} & {*takes})
        is_model = module is model or (isinstance(module, PreTrainedModel) and not is_tower)
        has_layers = any(isinstance(inner, nn.ModuleList) for inner in module.modules())
        return is_model and has_layers and bool({"input_ids", "inputs_embeds"} & {*takes})

    found = list(filter(holds_text_layers, model.modules()))
    if not getattr(model.config, "is_encoder_decoder", False):
        # A tower may take ids of its own, as for proteins.
        with suppress(NotImplementedError, AttributeError):
            table = model.get_input_embeddings()
            found = [each for each in found if each is not model and table in set(each.modules())] or found
    found = [outer for outer in found if not any(inner in found for inner in outer.modules() if inner is not outer)]
    if found[1:] and not getattr(model.config, "is_encoder_decoder", False):
        decoder = set(model.get_decoder().modules())
        found = [each for each in found if each in decoder] or found
        found = [max(found, key=lambda each: sum(p.numel() for p in each.parameters()))]
    if not found:
        raise ValueError(
            f"{type(model).__name__} takes neither input_ids nor inputs_embeds, and no family describes it. Wrap it in "
            "an nn.Module of your own, with `tensors` and `attention` in the spec."
        )
    return found


def _begins_at_layers(spec: Spec, found: SplitStack) -> bool:
    stack, module, name = found.stack, found.module, found.name
    splits, patterns = stack.splits if found.known else ("inputs",), spec.sequences[stack.sequence].modules
    if patterns is None:
        return splits[0] == "layers"
    named = [{each for _, each in matching(module, [pattern], name)} for pattern in patterns]
    choices = {"inputs": (name, {module}), "layers": (f"{name}.{stack.layers}", set(found.layers()))}
    for split in splits:
        if all(named) and set().union(*named) == choices[split][1]:
            return split == "layers"
    raise ValueError(
        f"sequences.{stack.sequence}.modules is {', '.join(patterns)}, where {type(module).__name__} cannot be split. "
        f"Use {either(choices[split][0] for split in splits)}, or remove the key."
    )


def find_towers(spec: Spec, model: PreTrainedModel, family: Family | None, decoder: SplitStack) -> Fusion | None:
    """None where the towers run whole. The parts of split ones are called in place of their forwards."""
    if family is None or not family.towers or not decoder.known:
        return None
    base, towers = model.base_model, []
    if not can_split_towers(base, has_rotary=family.rotary is not None, has_blocks=family.blocks is not None):
        return None
    for tower in (tower for kind, tower in TOWERS.items() if kind in family.towers):
        module, name = image_encoder(getattr(base, tower.module, None)), f"{family.prefix}.{tower.module}"
        if module is None or tower.sequence not in spec.sequences:
            return None
        if not (has_transformers_forward(base) and has_transformers_forward(module)):
            return None
        layers, sequence = dict(matching(module, [f"{name}.{tower.layers}"], name)), spec.sequences[tower.sequence]
        if sequence.gather or dict(matching(module, sequence.modules or layers, name)) != layers:
            key = "gather" if sequence.gather else "modules"
            raise ValueError(
                f"sequences.{tower.sequence}.{key} cannot change how a tower is split, which is in all of "
                f"{name}.{tower.layers}. Remove the key."
            )
        towers.append(SplitTower(tower, module, name))
    return Fusion(base, decoder, towers, family.rotary, family.blocks)


def find_layer_types(compiled: Compiled, sequence: str, parent: nn.Module, prefix: str) -> dict[nn.Module, str]:
    """The layer type of each attention module. The call of one that no pattern names is matched by what it asks for."""
    layer_types: dict[nn.Module, str] = {}
    for name, layer in compiled.spec.attention.items():
        if layer.sequence == sequence and layer.modules:
            modules = [module for _, module in matching(parent, layer.modules, prefix)]
            if not modules:
                raise ValueError(
                    f"attention.{name}.modules ({', '.join(layer.modules)}) matches no module of "
                    f"{type(parent).__name__}. Fix the pattern, or remove it."
                )
            layer_types |= dict.fromkeys(modules, name)
    return layer_types


def find_gathered(spec: Spec, found: SplitStack) -> dict[nn.Module, str]:
    """The outermost modules that `gather` names, with their names."""
    key, module = f"sequences.{found.stack.sequence}.gather", found.module
    named: dict[str, nn.Module] = {}
    for pattern in spec.sequences[found.stack.sequence].gather or ():
        if not (matches := dict(matching(module, [pattern], found.name))):
            raise ValueError(f"{key} has {pattern}, which matches no module in {found.name}. Fix the pattern.")
        named |= matches
    parents = found.layers() if found.at_layers else [module]
    sharded = {inner for parent in parents for inner in parent.modules()} - {*parents}
    for name, each in named.items():
        if any(inner in found.layer_types for inner in each.modules()):
            raise ValueError(f"{key} names {name}, which holds attention. Name only the module that mixes tokens.")
        if each not in sharded:
            raise ValueError(f"{key} names {name}, which is not inside a split layer. Remove it.")
    return {each: name for name, each in named.items() if not any(name.startswith(f"{other}.") for other in named)}


def find_local(spec: Spec, model: nn.Module, stacks: list[SplitStack]) -> set[nn.Module]:
    """The modules that `local` names, by their names in the model or in a spec."""
    local: set[nn.Module] = set()
    for sequence, pattern in ((name, each) for name, own in spec.sequences.items() for each in own.local or ()):
        roots = [(model, ""), *((found.module, found.name) for found in stacks)]
        if not (matches := {each for root, prefix in roots for _, each in matching(root, [pattern], prefix)}):
            raise ValueError(f"sequences.{sequence}.local has {pattern}, which matches no module. Fix the pattern.")
        local |= matches
    return local
