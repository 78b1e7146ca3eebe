"""How many rows and tokens the arguments of a stack make, for each kind of input."""

from torch import Tensor

from planner.backend import pair_of
from runtime.adapters.hf.internals import Config

PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids")


def checked(name: str, tensor: object, dims: int) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.ndim != dims or not tensor.numel():
        found = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
        found = "missing" if tensor is None else found
        raise ValueError(f"{name} is {found}. Pass a tensor of {dims} dims with at least one row and one token.")
    return tensor


def tokens_of_text(config: Config, arguments: dict[str, object]) -> Tensor:
    if ("input_ids" in arguments) == ("inputs_embeds" in arguments):
        raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
    name, dims = ("input_ids", 2) if "input_ids" in arguments else ("inputs_embeds", 3)
    return checked(name, arguments[name], dims)


def tokens_of_image(config: Config, arguments: dict[str, object]) -> Tensor:
    """One for each patch, after the class token."""
    pixels, (high, wide) = checked("pixel_values", arguments.get("pixel_values"), 4), pair_of(config.patch_size)
    return pixels.new_empty(len(pixels), (pixels.shape[2] // high) * (pixels.shape[3] // wide) + 1, 0)


def tokens_of_audio(config: Config, arguments: dict[str, object]) -> Tensor:
    """One for every two frames of a spectrogram of fixed length."""
    features, length = checked("input_features", arguments.get("input_features"), 3), config.max_source_positions
    if features.shape[2] != 2 * length:
        raise ValueError(f"input_features has {features.shape[2]} frames. Pad or cut it to {2 * length}.")
    return features.new_empty(len(features), length, 0)


TOKENS_OF = {"text": tokens_of_text, "image": tokens_of_image, "audio": tokens_of_audio}
"""For what a stack `takes`: from its config and arguments to a tensor that begins with the dims [rows, tokens]."""
