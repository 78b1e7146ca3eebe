"""Read the sequences of a batch from the arguments of a transformers model."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from runtime.adapters.common.batch_metadata import TextInputs, check_range, check_shape
from runtime.adapters.hf.family_schema import Backbone
from runtime.adapters.hf.input_shapes import checked

Arguments = dict[str, Any]

_TABLES = {"input_ids": "the vocabulary", "position_ids": "the model's position table"}


def argument_names(stacks: Sequence[Backbone]) -> list[str]:
    """What a module that runs these stacks takes for them."""
    names = [_prefix(stack, stacks) + name for stack in stacks for name in (*stack.arguments, *stack.unread)]
    if stacks[-1].memory:
        names.append("encoder_outputs" if stacks[1:] else "encoder_hidden_states")
    return names


def with_decoder_ids(config: Any, arguments: Arguments, source: str, ignore_index: int) -> Arguments:
    """An encoder-decoder that is given no decoder ids takes `source`, shifted behind the start token."""
    if arguments.keys() & {"decoder_input_ids", "decoder_inputs_embeds"}:
        return arguments
    if source not in arguments:
        raise ValueError(f"The decoder has no tokens. Pass decoder_input_ids, or {source} to make them of.")
    for key in ("decoder_start_token_id", "pad_token_id"):
        if getattr(config, key, None) is None:
            raise ValueError(f"The config has no {key}. Set it, or pass decoder_input_ids.")
    ids = F.pad(checked(source, arguments[source], 2)[:, :-1], (1, 0), value=config.decoder_start_token_id)
    return arguments | {"decoder_input_ids": ids.masked_fill(ids == ignore_index, config.pad_token_id)}


def read_sequences(config: Any, stacks: Sequence[Backbone], arguments: Arguments) -> dict[str, TextInputs]:
    inputs = {}
    for stack in stacks:
        prefix = _prefix(stack, stacks)
        own = {name: arguments[prefix + name] for name in stack.arguments if prefix + name in arguments}
        if stack is not stacks[-1] and "encoder_outputs" in arguments:
            tokens = checked("encoder_outputs[0]", arguments["encoder_outputs"][0], 3)
            inputs[stack.sequence] = TextInputs.read(own, tokens)
            continue
        tokens = stack.tokens(config, own)
        # Positions that are made here go where this tensor is, and are checked on the host.
        inputs[stack.sequence] = read = TextInputs.read(own, tokens.new_empty(*tokens.shape[:2], 0, device="cpu"))
        if "token_type_ids" in own:
            check_shape("token_type_ids", own["token_type_ids"], tokens.shape[:2])
        for name, key in stack.limits.items():
            indices = read.position_ids if name == "position_ids" else own.get(name)
            if indices is not None:
                check_range(prefix + name, indices, getattr(config, key), _TABLES.get(name, "its table"))
    if (memory := stacks[-1].memory) and "encoder_hidden_states" in arguments:
        states = checked("encoder_hidden_states", arguments["encoder_hidden_states"], 3)
        inputs[memory] = TextInputs.read({"attention_mask": arguments.get("encoder_attention_mask")}, states)
    if memory in inputs and any(each.general_mask is not None or each.starts.any() for each in inputs.values()):
        raise ValueError(
            "An encoder-decoder takes neither packed documents nor a 4-D mask. Give each pair a row of its own, "
            "and mark the padding with 2-D masks."
        )
    return inputs


def flat_choices(arguments: Arguments, names: Sequence[str]) -> Arguments:
    """A multiple-choice model runs [rows, choices, tokens] as rows x choices sequences."""
    name, dims = ("inputs_embeds", 4) if "inputs_embeds" in arguments else ("input_ids", 3)
    checked(name, arguments.get(name), dims)
    return {
        n: x.flatten(0, 1) if n in names and isinstance(x, Tensor) and x.ndim > 2 else x for n, x in arguments.items()
    }


def _prefix(stack: Backbone, stacks: Sequence[Backbone]) -> str:
    return "decoder_" if stack.memory and stacks[1:] else ""
