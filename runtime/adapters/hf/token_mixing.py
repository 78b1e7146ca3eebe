"""Which modules of a transformers model have a split form of their own: mixers, and attention that is not dense."""

from functools import partial

from torch import nn

from runtime.adapters.hf.attention_interface import expand_later, has_latents
from runtime.adapters.hf.compressed import can_split_compressed, is_compressed, run_compressed
from runtime.adapters.hf.internals import is_tested_release
from runtime.adapters.hf.mixers import SPLIT, SPLIT_FILES, has_split_form, is_mixer, is_unchanged, run_mixer
from runtime.adapters.hf.sparse import can_split_sparse, is_sparse, run_sparse
from runtime.base.patching import Forward, override_forward
from runtime.base.torch_internals import not_traced
from runtime.wrapper.proof import Proof
from runtime.wrapper.stock import hook_origin, hooks_on


def install_token_mixing(model: nn.Module) -> None:
    for module in model.modules():
        if is_mixer(module):
            override_forward(module, partial(run_mixer, module))
        elif is_sparse(module):
            override_forward(module, partial(_run_split, run_sparse, module))
        elif is_compressed(module):
            override_forward(module, partial(_run_split, run_compressed, module))
        elif has_latents(module):
            override_forward(module, partial(expand_later, module), "expand_kv")


@not_traced
def _run_split(form: Forward, module: nn.Module, original: Forward, /, *args: object, **kwargs: object) -> object:
    """The override on the forward of attention that has a split form."""
    split = SPLIT.get()
    if split is None or split.module is not module:
        return original(*args, **kwargs)
    return form(split, args, kwargs)


def can_split(module: nn.Module, hooks: str | None, proof: Proof) -> bool:
    """Whether this is a mixer, or such attention, that may run on the rank's plain tensors. hooks: as in the spec."""
    if is_mixer(module):
        is_known = has_split_form(module) and is_unchanged(module, SPLIT_FILES)
    elif is_compressed(module):
        is_known = can_split_compressed(module)
    else:
        is_known = is_sparse(module) and can_split_sparse(module)
    if not (is_known and is_tested_release() and all(map(proof, module.modules()))):
        return False
    origins = {hook_origin(hook) for inner in [*module.modules()][1:] for hook in hooks_on(inner)}
    return "library" not in origins and not ("caller" in origins and hooks != "local")
