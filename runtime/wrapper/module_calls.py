"""Intercept the calls of the modules that see shards: to name them, to split their input, or to run them as regions."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from runtime.base.patching import Forward
from runtime.base.torch_internals import (
    CALL_OVERRIDE,
    call_with_hooks,
    compiler_of,
    compiler_stance,
    forward_hooks,
    is_compiled_wrapper,
    not_traced,
    with_forward_hooks,
)
from runtime.base.trees import map_tensors, tensors_in
from runtime.sharded_tensor.boundary import distribute
from runtime.sharded_tensor.placement import Placement
from runtime.sharded_tensor.tensor import ShardedTensor
from runtime.wrapper.context import CURRENT, Batch
from runtime.wrapper.regions import Args, Kwargs
from runtime.wrapper.stock import is_tensor_parallel_hook

Body = Callable[[Batch, Forward, Args, Kwargs], Any]
"""Runs a module in its own way. It is given the function that runs it as usual."""

Cut = Callable[[Batch, Args, Kwargs], list[tuple[Tensor, int, Placement]]]
"""Picks the whole arguments to split, each with its dim and placement."""


class Owner(Protocol):
    def batch_without_shards(self) -> Batch | None:
        """The batch of a module that is given no shard, or None outside the model's forward and backward."""


@dataclass
class ModuleRule:
    """inside_hooks: `body` gets the module's forward, so that its hooks see shards. Else it gets the hooks too.

    after: changes the result, once the hooks have seen it.
    """

    cut: Cut | None = None
    body: Body | None = None
    inside_hooks: bool = False
    after: Callable[[Batch, Any], Any] | None = None


class ModuleCall:
    """Takes the place that `Module.compile` uses, around the hooks. A copy of the module does not inherit it."""

    def __init__(self, owner: Owner, module: nn.Module, label: str, rule: ModuleRule) -> None:
        self.owner, self.module, self.label, self.rule = owner, module, label, rule
        self.compiled: Forward | None = vars(module).get(CALL_OVERRIDE)
        vars(module)[CALL_OVERRIDE] = self
        # A module that sees shards cannot be compiled, so the regions in it are.
        source = module if is_compiled_wrapper(module) else self.compiled
        is_sequential = isinstance(module, nn.Sequential)
        self.compiler = compiler_of(source) if source is not None and (rule.body is None or is_sequential) else None

    @staticmethod
    def remove(module: nn.Module) -> None:
        if isinstance(call := vars(module).get(CALL_OVERRIDE), ModuleCall):
            del vars(module)[CALL_OVERRIDE]
            if call.compiled is not None:
                vars(module)[CALL_OVERRIDE] = call.compiled

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        batch = None if torch.compiler.is_compiling() else CURRENT.get()
        if batch is not None and batch.chain is not None and batch.chain.is_between_layers:
            return batch.chain.step(self.module, self.compiled or call_with_hooks(self.module), args, kwargs)
        return _intercept(self, args, kwargs)

    def run(self, batch: Batch, call: Forward, args: Args, kwargs: Kwargs) -> Any:
        rule = self.rule
        cut = [(each[0], distribute(batch, *each)) for each in rule.cut(batch, args, kwargs)] if rule.cut else []
        if shards := {id(source): shard for source, shard in cut}:
            args, kwargs = map_tensors(lambda x: shards.get(id(x), x), (args, kwargs))
        if any(isinstance(x, ShardedTensor) for x in tensors_in((args, kwargs))):
            batch.forward.saw_shards.add(self.module)
        if rule.body is None:
            output = call(*args, **kwargs)
        elif rule.inside_hooks:
            output = self._with_forward(partial(rule.body, batch), call, args, kwargs)
        else:
            output = rule.body(batch, call, args, kwargs)
        for source, shard in cut:
            if shard.shared.writes:
                source.copy_(shard)
        return output if rule.after is None else rule.after(batch, output)

    def _with_forward(self, body: Callable[..., Any], call: Forward, args: Args, kwargs: Kwargs) -> Any:
        attributes, forward = vars(self.module), self.module.forward
        before, module = attributes.get("forward"), self.module
        # Tensor parallelism takes only plain tensors, so its hooks run inside the body.
        inner, outer = (
            [
                OrderedDict((k, h) for k, h in t.items() if is_tensor_parallel_hook(h) == inside)
                for t in forward_hooks(module)
            ]
            for inside in (True, False)
        )

        def restore() -> None:
            attributes.pop("forward", None)
            attributes.update({} if before is None else {"forward": before})

        def once(*args: Any, **kwargs: Any) -> Any:
            restore()
            if not any(inner):
                return body(forward, args, kwargs)
            with with_forward_hooks(module, inner):
                return body(call_with_hooks(module), args, kwargs)

        attributes["forward"] = once
        try:
            with with_forward_hooks(module, outer) if any(inner) else nullcontext():
                return call(*args, **kwargs)
        finally:
            restore()


@not_traced
def _intercept(intercepted: ModuleCall, args: Args, kwargs: Kwargs) -> Any:
    module, current = intercepted.module, CURRENT.get()
    call = intercepted.compiled or call_with_hooks(module)
    batch: Any = current
    if current is None or current.forward.owner is not intercepted.owner:
        shard = next((x for x in tensors_in((args, kwargs)) if isinstance(x, ShardedTensor)), None)
        batch = intercepted.owner.batch_without_shards() if shard is None else shard.context
    if not isinstance(batch, Batch) or batch.forward.owner is not intercepted.owner or batch.forward.local_depth:
        return call(*args, **kwargs)
    forward = batch.forward
    call = call if intercepted.compiler is None else call_with_hooks(module)
    outer, forward.compiler = forward.compiler, intercepted.compiler or forward.compiler
    forward.modules.append(module)
    batch.monitor.modules.append(intercepted.label)
    try:
        if batch is current:
            return intercepted.run(batch, call, args, kwargs)
        with ExitStack() as stack:  # A recomputation.
            stack.enter_context(batch.in_force())
            forward.stance = stack.enter_context(compiler_stance())
            return intercepted.run(batch, call, args, kwargs)
    except RuntimeError as error:
        if "Cannot access data pointer" not in str(error):
            raise
        raise ValueError(
            f"{intercepted.label} hands a shard to a kernel that reads its memory, which holds only this rank's "
            f"tokens. {batch.monitor.local_advice()}"
        ) from error
    finally:
        forward.compiler = outer
        forward.modules.pop()
        batch.monitor.modules.pop()
