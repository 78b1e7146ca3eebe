"""Wrap a transformers model: refuse what cannot be split, find its parts, and install the overrides."""

import warnings
from itertools import chain

import transformers
from torch import nn
from transformers import PreTrainedModel

from planner.backend import Compiled, Spec, describe, either
from runtime.adapters.common.gathered import TOKEN_MIXERS
from runtime.adapters.hf.attention_interface import switch_attention
from runtime.adapters.hf.backbone import SplitStack
from runtime.adapters.hf.families import FAMILIES
from runtime.adapters.hf.family_schema import Backbone, Family, Split
from runtime.adapters.hf.forward import CPForward, OwnHead, Wrapped
from runtime.adapters.hf.generate import install_generation
from runtime.adapters.hf.heads import Head, TokenHead, TwoHeads
from runtime.adapters.hf.input_shapes import PER_TOKEN
from runtime.adapters.hf.multimodal.families import MULTIMODAL
from runtime.adapters.hf.multimodal.fusion import Fusion
from runtime.adapters.hf.multimodal.towers import SplitTower
from runtime.base.patching import matching, override_forward
from runtime.parallel.grad_sync import Averager
from runtime.parallel.weight_sync import Weights

_OLDEST = (5, 27)


def find_pretrained(model: nn.Module) -> list[PreTrainedModel]:
    """The outermost transformers models in a module, such as the one inside a PEFT wrapper."""
    if isinstance(model, PreTrainedModel):
        return [model]
    return list(dict.fromkeys(chain.from_iterable(map(find_pretrained, model.children()))))


def wrap_pretrained(compiled: Compiled, outer: nn.Module) -> None:
    model, *others = find_pretrained(outer)
    if others:
        raise ValueError(f"{type(outer).__name__} holds several transformers models. Apply a plan to each of them.")
    if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST:
        mend = f"Upgrade to {_OLDEST[0]}.{_OLDEST[1]} or later, or compare your model with runtime.check."
        warnings.warn(f"seqplan does not support transformers {transformers.__version__}. {mend}", stacklevel=3)
    family = _family_of(model)
    compiled = compiled.with_config(model.config.to_dict())
    stacks, head = _find_stacks(compiled.spec, model, family), _head_of(model, family)
    _check_tensors(compiled, model, stacks)
    fusion = _find_towers(compiled.spec, model, family, stacks[0])
    _refuse_mixers(model, stacks, fusion, sharded_head=isinstance(head, TokenHead | TwoHeads))
    weights = Weights(compiled, outer)
    weights.share()
    switch_attention(model)
    own_head = head is None and not (model is model.base_model and _is_base_model(model))
    wrapped = Wrapped(compiled, family, weights, Averager.of(compiled, outer), own_head)
    entries: dict[nn.Module, CPForward | OwnHead] = {}
    if _is_base_model(model.base_model):
        entries[model.base_model] = CPForward(wrapped, model.base_model, stacks, fusion=fusion)
    entries[model] = OwnHead(wrapped, model) if own_head else CPForward(wrapped, model, stacks, head, fusion=fusion)
    for stack in stacks:
        stack.install()
        entries[stack.module] = CPForward(wrapped, stack.module, [stack])
    for module, entry in entries.items():
        override_forward(module, entry.forward)
    install_generation(entries[model])


def _family_of(model: PreTrainedModel) -> Family:
    label, name = type(model).__name__, model.config.model_type
    families = FAMILIES | MULTIMODAL
    if name not in families:
        raise ValueError(
            f"{label} is of type {name}, which seqplan cannot split. It can split {either(sorted(families))}."
        )
    if "_loss_function" in vars(model):
        raise ValueError(f"{label} has a loss_function of its own. Remove it, and compute that loss from the logits.")
    if getattr(model.config, "add_cross_attention", False):
        raise ValueError(f"{label} has add_cross_attention, which seqplan cannot split in this family.")
    return families[name]


def _stock_name(module: nn.Module) -> str:
    """The name of the transformers class whose forward the module has, or "" where it has another."""
    stock = next((cls for cls in type(module).__mro__ if cls.__module__.startswith("transformers.models.")), None)
    return stock.__name__ if stock and type(module).forward is getattr(stock, "forward", None) else ""


def _is_base_model(module: nn.Module) -> bool:
    return _stock_name(module).endswith("Model")


def _head_of(model: PreTrainedModel, family: Family) -> Head | None:
    if not _stock_name(model.base_model):
        return None
    return next((head for ending, head in family.heads.items() if _stock_name(model).endswith(ending)), None)


def _find_stacks(spec: Spec, model: PreTrainedModel, family: Family) -> list[SplitStack]:
    base, stacks = model.base_model, []
    for stack in family.stacks:
        # A model may have only the encoder of its family, or only the decoder.
        module = getattr(base, stack.module, None) if stack.module else base
        if module is None:
            continue
        if not _stock_name(module) or stack.sequence not in spec.sequences:
            raise ValueError(f"{type(module).__name__} has a forward that seqplan does not know, and so cannot split.")
        name = ".".join(filter(None, (family.prefix, stack.module)))
        layers = [layer for _, layer in matching(module, [stack.layers])]
        found = SplitStack(stack, module, _split_of(spec, stack, module, name, layers), layers)
        found.kinds = _find_attention(spec, stack.sequence, module, name)
        found.crossing = [
            each for each, kind in found.kinds.items() if spec.attention[kind].kv_sequence != stack.sequence
        ]
        _find_gathered(spec, found, name)
        stacks.append(found)
    if not stacks:
        raise ValueError(f"{type(model).__name__} holds no whole stack of its family. Wrap the model that contains it.")
    for name, sequence in spec.sequences.items():
        if (
            (sequence.modules or sequence.gather)
            and not sequence.feeds
            and name not in [found.stack.sequence for found in stacks]
        ):
            raise ValueError(
                f"sequences.{name} names modules, but {type(model).__name__} has none for it. Remove them."
            )
    return stacks


def _split_of(spec: Spec, stack: Backbone, module: nn.Module, name: str, layers: list[nn.Module]) -> Split:
    patterns = spec.sequences[stack.sequence].modules
    if patterns is None:
        return stack.splits[0]
    named = [{found for _, found in matching(module, [pattern], name)} for pattern in patterns]
    choices = {"inputs": (name, {module}), "layers": (f"{name}.{stack.layers}", set(layers))}
    for split in stack.splits:
        if all(named) and set().union(*named) == choices[split][1]:
            return split
    raise ValueError(
        f"sequences.{stack.sequence}.modules is {', '.join(patterns)}, where {type(module).__name__} cannot be split. "
        f"Use {either(choices[split][0] for split in stack.splits)}, or remove the key."
    )


def _find_towers(spec: Spec, model: PreTrainedModel, family: Family, decoder: SplitStack) -> Fusion | None:
    if family.media is None:
        return None
    base, towers = model.base_model, []
    for tower in family.media.towers:
        module, name = getattr(base, tower.module), f"{family.prefix}.{tower.module}"
        # Their parts are called in place of their own forwards.
        for each in (each for each in (base, module) if not _stock_name(each)):
            raise ValueError(f"{type(each).__name__} has a forward that seqplan does not know, and so cannot split.")
        layers, sequence = dict(matching(module, [f"{name}.{tower.layers}"], name)), spec.sequences[tower.sequence]
        if sequence.gather or dict(matching(module, sequence.modules or layers, name)) != layers:
            key = "gather" if sequence.gather else "modules"
            raise ValueError(
                f"sequences.{tower.sequence}.{key} cannot change how a tower is split, which is in all of "
                f"{name}.{tower.layers}. Remove the key."
            )
        towers.append(SplitTower(tower, layers, _find_attention(spec, tower.sequence, module, name)))
    return Fusion(family.media, base, decoder, towers)


def _find_attention(spec: Spec, sequence: str, parent: nn.Module, prefix: str) -> dict[nn.Module, str]:
    kinds: dict[nn.Module, str] = {}
    for name, layer in spec.attention.items():
        if layer.sequence != sequence:
            continue
        modules = [module for _, module in matching(parent, layer.modules or (), prefix)]
        if len(modules) != layer.layers:
            raise ValueError(
                f"attention.{name}.modules ({', '.join(layer.modules or ())}) matches {len(modules)} modules of "
                f"{type(parent).__name__}, whose config has {layer.layers} such layers. "
                "Mend the pattern, or remove it."
            )
        kinds |= dict.fromkeys(modules, name)
    return kinds


def _find_gathered(spec: Spec, found: SplitStack, prefix: str) -> None:
    key = f"sequences.{found.stack.sequence}.gather"
    named: dict[str, nn.Module] = {}
    parents = found.layers if found.split == "layers" else [found.module]
    sharded = {inner for parent in parents for inner in parent.modules()} - {found.module, *found.layers}
    for pattern in spec.sequences[found.stack.sequence].gather or ():
        matches = dict(matching(found.module, [pattern], prefix))
        if not matches:
            raise ValueError(f"{key} has {pattern}, which matches no module in {prefix}. Mend the pattern.")
        named |= matches
    for name, module in named.items():
        if any(inner in found.kinds for inner in module.modules()):
            raise ValueError(f"{key} names {name}, which holds attention. Name only the module that mixes tokens.")
        if module not in sharded:
            raise ValueError(f"{key} names {name}, which is not inside a split layer. Remove it.")
    outermost = [name for name in named if not any(name.startswith(f"{other}.") for other in named)]
    found.gathered.modules = {name: named[name] for name in outermost}


def _refuse_mixers(
    model: PreTrainedModel, stacks: list[SplitStack], fusion: Fusion | None, *, sharded_head: bool
) -> None:
    whole = [module for found in stacks for module in found.gathered.modules.values()]
    whole += [getattr(found.module, n) for found in stacks if found.split == "layers" for n in found.stack.before]
    # A tower's own convolutions get whole clips, and what a user adds to its layers is probed.
    whole += [getattr(fusion.base, tower.module) for tower in fusion.media.towers] if fusion else []
    sharded = {inner for part in ([model] if sharded_head else [s.module for s in stacks]) for inner in part.modules()}
    sharded -= {inner for module in whole for inner in module.modules()}
    for name, module in model.named_modules():
        if isinstance(module, TOKEN_MIXERS) and module in sharded:
            owner = next((found for found in stacks if module in set(found.module.modules())), stacks[-1])
            raise ValueError(
                f"{name} ({type(module).__name__}) mixes tokens outside attention, so it cannot be split. Name a "
                f"module around it that keeps [rows, tokens, ...] in sequences.{owner.stack.sequence}.gather."
            )


def _check_tensors(compiled: Compiled, model: PreTrainedModel, stacks: list[SplitStack]) -> None:
    """The family decides which arguments are split, so a spec can only repeat that."""
    known = {name: tensor.dims for name, tensor in describe(model.config.to_dict()).tensors.items()}
    for found in stacks:
        prefix = "decoder_" if found.stack.memory and stacks[1:] else ""
        for name in {*PER_TOKEN, "position_ids", "attention_mask"} & set(found.stack.arguments):
            known[prefix + name] = ("batch", found.stack.sequence)
    for name, tensor in compiled.spec.tensors.items():
        if tensor.dims[:2] != known.get(name) or len(tensor.dims) != 2 + name.endswith("inputs_embeds"):
            raise ValueError(
                f"tensors.{name} is [{', '.join(tensor.dims)}], but {type(model).__name__} is not split along such an "
                "argument. Remove the entry: the model's family says which arguments are split."
            )
