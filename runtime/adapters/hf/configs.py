"""A wrapped model's own copies of its configs, in which its attention function is switched to seqplan's."""

import copy
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from runtime.adapters.hf import attention_interface
from runtime.adapters.hf.internals import Config, implementation_of, is_implementation_key, set_implementation
from runtime.base.patching import OWN_ATTENTION, overrides_off
from runtime.wrapper.proof import Proof


class Configs:
    """Other models may share the originals. Any change to one but of its attention is carried over to its copy."""

    def __init__(self, model: nn.Module) -> None:
        self._model, memo = model, dict[int, Config]()
        self._originals = {m: m.config for m in model.modules() if isinstance(vars(m).get("config"), Config)}
        for module, config in self._originals.items():
            module.config = copy.deepcopy(config, memo)
        originals = {id(config): config for config in self._originals.values()}
        self._pairs = [(config, memo[key], _settings(config)) for key, config in originals.items()]

    def switch(self, parts: Iterable[nn.Module]) -> None:
        """Route the attention of these modules to the plan."""
        attention_interface.register()
        modules = [module for part in parts for module in part.modules() if module in self._originals]
        for module in modules:
            own = implementation_of(module.config)
            vars(module)[OWN_ATTENTION] = "eager" if own == attention_interface.IMPLEMENTATION else own
        for module in modules:
            set_implementation(module.config, attention_interface.IMPLEMENTATION)

    def switch_back(self, part: nn.Module) -> None:
        for module in part.modules():
            if OWN_ATTENTION in vars(module):
                set_implementation(module.config, vars(module).pop(OWN_ATTENTION))

    def follow_originals(self) -> None:
        for original, own, seen in self._pairs:
            for key, value in vars(original).items():
                if _is_setting(key, value) and (key not in seen or seen[key] != value):
                    vars(own)[key], seen[key] = copy.deepcopy(value), copy.deepcopy(value)

    def restore(self) -> None:
        """The model keeps its copies, with the changes that were made to them."""
        self.follow_originals()
        self.switch_back(self._model)


@contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """Inside, the model has its own forward and its own attention."""
    switched = [module for module in model.modules() if OWN_ATTENTION in vars(module)]
    before = [(module.config, implementation_of(module.config)) for module in switched]
    try:
        for module in switched:
            set_implementation(module.config, vars(module)[OWN_ATTENTION])
        with overrides_off(model):
            yield
    finally:
        for config, implementation in before:
            set_implementation(config, implementation)


def check_attention(modules: Iterable[nn.Module], proof: Proof) -> None:
    """seqplan's attention is a softmax under transformers' own masks, so it can stand in for nothing else."""
    for module in modules:
        if OWN_ATTENTION not in vars(module):
            continue
        name = vars(module)[OWN_ATTENTION] or "eager"
        files = [sys.modules[cls.__module__] for cls in type(module).__mro__ if ".models." in cls.__module__]
        eager = [vars(file).get("eager_attention_forward") for file in files if name not in ALL_ATTENTION_FUNCTIONS]
        registered = (ALL_ATTENTION_FUNCTIONS.get(name), ALL_MASK_ATTENTION_FUNCTIONS.get(name))
        for function in filter(None, (*eager, *registered)):
            if not proof.of_function(function):
                raise ValueError(
                    f"{type(module).__name__} has the attention implementation {name!r}, for which "
                    f"{getattr(function, '__name__', 'a function')} is not transformers' own code, or calls a patch. "
                    "seqplan would put softmax attention in its place. Load the model with a stock "
                    "attn_implementation, or call runtime.attention in a model of your own."
                )


def _is_setting(key: str, value: object) -> bool:
    return isinstance(value, (bool, int, float, str, list, tuple, dict, type(None))) and not is_implementation_key(key)


def _settings(config: object) -> dict[str, object]:
    return {key: copy.deepcopy(value) for key, value in vars(config).items() if _is_setting(key, value)}
