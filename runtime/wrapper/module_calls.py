"""Intercept the calls of the modules that see shards: to name them, to split their input, or to run them as regions."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn

from runtime.base.patching import Args, Forward, Kwargs, patched
from runtime.base.torch_internals import (
    CALL_OVERRIDE,
    call_with_hooks,
    compiler_is_on,
    compiler_of,
    compiler_stance,
    forward_hooks,
    is_compiled_wrapper,
    not_traced,
    with_forward_hooks,
    without_function_mode,
)
from runtime.base.trees import map_tensors, tensors_in
from runtime.sharded_tensor.boundary import GuardData, distribute
from runtime.sharded_tensor.placement import Placement
from runtime.sharded_tensor.tensor import ShardedTensor
from runtime.wrapper.context import CPContext, current_context
from runtime.wrapper.stock import is_tensor_parallel_hook

RunModule = Callable[[CPContext, Forward, Args, Kwargs], object]
"""Runs a module in its own way. It is given the function that runs it as usual."""

Cuts = list[tuple[Tensor, int, Placement]]
"""The whole arguments to split, each with its dim and placement."""


class Owner(Protocol):
    def recomputed_context(self) -> CPContext | None:
        """The context of a module that is given no shard, or None outside the model's forward and backward."""


@dataclass
class ModuleRule:
    """How a module that sees shards is called. By default it runs as it is."""

    shard_inputs: Callable[[CPContext, Args, Kwargs], Cuts] | None = None
    run: RunModule | None = None
    inside_hooks: bool = False
    """`run` gets the module's forward alone, so that its hooks see shards. Otherwise it gets the hooks too."""
    post_process: Callable[[CPContext, object], object] | None = None
    """Changes the result, once the hooks have seen it."""
    has_user_code: bool = False
    """In the module's own forward, or in a hook on it."""


class ModuleCall:
    """Takes the place that `Module.compile` uses, around the hooks. A copy of the module does not inherit it."""

    def __init__(self, owner: Owner, module: nn.Module, label: str, rule: ModuleRule) -> None:
        self.owner = owner
        self.module = module
        self.label = label
        self.rule = rule
        self.compiled_call: Forward | None = vars(module).get(CALL_OVERRIDE)
        vars(module)[CALL_OVERRIDE] = self
        # A module that sees shards cannot be compiled, so the regions in it are.
        source = module if is_compiled_wrapper(module) else self.compiled_call
        is_sequential = isinstance(module, nn.Sequential)
        self.compiler = compiler_of(source) if source is not None and (rule.run is None or is_sequential) else None

    @staticmethod
    def remove(module: nn.Module) -> None:
        if isinstance(call := vars(module).get(CALL_OVERRIDE), ModuleCall):
            del vars(module)[CALL_OVERRIDE]
            if call.compiled_call is not None:
                vars(module)[CALL_OVERRIDE] = call.compiled_call

    def __call__(self, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling():
            return self._intercept_untraced(args, kwargs)
        ctx = current_context()
        if ctx is not None and (run_next_layer := ctx.forward.run_next_layer) is not None:
            return run_next_layer(self.module, self.compiled_call or call_with_hooks(self.module), args, kwargs)
        return self._intercept_untraced(args, kwargs) if compiler_is_on() else self._intercept(args, kwargs)

    def _intercept(self, args: Args, kwargs: Kwargs) -> object:
        call = self.compiled_call or call_with_hooks(self.module)
        ctx = running = current_context()
        if running is None or running.forward.owner is not self.owner:
            shards = [x for x in tensors_in((args, kwargs)) if isinstance(x, ShardedTensor)]
            ctx = current_context(shards) if shards else self.owner.recomputed_context()
        if ctx is None or ctx.forward.owner is not self.owner or ctx.forward.local_depth:
            return call(*args, **kwargs)
        forward = ctx.forward
        outer_compiler = ctx.forward.compiler
        if self.compiler is not None:
            call = call_with_hooks(self.module)
            forward.compiler = self.compiler
        forward.modules.append(self.module)
        ctx.monitor.modules.append(self.label)
        try:
            if ctx is running:
                return self._run(ctx, call, args, kwargs)
            with ctx.activate(), compiler_stance() as forward.stance:  # A recomputation.
                return self._run(ctx, call, args, kwargs)
        except RuntimeError as error:
            if "Cannot access data pointer" not in str(error):
                raise
            raise ValueError(
                f"{self.label} hands a shard to a kernel that reads its memory, which holds only this rank's tokens. "
                f"{ctx.monitor.local_advice()}"
            ) from error
        finally:
            forward.compiler = outer_compiler
            forward.modules.pop()
            ctx.monitor.modules.pop()

    _intercept_untraced = not_traced(_intercept)

    def _run(self, ctx: CPContext, call: Forward, args: Args, kwargs: Kwargs) -> object:
        if ctx.mover is not None and ctx.mover.takes(self.module):
            return ctx.mover.call(ctx, self.module, self, args, kwargs)
        rule = self.rule
        cuts = rule.shard_inputs(ctx, args, kwargs) if rule.shard_inputs else []
        if shards := {id(x): distribute(ctx, x, dim, placement) for x, dim, placement in cuts}:
            args, kwargs = map_tensors(lambda x: shards.get(id(x), x), (args, kwargs))
        if any(isinstance(x, ShardedTensor) for x in tensors_in((args, kwargs))):
            ctx.forward.saw_shards.add(self.module)
        if rule.has_user_code:
            call = partial(_guarded, call)
        if rule.run is None:
            output = call(*args, **kwargs)
        elif rule.inside_hooks:
            output = self._with_forward(partial(rule.run, ctx), call, args, kwargs)
        else:
            output = rule.run(ctx, call, args, kwargs)
        for source, _, _ in cuts:
            if shards[id(source)].shared.writes:
                source.copy_(shards[id(source)])
        return output if rule.post_process is None else rule.post_process(ctx, output)

    def _with_forward(self, body: Forward, call: Forward, args: Args, kwargs: Kwargs) -> object:
        module = self.module
        forward = module.forward
        # Tensor parallelism takes only plain tensors, so its hooks run inside the body.
        inner = [_hooks_in(table, tensor_parallel=True) for table in forward_hooks(module)]
        outer = [_hooks_in(table, tensor_parallel=False) for table in forward_hooks(module)]

        def once(*args: object, **kwargs: object) -> object:
            patch.close()
            if not any(inner):
                return body(forward, args, kwargs)
            with with_forward_hooks(module, inner):
                return body(call_with_hooks(module), args, kwargs)

        with ExitStack() as patch, with_forward_hooks(module, outer) if any(inner) else nullcontext():
            patch.enter_context(patched(module, "forward", once))
            return call(*args, **kwargs)


def _hooks_in(table: dict[int, object], *, tensor_parallel: bool) -> dict[int, object]:
    return OrderedDict((key, hook) for key, hook in table.items() if is_tensor_parallel_hook(hook) == tensor_parallel)


def _guarded(call: Forward, /, *args: object, **kwargs: object) -> object:
    with without_function_mode(GuardData), GuardData():
        return call(*args, **kwargs)
