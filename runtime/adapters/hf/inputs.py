"""Read the sequences of a batch from the arguments of a transformers model."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from planner.backend import Stack, pair_of
from runtime.adapters.hf.internals import Config
from runtime.adapters.hf.masks import LazyMask, is_dense
from runtime.base.patching import Kwargs
from runtime.base.trees import tensors_in
from runtime.wrapper.batch_metadata import (
    PACKING_KWARGS,
    Flags,
    TextInputs,
    check_range,
    check_shape,
    positions_in_documents,
)

PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids")
_TABLES = {"input_ids": "the vocabulary", "position_ids": "the model's position table"}


def argument_names(stacks: Sequence[Stack]) -> list[str]:
    """What a module that runs these stacks takes for them."""
    names = [argument_prefix(stack, stacks) + name for stack in stacks for name in (*stack.arguments, *stack.unread)]
    if stacks[-1].memory:
        names.append("encoder_outputs" if stacks[1:] else "encoder_hidden_states")
    return names


def with_decoder_ids(config: Config, arguments: Kwargs, source: str, ignore_index: int) -> Kwargs:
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


def read_sequences(config: Config, stacks: Sequence[Stack], arguments: Kwargs) -> dict[str, TextInputs]:
    inputs = {}
    for stack in stacks:
        prefix = argument_prefix(stack, stacks)
        own = {name: arguments[prefix + name] for name in stack.arguments if prefix + name in arguments}
        has_dense_mask = is_dense(own.get("attention_mask"))
        own = _as_text_arguments(own)
        if stack is not stacks[-1] and "encoder_outputs" in arguments:
            tokens = checked("encoder_outputs[0]", arguments["encoder_outputs"][0], 3)
            inputs[stack.sequence] = TextInputs.read(own, tokens)
            continue
        tokens = _TOKENS_OF[stack.takes](config, own)
        # Positions that are made here go where this tensor is, and are checked on the host.
        on_host = tokens.new_empty(*tokens.shape[:2], 0, device="cpu")
        inputs[stack.sequence] = read = TextInputs.read(own, on_host, has_dense_mask=has_dense_mask)
        if "position_ids" not in own and _pools_tokens(config):
            inputs[stack.sequence] = read = replace(read, position_ids=positions_in_documents(read.starts, read.real))
        if "token_type_ids" in own:
            check_shape("token_type_ids", own["token_type_ids"], tokens.shape[:2])
        for name, key in stack.limits.items():
            indices = read.position_ids if name == "position_ids" else own.get(name)
            if indices is not None:
                indices = without_placeholders(config, indices) if name == "input_ids" else indices
                size = getattr(config, key, None) or getattr(config.get_text_config(), key)
                check_range(prefix + name, indices, size, _TABLES.get(name, "its table"))
    if (memory := stacks[-1].memory) and "encoder_hidden_states" in arguments:
        states = checked("encoder_hidden_states", arguments["encoder_hidden_states"], 3)
        inputs[memory] = TextInputs.read({"attention_mask": arguments.get("encoder_attention_mask")}, states)
    if memory in inputs and any(each.general_mask is not None or each.starts.any() for each in inputs.values()):
        raise ValueError(
            "An encoder-decoder takes neither packed documents nor a 4-D mask. Give each pair a row of its own, "
            "and mark the padding with 2-D masks."
        )
    return inputs


def _pools_tokens(config: Config) -> bool:
    """The positions of a pooled token skip the padding, so such a model's default positions do."""
    return any("compressed" in kind for kind in getattr(config, "layer_types", None) or ())


def without_placeholders(config: Config, ids: Tensor) -> Tensor:
    """With 0 for each placeholder of an image or a sound that is not in the vocabulary, as Gemma 3's is not."""
    for key in ("image_token_id", "video_token_id", "audio_token_id"):
        token = getattr(config, key, None)
        if config.sub_configs and token is not None and token >= config.get_text_config().vocab_size:
            ids = ids.masked_fill(ids == token, 0)
    return ids


def read_unknown(arguments: Kwargs) -> TextInputs:
    """For a stack that no family describes. An argument that does not have its usual shape is the model's business."""
    name = "inputs_embeds" if "inputs_embeds" in arguments else "input_ids"
    tokens = checked(name, arguments.get(name), max(getattr(arguments.get(name), "ndim", 2), 2))
    own = _as_text_arguments({name: arguments[name] for name in (*PACKING_KWARGS, "position_ids") if name in arguments})
    rows, length = size = tokens.shape[:2]
    for name, sizes in (("attention_mask", [size]), ("position_ids", [size, (1, length)])):
        if name in own and getattr(own[name], "shape", None) not in sizes:
            del own[name]
    on_host = torch.empty(rows, length, 0, device="cpu")
    return TextInputs.read(own, on_host, has_dense_mask=is_dense(arguments.get("attention_mask")))


def document_starts(arguments: Kwargs) -> Flags | None:
    """Where the packed documents of an unknown model's batch begin, or None if it has none."""
    if getattr(arguments.get("inputs_embeds", arguments.get("input_ids")), "ndim", 0) < 2:
        return None
    starts = read_unknown(arguments).starts
    return starts if starts.any() else None


def with_documents(inputs: TextInputs, starts: Flags, arguments: Kwargs) -> TextInputs:
    """A stack's inputs, with the documents that the model around it was given."""
    if inputs.starts.any():
        return inputs
    if starts.shape != inputs.starts.shape:
        raise ValueError(
            f"The batch has packed documents in {list(starts.shape)} tokens, but the model hands its layers "
            f"{list(inputs.starts.shape)}. Give each document a row of its own."
        )
    positions = inputs.position_ids if "position_ids" in arguments else positions_in_documents(starts)
    return replace(inputs, starts=starts, position_ids=positions)


def _as_text_arguments(own: Kwargs) -> Kwargs:
    """A multimodal model hands its decoder masks that it has made, and positions along several axes."""
    own = dict(own)
    mask, positions = own.get("attention_mask"), own.get("position_ids")
    if isinstance(mask, dict | LazyMask):
        notes = [each.note for each in tensors_in(mask) if isinstance(each, LazyMask)]
        own["attention_mask"] = notes[0].padding if notes else None
    if isinstance(positions, Tensor) and positions.ndim == 3:
        # Only a leading fourth axis counts tokens, and so can mark documents.
        own["position_ids"] = positions[0] if len(positions) == 4 else None
    return {name: x for name, x in own.items() if x is not None}


def flat_choices(arguments: Kwargs, names: Sequence[str]) -> Kwargs:
    """A multiple-choice model runs [rows, choices, tokens] as rows x choices sequences."""
    name, dims = ("inputs_embeds", 4) if "inputs_embeds" in arguments else ("input_ids", 3)
    checked(name, arguments.get(name), dims)
    return {
        n: x.flatten(0, 1) if n in names and isinstance(x, Tensor) and x.ndim > 2 else x for n, x in arguments.items()
    }


def argument_prefix(stack: Stack, stacks: Sequence[Stack]) -> str:
    return "decoder_" if stack.memory and stacks[1:] else ""


def checked(name: str, tensor: object, dims: int) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.ndim != dims or not tensor.numel():
        found = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
        found = "missing" if tensor is None else found
        raise ValueError(f"{name} is {found}. Pass a tensor of {dims} dims with at least one row and one token.")
    return tensor


def tokens_of_text(config: Config, arguments: Kwargs) -> Tensor:
    if ("input_ids" in arguments) == ("inputs_embeds" in arguments):
        raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
    name, dims = ("input_ids", 2) if "input_ids" in arguments else ("inputs_embeds", 3)
    return checked(name, arguments[name], dims)


def tokens_of_image(config: Config, arguments: Kwargs) -> Tensor:
    """One for each patch, after the class token."""
    pixels, (high, wide) = checked("pixel_values", arguments.get("pixel_values"), 4), pair_of(config.patch_size)
    return pixels.new_empty(len(pixels), (pixels.shape[2] // high) * (pixels.shape[3] // wide) + 1, 0)


def tokens_of_audio(config: Config, arguments: Kwargs) -> Tensor:
    """One for every two frames of a spectrogram of fixed length."""
    features, length = checked("input_features", arguments.get("input_features"), 3), config.max_source_positions
    if features.shape[2] != 2 * length:
        raise ValueError(f"input_features has {features.shape[2]} frames. Pad or cut it to {2 * length}.")
    return features.new_empty(len(features), length, 0)


_TOKENS_OF = {"text": tokens_of_text, "image": tokens_of_image, "audio": tokens_of_audio}
"""For what a stack `takes`: from its config and arguments to a tensor that begins with the dims [rows, tokens]."""
