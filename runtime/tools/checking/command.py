"""What `runtime check SPEC` runs: the spec's attention, and the model that it names."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from planner.backend import Compiled, SpecError, printable
from runtime.base.versions import require
from runtime.comm.mesh import parallel_dims_of
from runtime.tools.checking.attention import check_attention, uneven_documents
from runtime.tools.checking.model import check_model
from runtime.tools.checking.report import Finding


def check_spec(compiled: Compiled, *, device: str | None, tokens: int, with_model: bool = True) -> Iterator[Finding]:
    """Attention runs in float32 and in the spec's dtype, since those may take different kernels."""
    compiled.attention_name(next(iter(compiled.spec.attention), None))
    if with_model and compiled.spec.model is not None:
        require("Checking the model, which --no-model leaves out,", "torch", "2.11")
    parallel_dims_of(compiled)
    place = pick_device(device)
    for dtype in dict.fromkeys((torch.float32, getattr(torch, compiled.spec.dtype))):
        yield from check_attention(compiled, place, dtype, tokens)
    if with_model and compiled.spec.model is not None:
        model = _load(compiled, compiled.spec.model).to(place)
        yield from check_model(compiled, model, _random_batch(model, tokens))


def pick_device(name: str | None) -> torch.device:
    """This rank's device, once the process group has started. name: the value of --device."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    available = ["cpu", *([accelerator.type] if accelerator else [])]
    if name is not None and name not in available:
        raise SpecError(printable(f"--device is {name}, which this machine lacks. Use {' or '.join(available)}."))
    name = name or available[-1]
    return torch.device(name) if name == "cpu" else torch.device(name, torch.accelerator.current_device_index())


def _load(compiled: Compiled, name: str) -> nn.Module:
    beside = Path(compiled.origin.name or "").parent / os.path.expanduser(name)
    source = str(beside) if os.path.isdir(beside) else os.path.expanduser(name)
    try:
        import transformers

        transformers.logging.disable_progress_bar()
        config = transformers.AutoConfig.from_pretrained(source)
        loader = getattr(transformers, next(iter(config.architectures or ()), ""), transformers.AutoModel)
        model: nn.Module = loader.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")
    except (ImportError, OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        text = f"model is {name}, which cannot be loaded: {cause} To check only the attention, add --no-model."
        raise SpecError(printable(text)) from None
    return model


def _random_batch(model: Any, tokens: int) -> dict[str, Any]:
    config, generator = model.config.get_text_config(), torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        size = model.config.image_size
        return {"pixel_values": torch.randn(1, model.config.num_channels, size, size, generator=generator)}
    limits = (getattr(config, key, None) for key in ("max_position_embeddings", "max_target_positions"))
    tokens = min([tokens, *filter(None, limits)])
    ids = torch.randint(config.vocab_size // 2, (1, tokens), generator=generator)
    if model.main_input_name == "input_features":
        features = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions, generator=generator)
        return {"input_features": features, "decoder_input_ids": ids}
    if model.config.is_encoder_decoder:
        return {"input_ids": ids, "decoder_input_ids": ids[:, tokens // 3 :]}
    if not type(model).__name__.endswith(("ForCausalLM", "LMHeadModel")):
        return {"input_ids": ids}
    positions = torch.cat([torch.arange(size) for size in uneven_documents(tokens)])[None]
    return {"input_ids": ids, "position_ids": positions, "labels": ids}
