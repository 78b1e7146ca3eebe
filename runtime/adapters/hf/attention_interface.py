"""The attention and mask functions through which a transformers model reaches its plan."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from runtime.adapters.hf.context import RUN_KEYWORD, Run
from runtime.base.patching import OWN_ATTENTION

# transformers reads meaning into substrings of this name, such as "flash" and "sdpa".
IMPLEMENTATION = "seqplan"

# Keywords that pass through attention on their way to other parts of a model.
_PASSING = frozenset(
    {"position_ids", "use_cache", "output_hidden_states", "output_router_logits", "return_dict", "token_type_ids"}
)


class MaskNote(NamedTuple):
    """What the model asked of its mask, to be checked against the plan. overlaid: it added a rule of its own."""

    window: int | None
    overlaid: bool


def switch_attention(model: PreTrainedModel) -> None:
    """Route the model's attention here. It gets its own config, as other models may share the one it has."""
    AttentionInterface.register(IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(IMPLEMENTATION, _mask)
    copies: dict[int, Any] = {}
    for module in model.modules():
        if "config" in vars(module):
            module.config = copy.deepcopy(module.config, copies)
            own = getattr(module.config, "_attn_implementation", IMPLEMENTATION)
            vars(module)[OWN_ATTENTION] = "eager" if own == IMPLEMENTATION else own
    model.set_attn_implementation(IMPLEMENTATION)


def _mask(*, local_size: int | None = None, use_vmap: bool = False, **sizes: Any) -> MaskNote:
    return MaskNote(local_size, use_vmap)


# The compiler would trace into the planner's numpy, and fail there.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    label, run = type(module).__name__, others.pop(RUN_KEYWORD, None)
    if isinstance(attention_mask, Run):
        run, attention_mask = attention_mask, None
    if not isinstance(run, Run):
        raise ValueError(f"{label} belongs to a context-parallel model, and ran outside it. Call the model itself.")
    if module not in run.kinds:
        raise ValueError(f"{label} is not among the attention modules of the plan. Change the model before apply.")
    if module in run.biases:
        del others["position_bias"]
    given = [name for name, option in others.items() if option is not None and option is not False]
    if unknown := [name for name in given if name not in _PASSING]:
        raise ValueError(f"{label} passes {', '.join(unknown)} to attention, which seqplan cannot honour.")
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    name = run.kinds[module]
    layer = run.compiled.spec.attention[name]
    note = MaskNote(None, False) if attention_mask is None and not causal else attention_mask
    if not isinstance(note, MaskNote) or note.overlaid:
        raise ValueError(f"{label} is given a mask of the model's own making, which the plan does not describe.")
    if name not in run.compiled.masks:
        # A two-sided window of transformers leaves the query's own key out of its count.
        window = note.window and note.window + (not causal)
        fits = window == layer.window and sliding_window in (None, note.window, window)
        if causal != (layer.mask == "causal") or not fits:
            raise ValueError(
                f"{label} asks for is_causal={causal} and a window of {note.window or sliding_window}, but "
                f"attention.{name} is {layer.mask} with a window of {layer.window}. Change the config before apply."
            )
    real = run.key_masks.get(str(layer.kv_sequence))
    scores = {"bias": run.biases.get(module), "mask": None if real is None else real[:, None, None]}
    out = run.attention(
        module, query, key, value, scale=scaling, dropout=dropout, softcap=softcap, sinks=s_aux, **scores
    )
    return out.transpose(1, 2), None
