"""Latent attention in transformers' models: hand attention the latents, and not the keys and values made of them."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from runtime.adapters.hf.internals import implementation_of
from runtime.base.patching import Forward
from runtime.wrapper.stock import class_name, has_transformers_forward, hooks_on

# Their forward passes what `expand_kv` returns straight to attention.
_CLASSES = ("transformers.models.deepseek_v3.modeling_deepseek_v3.DeepseekV3Attention",)


class Latents(NamedTuple):
    """Stands in for the keys. latent, rope: [batch, 1, tokens, dim]. expand: makes the keys and values."""

    latent: Tensor
    rope: Tensor
    expand: Forward

    def shaped_like_keys(self, module: Any, query: Tensor) -> tuple[Tensor, Tensor]:
        """Views that cost nothing, for code that reads only the shapes."""
        one = self.latent[..., :1]
        return one.expand(-1, query.shape[1], -1, query.shape[3]), one.expand(-1, query.shape[1], -1, module.v_head_dim)


def has_latents(module: nn.Module) -> bool:
    return class_name(module) in _CLASSES and hasattr(module, "expand_kv")


def expand_later(module: Any, implementation: str, original: Forward, latent: Tensor, rope: Tensor) -> object:
    """The override on `expand_kv`. implementation: the name of the attention function that understands its result."""
    from_stock = has_transformers_forward(module) and getattr(original, "__module__", "").startswith("transformers.")
    if from_stock and implementation_of(module.config) == implementation:
        return Latents(latent, rope, original), None
    return original(latent, rope)


def up_projection(module: Any) -> Tensor | None:
    """The weight that makes keys and values, or None where more than a product with it happens, as under LoRA or TP."""
    linear = module.kv_b_proj
    is_plain = type(linear) is nn.Linear and linear.bias is None and "forward" not in vars(linear)
    return linear.weight if is_plain and type(linear.weight) is nn.Parameter and not hooks_on(linear) else None
