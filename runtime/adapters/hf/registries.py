"""Prove what a transformers model selects from a registry: its attention function, its masks and its loss."""

import sys
from collections.abc import Iterable

from torch import nn
from transformers import PreTrainedModel
from transformers.loss import loss_utils
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from runtime.adapters.hf.internals import OWN_LOSS, loss_function_of
from runtime.base.patching import OWN_ATTENTION
from runtime.wrapper.proof import Proof


def check_attention(modules: Iterable[nn.Module], proof: Proof) -> None:
    """seqplan's attention is a softmax under transformers' own masks, so it can stand in for nothing else."""
    for module in modules:
        if OWN_ATTENTION not in vars(module):
            continue
        name = vars(module)[OWN_ATTENTION] or "eager"
        files = [sys.modules[cls.__module__] for cls in type(module).__mro__ if ".models." in cls.__module__]
        eager = [vars(file).get("eager_attention_forward") for file in files if name not in ALL_ATTENTION_FUNCTIONS]
        for function in filter(
            None, (*eager, ALL_ATTENTION_FUNCTIONS.get(name), ALL_MASK_ATTENTION_FUNCTIONS.get(name))
        ):
            if not proof.of_function(function):
                raise ValueError(
                    f"{type(module).__name__} has the attention implementation {name!r}, for which "
                    f"{getattr(function, '__name__', 'a function')} is not transformers' own code, or calls a patch. "
                    "seqplan would put softmax attention in its place. Load the model with a stock "
                    "attn_implementation, or call runtime.attention in a model of your own."
                )


def has_its_own_loss(model: PreTrainedModel, proof: Proof) -> bool:
    """Whether `loss_function` is the unchanged one that transformers gives a model of this class."""
    stock = next(cls.__name__ for cls in type(model).__mro__ if cls.__module__.startswith("transformers."))
    kind = next((kind for kind in loss_utils.LOSS_MAPPING if kind in stock), "ForCausalLM")
    function = loss_function_of(model)
    is_in_place = kind != "ForCausalLM" or function is loss_utils.ForCausalLMLoss
    is_selected = OWN_LOSS not in vars(model) and function is loss_utils.LOSS_MAPPING[kind]
    return is_selected and is_in_place and proof.of_function(function)
