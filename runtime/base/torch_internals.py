"""The private names of torch that seqplan uses. tests/runtime/base/test_torch_internals.py tries each of them."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, wraps
from itertools import chain, repeat
from operator import attrgetter
from types import FunctionType
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

Function = TypeVar("Function", bound=Callable[..., Any])
Subclass = TypeVar("Subclass", bound=Tensor)

Operator = torch._ops.OpOverload
"""One overload of an ATen op, as `__torch_dispatch__` is given it."""


def backward_id() -> int:
    """A number for the running backward, or -1. A reentrant checkpoint's inner backward has its own."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    return backward_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running backward has finished. If it fails, the engine drops the callback."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def next_node_number() -> int:
    """Autograd numbers its nodes in the order in which a thread makes them."""
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


def running_node_number() -> int:
    node = torch._C._current_autograd_node()
    return -1 if node is None else int(node._sequence_nr())


def accumulating_leaf() -> Tensor | None:
    """The leaf whose `.grad` autograd is writing at this moment, if any."""
    node: Any = torch._C._current_autograd_node()
    return cast(Tensor, node.variable) if type(node).__name__ == "AccumulateGrad" else None


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The innermost pack and unpack hooks in force. torch 2.7 does not tell, and there they are given whole shards."""
    top = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return None if top is None else top(True)


def subclasses_off() -> AbstractContextManager[None]:
    """Inside, no `__torch_function__` of a tensor subclass is called."""
    context: AbstractContextManager[None] = torch._C.DisableTorchFunctionSubclass()
    return context


def wrapper_tensor(
    cls: type[Subclass],
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Subclass:
    """A tensor of a subclass that has no memory. Native code that asks for its pointer gets an error, and not null."""
    tensor = Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def without_function_mode(kind: type) -> AbstractContextManager[object]:
    """Inside, the innermost `TorchFunctionMode` is off if it is of this kind."""
    overrides: Any = torch.overrides
    return overrides._pop_mode_temporarily() if type(overrides._get_current_function_mode()) is kind else nullcontext()


def called_function(function: Any) -> Any:
    """torch's Python functions give `__torch_function__` whatever now has their name, so a patch would run twice."""
    if type(function) is not FunctionType or function.__globals__.get("__name__", "").startswith("torch."):
        return function
    handler = sys._getframe(2)
    caller = handler.f_back if handler.f_code is torch.overrides.handle_torch_function.__code__ else None
    is_torchs = caller is not None and caller.f_globals.get("__name__", "").startswith("torch.")
    return FunctionType(caller.f_code, caller.f_globals) if caller and is_torchs else function


def no_torch_function() -> Any:
    """The `__torch_function__` of a subclass that only has a `__torch_dispatch__`."""
    return torch._C._disabled_torch_function_impl


def wait_for_op(result: Any) -> None:
    """Await a `c10d` op whose result, or the last of whose results, is its work."""
    work = result[-1] if isinstance(result, tuple) else result
    if isinstance(work, torch.ScriptObject):
        torch.distributed.Work.unbox(work).wait()


def inner_tensors(x: Any) -> list[Tensor]:
    """Those that a tensor subclass wraps, or none."""
    return [getattr(x, name) for name in x.__tensor_flatten__()[0]] if hasattr(x, "__tensor_flatten__") else []


def write_count(x: Tensor) -> int:
    """How often the tensor has been changed in place. Inference tensors keep no count."""
    return 0 if x.is_inference() else x._version


class OpSchema(NamedTuple):
    """What the dispatcher knows of an ATen op.

    name: without the namespace and overload. arguments: their names. written: those that it changes in place.
    composite: it is defined in terms of other ops, and reaches `__torch_dispatch__` only in inference mode.
    """

    namespace: str
    name: str
    overload: str
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    composite: bool


@cache
def op_schema(op: Any) -> OpSchema:
    arguments = op._schema.arguments
    return OpSchema(
        op.namespace,
        op._opname,
        op._overloadname,
        tuple(argument.name for argument in arguments),
        tuple(argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write),
        op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd),
    )


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The module's own tables of pre-hooks and of hooks."""
    return module._forward_pre_hooks, module._forward_hooks


@contextmanager
def with_forward_hooks(module: nn.Module, tables: Sequence[dict[int, Any]]) -> Iterator[None]:
    """Inside, the module has these tables in place of those that `forward_hooks` gives."""
    before = forward_hooks(module)
    vars(module).update(_forward_pre_hooks=tables[0], _forward_hooks=tables[1])
    try:
        yield
    finally:
        vars(module).update(_forward_pre_hooks=before[0], _forward_hooks=before[1])


def backward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return module._backward_pre_hooks, module._backward_hooks


def global_hooks() -> tuple[dict[int, Any], ...]:
    """The tables of the hooks that run with every module."""
    module = torch.nn.modules.module
    forward = module._global_forward_pre_hooks, module._global_forward_hooks
    return *forward, module._global_backward_pre_hooks, module._global_backward_hooks


def own_tensors(module: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    """What stands in the places of the module's own parameters, and of its buffers."""
    parameters, buffers = module._parameters.values(), module._buffers.values()
    return [x for x in parameters if x is not None], [x for x in buffers if x is not None]


def gradient_hooks(x: Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """A tensor's own tables for `register_hook` and `register_post_accumulate_grad_hook`."""
    return x._backward_hooks or {}, x._post_accumulate_grad_hooks or {}


def children_of(module: nn.Module) -> dict[str, Any]:
    """As `named_children`, at a tenth of the cost. A value may be None."""
    return module._modules


CALL_OVERRIDE = "_compiled_call_impl"
"""The attribute that `Module.__call__` calls in place of `call_with_hooks`, if it is set. `Module.compile` sets it."""


def parameters_in(model: nn.Module) -> list[nn.Parameter]:
    """As `parameters()`, at a tenth of the cost. A shared one is listed for each use, and the order is another."""

    def held(table: str, modules: list[Any]) -> list[Any]:
        return [x for each in filter(None, map(attrgetter(table), modules)) for x in each.values() if x is not None]

    modules = level = [model]
    while level := held("_modules", level):
        modules = modules + level
    return held("_parameters", modules)


class Snapshot:
    """Tells cheaply whether a model has gained or lost a module, a hook, an attribute, a class or a kind of weight."""

    _HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        self._attributes = [*map(vars, self._modules)]
        self._children = [module._modules for module in self._modules]
        self._parameters = [module._parameters for module in self._modules if module._parameters]
        tables = [table for module in self._modules for table in (vars(module), module._buffers)]
        self._tensors = [(table, name) for table in tables for name, x in table.items() if isinstance(x, Tensor)]
        self._facts = self._read()

    def is_current(self) -> bool:
        return self._read() == self._facts

    def _read(self) -> list[object]:
        def each(name: str) -> Iterator[Any]:
            return map(dict.get, self._attributes, repeat(name))

        # FSDP2 swaps each parameter between a DTensor and a plain one.
        kinds = map(type, chain.from_iterable(map(dict.values, self._parameters)))
        plain = (nn.Parameter, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None))
        return [
            *map(type, self._modules),
            *map(len, self._attributes),
            *each(CALL_OVERRIDE),
            *chain.from_iterable(map(dict.values, self._children)),
            *chain.from_iterable(filter(None, chain(global_hooks(), *map(each, self._HOOKS)))),
            *(kind in plain or kind for kind in kinds),
            *(getattr(table.get(name), "requires_grad", None) for table, name in self._tensors),
        ]


def call_with_hooks(module: nn.Module) -> Callable[..., Any]:
    return module._call_impl


def is_compiled_wrapper(module: nn.Module) -> bool:
    """Whether the module is what `torch.compile` returns for one."""
    return "_orig_mod" in module._modules


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside what `torch.compile` returns, or any other as it is."""
    return module._modules.get("_orig_mod") or module


_SUSPENDED: ContextVar[Any] = ContextVar("suspended_compiler", default=None)


def not_traced(function: Function) -> Function:
    """As `torch.compiler.disable`, but `call_traced` can go back, and the compiler is not imported for nothing."""
    frames: Any = torch._C._dynamo.eval_frame

    def switching_off(*args: Any, **kwargs: Any) -> Any:
        # A Python function that is called before this line would be traced.
        callback = frames.set_eval_frame(None)
        token = _SUSPENDED.set(callback or _SUSPENDED.get())
        try:
            return function(*args, **kwargs)
        finally:
            _SUSPENDED.reset(token)
            frames.set_eval_frame(callback)

    skipped = torch._disable_dynamo(switching_off, recursive=False)  # type: ignore[attr-defined]

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (skipped if compiler_is_on() else function)(*args, **kwargs)

    return cast(Function, call)


def compiler_is_on() -> bool:
    """Whether `torch.compile` is tracing the caller, or would trace what it calls."""
    return torch.compiler.is_compiling() or bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())


def suspended_compiler() -> Any:
    """Inside `not_traced`: the `torch.compile` that was in force outside it, or None."""
    return _SUSPENDED.get()


def compiler_of(compiled: Any) -> Any:
    """The `torch.compile` behind a module's `CALL_OVERRIDE`, or behind the module that it returns."""
    if isinstance(compiled, nn.Module):
        return cast(Any, compiled).dynamo_ctx.callback
    return getattr(inspect.getclosurevars(compiled).nonlocals.get("self"), "callback", None)


def call_traced(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Inside `not_traced`, call a function under the `torch.compile` that was in force outside it, if any."""
    return call_under(suspended_compiler(), function, args, kwargs)


def call_under(callback: Any, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a function under what `suspended_compiler` or `compiler_of` has given."""
    if callback is None:
        return function(*args, **kwargs)
    frames: Any = torch._C._dynamo.eval_frame
    before = frames.set_eval_frame(callback)
    try:
        return function(*args, **kwargs)
    finally:
        frames.set_eval_frame(before)


@contextmanager
def compiler_stance(stance: Any = "force_eager") -> Iterator[Any]:
    """Inside, compiled functions run eagerly. Yields the stance from before, which can be passed to go back to it."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if frames is None or stance is None:
        yield None
        return
    before = frames._set_stance(frames.DynamoStance(stance) if isinstance(stance, str) else stance)
    try:
        yield before
    finally:
        frames._set_stance(before)


def is_flex_attention(function: object) -> bool:
    """Whether a function that reaches `__torch_function__` is the op behind `flex_attention`."""
    return type(function).__name__ == "FlexAttentionHOP"


def is_identity_score_mod(score_mod: object) -> bool:
    return score_mod is sys.modules["torch.nn.attention.flex_attention"]._identity


def flex_mask_parts(block_mask: tuple[Any, ...]) -> tuple[Any, Tensor, tuple[int, int]]:
    """Of the tuple that the op gets: its mask function or None, whether it lists each block, and their size."""
    flex, size, mask_mod = sys.modules["torch.nn.attention.flex_attention"], block_mask[-3:-1], block_mask[-1]
    blocks = flex.BlockMask.from_kv_blocks(*block_mask[2:6], BLOCK_SIZE=size).to_dense().bool()
    return None if mask_mod is flex.noop_mask else mask_mod, blocks, size


def without_dispatch_modes() -> AbstractContextManager[object]:
    """Hide some work from the caller's modes, such as the one that records ops for selective checkpointing."""
    context: AbstractContextManager[object] = torch.utils._python_dispatch._disable_current_modes()
    return context


def outside_the_graph(function: Function) -> Function:
    """As `torch.compiler.disable`, without importing the compiler before the first call."""
    return cast(Function, torch._compile._disable_dynamo(function))


def traced(name: str) -> AbstractContextManager[object]:
    """Name a stretch of a profiler's trace. It costs nothing while no profiler runs."""
    return torch.profiler.record_function(name) if torch._C._autograd._profiler_enabled() else nullcontext()


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """In one launch, where the device has such a kernel."""
    torch._foreach_copy_(targets, sources)


def mark_static(x: torch.Tensor) -> None:
    """Keep the compiler from treating the tensor's sizes as dynamic."""
    torch._dynamo.mark_static(x)


def op_has_argument(op: Any, name: str) -> bool:
    """Whether the schema of an op in `torch.ops` has an argument of this name."""
    return any(argument.name == name for argument in op.default._schema.arguments)


def first_order_only(backward: Function) -> Function:
    """For the backward of an autograd function. torch's `once_differentiable` can leave a second derivative at 0."""

    @wraps(backward)
    def checked(*args: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A context-parallel model or attention cannot be differentiated twice. Leave out create_graph, or run "
                "the model inside runtime.without_cp."
            )
        return backward(*args)

    return cast(Function, checked)


def on_backward_error(tell: Callable[[BaseException], None]) -> bool:
    """While a failed backward is unwinding, have `tell` called with its error. False if that cannot be arranged.

    Autograd shows the error to no hook. But a trace function sees it arrive in the frame that started the engine.
    """
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    frame = next((each for each in frames[:4] if each.f_code.co_name == "_engine_run_backward"), None)
    if frame is None or sys.gettrace() is not None:
        return False

    def trace(frame: object, event: str, details: Any) -> None:
        sys.settrace(None)
        tell(details[1] if event == "exception" else RuntimeError("its backward ended early"))

    frame.f_trace, frame.f_trace_lines = trace, False
    sys.settrace(lambda *_: None)
    return True


@contextmanager
def vmap_allowed() -> Iterator[None]:
    """Inside `__torch_dispatch__`, torch has turned off the dispatch keys on which `vmap` runs."""
    core: Any = torch._C
    with ExitStack() as stack:
        for key in ("FuncTorchBatched", "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode"):
            stack.enter_context(core._SetExcludeDispatchKeyGuard(getattr(core.DispatchKey, key), False))
        yield


def graph_is_retained() -> bool:
    """Whether the running backward was asked to keep its graph, so that another may follow."""
    engine: Any = torch._C._autograd
    return bool(engine._get_current_graph_task_keep_graph())


def is_inferring_pipeline_shapes() -> bool:
    """Whether a `PipelineStage` is trying its module on uninitialised memory, to learn the shapes of its outputs."""
    stages = (frame for frame, _ in traceback.walk_stack(None) if "pipelining" in frame.f_globals.get("__name__", ""))
    return any(frame.f_code.co_name in ("_forward_metadata_inference", "_shape_inference") for frame in stages)
