"""Prove that a module runs nothing but its library's own code, on plain weights of its own.

A fast path goes around the sharded tensor, so it needs this proof. Whatever the proof cannot follow runs on shards.
It notes each name that it has looked up, so that one pass over those tells whether it still holds.
"""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from operator import is_
from types import CodeType, FunctionType, ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runtime.base.patching import Override
from runtime.base.torch_internals import own_tensors
from runtime.comm.dtensor import is_dtensor
from runtime.wrapper.quantized import is_tokenwise_weight
from runtime.wrapper.stock import KERNEL_LIBRARIES, LIBRARIES, package_of, packages_of

# The code that does a model's arithmetic. The proof follows each name that it uses. Other code of a library, such as
# its logging, is taken as it is.
_MODEL_CODE = (
    *("transformers.models.", "transformers.activations", "transformers.pytorch_utils", "transformers.loss."),
    *("transformers.integrations.moe", "transformers.integrations.sdpa_attention", "transformers.modeling_layers"),
    *("peft.tuners.lora.", "diffusers.models.", "bitsandbytes.nn."),
    *(f"torch.nn.modules.{name}" for name in ("linear", "activation", "normalization", "dropout", "sparse", "conv")),
)
_NEVER_IN_FORWARD = frozenset({"__init__", "_init_weights", "reset_parameters", "extra_repr", "__repr__"})
_ACTIVATIONS = (F.gelu, F.silu, F.relu, F.mish, F.softplus, torch.tanh, torch.sigmoid, torch.relu)
# The entry that a model selects from these is proved by `adapters.hf.configs.check_attention`.
_SELECTED = ("AttentionInterface", "AttentionMaskInterface")
_TRUSTED = (
    LIBRARIES | sys.stdlib_module_names | {"numpy", "typing_extensions", "huggingface_hub", "packaging", "einops"}
)

Namespace = Mapping[str, object]


class Proof:
    def __init__(self) -> None:
        self._namespaces: list[dict[str, object]] = []
        self._names: list[str] = []
        self._values: list[object] = []
        self._tables: list[Namespace] = []
        self._contents: list[object] = []
        self._functions: dict[object, bool] = {}
        self._classes: dict[type, bool] = {}
        self._modules: dict[nn.Module, bool] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copied model is proved anew."""
        return type(self), ()

    def __call__(self, module: nn.Module) -> bool:
        """Of the module alone, without its children and its hooks."""
        return self.of_code(module) and _has_plain_data(module)

    def of_code(self, module: nn.Module) -> bool:
        if module not in self._modules:
            names = [name for name, value in vars(module).items() if callable(value)]
            own = [self._of_attribute(self._read(vars(module), name)) for name in names if not name.startswith(_OURS)]
            self._modules[module] = self._of_class(type(module)) and all(own)
        return self._modules[module]

    def of_function(self, function: object) -> bool:
        """Whether a callable is a library's, and so is all that it wraps and all that its arithmetic calls."""
        function = getattr(function, "__func__", function)
        if isinstance(function, (Override, partial)):
            return self.of_function(function.func if isinstance(function, partial) else function.__wrapped__)
        if isinstance(function, nn.Module):  # `kernels` turns each function that it may replace into one.
            forwards = (type(function).forward, self._read(vars(function), "forward"))
            return all(self.of_function(each) for each in forwards if each is not None)
        if not isinstance(function, FunctionType):
            return package_of(function) in _TRUSTED
        if function not in self._functions:
            self._functions[function] = True  # For a function that reaches itself.
            self._functions[function] = self._follow(function)
        return self._functions[function]

    def still_holds(self) -> bool:
        values, contents = map(dict.get, self._namespaces, self._names), self._read_tables(self._tables)
        same_size = len(contents) == len(self._contents)
        return same_size and all(map(is_, contents, self._contents)) and all(map(is_, values, self._values))

    def _read(self, namespace: dict[str, object], name: str) -> object:
        self._namespaces.append(namespace)
        self._names.append(name)
        self._values.append(namespace.get(name))
        return self._values[-1]

    def _read_all(self, table: Namespace) -> list[object]:
        """A class or a registry may gain entries too."""
        contents = self._read_tables([table])
        if not any(each is table for each in self._tables):
            self._tables.append(table)
            self._contents += contents
        return contents

    @staticmethod
    def _read_tables(tables: Iterable[Namespace]) -> list[object]:
        return [value for table in tables for value in table.values()]

    def _of_attribute(self, value: object) -> bool:
        """A function of torch's own may do anything, such as a softmax over the tokens."""
        inner = value.func if isinstance(value, partial) else value
        if package_of(inner) == "torch" and inspect.isroutine(inner) and not inspect.ismethod(inner):
            return inner in _ACTIVATIONS or not (inspect.isbuiltin(inner) or inner.__module__.startswith("torch.nn"))
        return self.of_function(value)

    def _of_class(self, cls: type) -> bool:
        """Its `forward`, each method that this may reach, and each that the model's own file defines."""
        if cls not in self._classes:
            self._classes[cls] = True  # For a class that reaches itself.
            bases = [base for base in cls.__mro__ if base not in nn.Module.__mro__]
            names = {name for base in bases if base.__module__.startswith(_MODEL_CODE) for name in vars(base)}
            names = {"forward", "__call__"} | (set() if hasattr(cls, "from_pretrained") else names - _NEVER_IN_FORWARD)
            verdicts, left = [], list(names)
            while left:
                name = left.pop()
                for base, function in _definitions(bases, name):
                    verdicts.append(self.of_function(function) and _is_in_place(function, name, base))
                    left += (found := _names_in(function) - names - _NEVER_IN_FORWARD)
                    names |= found
            for base in bases:
                if base.__module__.startswith(_MODEL_CODE) or package_of(base) not in LIBRARIES:
                    self._read_all(vars(base))
            self._classes[cls] = all(verdicts)
        return self._classes[cls]

    def _follow(self, function: FunctionType) -> bool:
        if not packages_of(function) <= _TRUSTED:
            return False
        inner = [value for value in _closure(function) if isinstance(value, FunctionType)]
        verdicts = [self.of_function(each) for each in (*inner, *filter(None, [vars(function).get("__wrapped__")]))]
        if str(function.__globals__.get("__name__")).startswith(_MODEL_CODE):
            names = _names_of(function.__code__)
            verdicts.append(self._of_names(function.__globals__, names, set()))
            verdicts += [self._of_registry(value) for value in _closure(function) if isinstance(value, Mapping)]
        return all(verdicts)

    def _of_names(self, namespace: dict[str, object], names: set[str], seen: set[ModuleType]) -> bool:
        """Code does not say whose attribute a name is, so each is tried in each Python module that the code names."""
        verdicts = []
        for name in names & namespace.keys():
            value = namespace[name]
            if isinstance(value, ModuleType):
                if value not in seen and value.__name__.partition(".")[0] not in sys.stdlib_module_names:
                    seen.add(value)
                    self._read(namespace, name)
                    verdicts.append(package_of(value) in _TRUSTED and self._of_names(vars(value), names, seen))
            elif isinstance(value, Mapping):
                verdicts.append(package_of(self._read(namespace, name)) in _TRUSTED and self._of_registry(value))
            elif callable(value):
                verdicts.append(self.of_function(self._read(namespace, name)) and _is_in_place(value, name))
        return all(verdicts)

    def _of_registry(self, registry: Namespace) -> bool:
        if type(registry).__name__ in _SELECTED:
            return True
        parts = (registry, *getattr(registry, "__dict__", {}).values(), *vars(type(registry)).values())
        entries = [entry for part in parts if isinstance(part, dict) for entry in self._read_all(part)]
        classes = [each for each in entries if isinstance(each, type) and issubclass(each, nn.Module)]
        return all(map(self._of_class, classes)) and all(map(self.of_function, filter(callable, entries)))


# The wrapper's own interceptor.
_OURS = ("_compiled_call_impl", "_seqplan")


def _has_plain_data(module: nn.Module) -> bool:
    """A region leaves each weight this rank's part of its gradient. Only the model's parameters are averaged later."""
    parameters, buffers = own_tensors(module)
    attributes = {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}
    others = [*buffers, *attributes.values()]
    is_plain = all(type(x) is nn.Parameter or is_dtensor(x) or is_tokenwise_weight(module, x) for x in parameters)
    return is_plain and not any(x.requires_grad for x in others) and not {"weight", "bias"} & attributes.keys()


def _definitions(classes: list[type], name: str) -> Iterator[tuple[type, object]]:
    for cls in classes:
        value = vars(cls).get(name)
        value = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
        if callable(value) and not isinstance(value, type):
            yield cls, value


def _is_in_place(function: object, name: str, cls: type | None = None) -> bool:
    """One function of a library may have been put in the place of another. A fused kernel has a name of its own."""
    if not inspect.isroutine(function) or packages_of(function) & KERNEL_LIBRARIES:
        return True
    if cls is not None:
        owner = inspect.unwrap(function).__qualname__.partition(".")[0]
        return owner == cls.__name__ or owner == f"_default{name}" or not cls.__module__.startswith(_MODEL_CODE)
    return function.__name__.replace("_", "").endswith(name.replace("_", "")) or package_of(function) not in LIBRARIES


def _closure(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # It has not been filled yet.
            continue


def _names_in(function: object) -> set[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)  # type: ignore[arg-type]
    return set() if code is None else _names_of(code)


def _names_of(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_of(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
