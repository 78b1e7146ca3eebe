"""Tell a library's own code from a patch, and which of it treats each token alone."""

import inspect
from functools import partial
from typing import Any, Literal

from torch import nn

from runtime.base.patching import Override
from runtime.base.torch_internals import children_of, forward_hooks

# Libraries whose hooks are written for whole tensors, and those whose hooks only move weights and gradients about.
_MODEL_LIBRARIES = ("transformers", "peft", "trl", "diffusers", "sentence_transformers")
_PLUMBING = ("torch", "accelerate", "deepspeed", "lightning", "pytorch_lightning", "lightning_fabric", "runtime")
# They swap a norm, a linear layer, an MLP or a rotary embedding for a fused kernel of the same meaning.
_KERNEL_LIBRARIES = ("liger_kernel", "bitsandbytes", "torchao", "apex", "flash_attn", "kernels")
_STOCK = frozenset((*_MODEL_LIBRARIES, *_PLUMBING, *_KERNEL_LIBRARIES))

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


def packages_of(function: Any) -> set[str]:
    """The top-level packages of a callable and of all that it wraps. `functools.wraps` cannot disguise one."""
    packages = set()
    while function is not None:
        if isinstance(function, partial):
            function = function.func
            continue
        function = getattr(function, "__func__", function)
        if not isinstance(function, Override):
            module = function.__globals__.get("__name__") if inspect.isfunction(function) else type(function).__module__
            packages.add(str(module).partition(".")[0])
        function = getattr(function, "__wrapped__", getattr(function, "hook", None))
    return packages - {"builtins", "functools", "contextlib"}


def is_stock(function: Any) -> bool:
    return packages_of(function) <= _STOCK


def has_stock_forward(module: nn.Module) -> bool:
    """Whether the module's forward, and each function that has been set on it, is a library's."""
    functions = [x for x in vars(module).values() if inspect.isroutine(x) or isinstance(x, (partial, Override))]
    replaced = vars(module).get("forward")
    return all(map(is_stock, (type(module).forward, replaced, *functions)))


def has_stock_methods(module: nn.Module) -> bool:
    """Whether no method of the module's class has been replaced or added."""
    classes = [cls for cls in type(module).__mro__ if cls.__module__.partition(".")[0] not in (*_PLUMBING, "builtins")]
    methods = (x for cls in classes for name, x in vars(cls).items() if inspect.isfunction(x) and name != "__init__")
    return all(map(is_stock, methods))


def has_transformers_forward(module: nn.Module) -> bool:
    """As `has_stock_forward`, where the patch of a trainer or an adapter does not count as stock."""
    allowed = {"transformers", *_PLUMBING, *_KERNEL_LIBRARIES}
    return all(packages_of(each) <= allowed for each in (type(module).forward, vars(module).get("forward")))


def has_caller_hooks(module: nn.Module) -> bool:
    return any(hook_origin(hook) == "caller" for table in forward_hooks(module) for hook in table.values())


def is_tensor_parallel_hook(hook: Any) -> bool:
    """Whether it takes part in turning a module's plain tensors into DTensors and back."""
    source = str(getattr(hook, "__module__", ""))
    return source.startswith(("torch.distributed.tensor", "runtime.parallel.tensor_parallel"))


def hook_origin(hook: Any) -> Literal["plumbing", "library", "caller"]:
    packages = packages_of(hook)
    return "plumbing" if packages <= {*_PLUMBING} else "library" if packages <= _STOCK else "caller"


def class_name(module: nn.Module) -> str:
    """The full name of the class that defines the module's forward."""
    cls = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    return f"{cls.__module__}.{cls.__name__}"


def is_tokenwise(module: Any) -> bool:
    """Whether the module's own code, apart from its children, maps each vector of the last dim alone."""
    forward, name = type(module).forward, class_name(module)
    if getattr(module, "inplace", False) or not has_stock_forward(module):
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
    if not (name.startswith("transformers.") and name.endswith("Experts") and has_stock_forward(module)):
        return False
    return list(inspect.signature(type(module).forward).parameters)[2:] == ["top_k_index", "top_k_weights"]
