"""Who wrote a function or a hook, and which classes treat each token alone once `proof` has found them unchanged."""

import inspect
from functools import partial
from typing import Any, Literal

from torch import nn

from runtime.base.patching import Override
from runtime.base.torch_internals import backward_hooks, children_of, forward_hooks, global_hooks

# Libraries whose hooks are written for whole tensors, and those whose hooks only move weights and gradients about.
_MODEL_LIBRARIES = ("transformers", "peft", "trl", "diffusers", "sentence_transformers")
_PLUMBING = ("torch", "accelerate", "deepspeed", "lightning", "pytorch_lightning", "lightning_fabric", "runtime")
# They swap a norm, an MLP, a rotary embedding or a scan for a fused kernel of the same meaning.
KERNEL_LIBRARIES = frozenset({"liger_kernel", "apex", "flash_attn", "kernels", "fla", "causal_conv1d", "mamba_ssm"})
LIBRARIES = frozenset((*_MODEL_LIBRARIES, *_PLUMBING, *KERNEL_LIBRARIES, "bitsandbytes", "torchao"))

_ACTIVATIONS = (nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Mish, nn.LeakyReLU, nn.ELU, nn.Softplus)
_TOKENWISE = frozenset(cls.forward for cls in (nn.Linear, nn.Identity, nn.Dropout, nn.Sequential, *_ACTIVATIONS))
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterDict, nn.ParameterList)
_TOKENWISE_NAMES = frozenset(
    {
        "transformers.pytorch_utils.Conv1D",
        "peft.tuners.lora.layer.Linear",
        "peft.tuners.lora.bnb.Linear4bit",
        "peft.tuners.lora.bnb.Linear8bitLt",
        "bitsandbytes.nn.modules.Linear4bit",
        "bitsandbytes.nn.modules.Linear8bitLt",
        "diffusers.models.attention.FeedForward",
        "diffusers.models.activations.GELU",
        "diffusers.models.activations.GEGLU",
        "diffusers.models.activations.SwiGLU",
    }
)


def package_of(value: object) -> str:
    """The top-level package of a Python module, a function, a class, or an object's class."""
    if inspect.isfunction(value):
        name = value.__globals__.get("__name__")
    elif inspect.ismodule(value):
        name = value.__name__
    elif inspect.isclass(value) or inspect.isbuiltin(value) or type(value).__name__ == "cython_function_or_method":
        name = value.__module__ or "builtins"
    else:
        name = type(value).__module__
    return str(name).partition(".")[0]


def packages_of(function: object) -> set[str]:
    """The top-level packages of a callable and of all that it wraps. `functools.wraps` cannot disguise one."""
    packages = set()
    while function is not None:
        if isinstance(function, partial):
            function = function.func
            continue
        function = getattr(function, "__func__", function)
        if not isinstance(function, Override):
            packages.add(package_of(function))
        function = getattr(function, "__wrapped__", getattr(function, "hook", None))
    return packages - {"builtins", "functools", "contextlib"}


def has_transformers_forward(module: nn.Module) -> bool:
    """Whether no other library, such as a trainer's, has put its own `forward` on a transformers module."""
    allowed = {"transformers", *_PLUMBING, *KERNEL_LIBRARIES}
    return all(packages_of(each) <= allowed for each in (type(module).forward, vars(module).get("forward")))


def hooks_on(module: nn.Module) -> list[object]:
    """All that run with the module's forward or backward, global ones too."""
    return [
        hook for table in (*forward_hooks(module), *backward_hooks(module), *global_hooks()) for hook in table.values()
    ]


def has_caller_hooks(module: nn.Module) -> bool:
    return "caller" in map(hook_origin, hooks_on(module))


def is_tensor_parallel_hook(hook: object) -> bool:
    """Whether it takes part in turning a module's plain tensors into DTensors and back."""
    source = str(getattr(hook, "__module__", ""))
    return source.startswith(("torch.distributed.tensor", "runtime.parallel.tensor_parallel"))


def hook_origin(hook: object) -> Literal["plumbing", "library", "caller"]:
    packages, function = packages_of(hook), getattr(hook, "func", hook)
    if inspect.isbuiltin(function) or getattr(function, "__module__", None) == "torch.nn.functional":
        return "caller"  # torch wrote the op, but the caller made it a hook.
    return "plumbing" if packages <= {*_PLUMBING} else "library" if packages <= LIBRARIES else "caller"


def class_name(module: nn.Module) -> str:
    """The full name of the class that defines the module's forward."""
    cls = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    return f"{cls.__module__}.{cls.__name__}"


def is_tokenwise(module: Any) -> bool:
    """Whether the module's own code, apart from its children, maps each vector of the last dim alone."""
    forward, name = type(module).forward, class_name(module)
    if getattr(module, "inplace", False):
        return False
    if forward in (nn.LayerNorm.forward, nn.RMSNorm.forward):
        return len(module.normalized_shape) == 1
    if name.startswith("transformers.models.") and name.endswith("RMSNorm") and not children_of(module):
        return [p.ndim for p in module.parameters()] == [1] and len(inspect.signature(forward).parameters) == 2
    if name in _TOKENWISE_NAMES:
        return not getattr(module, "lora_variant", None)
    return forward in _TOKENWISE or type(module) in _CONTAINERS or name.startswith("transformers.activations.")


def is_stock_experts(module: nn.Module) -> bool:
    """transformers' experts, which take [tokens, width], and each token's experts and their weights."""
    name = class_name(module)
    if not (name.startswith("transformers.") and name.endswith("Experts")):
        return False
    return list(inspect.signature(type(module).forward).parameters)[2:] == ["top_k_index", "top_k_weights"]
