"""Consecutive layers that are regions run as one: each hands the next its plain local result.

The two ends of a region cost the host as much as a small layer does, so a stock stack pays for them once. Its own loop
only passes the hidden states on, which the tests of each family show.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Protocol

from torch import Tensor, nn

from runtime.base.patching import Args, Forward, Kwargs
from runtime.base.torch_internals import call_under, compiler_stance
from runtime.base.trees import tensors_in
from runtime.sharded_tensor.tensor import ShardedTensor
from runtime.wrapper.context import CPContext
from runtime.wrapper.regions import LocalCall


class _Converter(Protocol):
    def local_call(self, ctx: CPContext, lead: ShardedTensor, args: Args, kwargs: Kwargs) -> LocalCall: ...

    def local_arguments(self, local: LocalCall) -> tuple[Args, Kwargs]: ...


class Chain:
    """The state of one run of such layers. next_layers: for each layer, the one that gets its result.

    region: the first layer's. lead: the shard that it was given.
    """

    def __init__(
        self, ctx: CPContext, next_layers: Mapping[nn.Module, nn.Module], region: _Converter, lead: ShardedTensor
    ) -> None:
        self._ctx = ctx
        self._next_layers = next_layers
        self._region = region
        self._lead = lead
        self._converted: dict[int, tuple[object, object]] = {}
        self._scope = ExitStack()
        self._hidden: object = lead
        self._expected: nn.Module | None = None

    def begin(self, module: nn.Module, call: Forward, local: LocalCall, given: tuple[Args, Kwargs]) -> object:
        """Run the first layer. The ranks keep their own random streams until the chain ends."""
        self._local = local
        self._ctx.forward.chain = self
        self._scope.enter_context(self._ctx.on_own_tokens())
        self._scope.enter_context(compiler_stance(self._ctx.forward.stance))
        args, kwargs = self._region.local_arguments(local)
        for before, after in zip((*given[0], *given[1].values()), (*args, *kwargs.values()), strict=False):
            if not any(x.requires_grad for x in tensors_in(before)):
                self._converted[id(before)] = (before, after)
        self._others = {name: x for name, x in kwargs.items() if name not in given[1]}
        return self._run(module, call, args, kwargs)

    def step(self, module: nn.Module, call: Forward, args: Args, kwargs: Kwargs) -> object:
        """Run the next layer, on the result of the last."""
        if module is not self._expected or not args or args[0] is not self._hidden:
            self.refuse()
        local_args = (self._hidden, *(self._convert("", x) for x in args[1:]))
        local_kwargs = {name: self._convert(name, x) for name, x in kwargs.items()}
        return self._run(module, call, local_args, local_kwargs | self._others)

    @property
    def is_between_layers(self) -> bool:
        """Whether a call comes from the stack, and not from inside a running layer."""
        return self._expected is not None

    def refuse(self) -> None:
        self.end()
        raise ValueError(
            f"{self._ctx.monitor.where()} does not hand each layer's result to the next, as its family does. "
            "Give it a forward of your own, so that its layers return shards."
        )

    def end(self) -> None:
        self._ctx.forward.chain = None
        self._scope.close()

    def _run(self, module: nn.Module, call: Forward, args: Args, kwargs: Kwargs) -> object:
        self._expected = None
        self._ctx.forward.saw_shards.add(module)
        output = call_under(self._ctx.forward.compiler, call, args, kwargs)
        self._expected, self._hidden = self._next_layers.get(module), output
        if self._expected is not None and isinstance(output, Tensor):
            return output
        self.end()
        return self._local.results(output, attends=True)

    def _convert(self, name: str, value: object) -> object:
        """Masks and rotary tables are shared by many layers, and so are converted once."""
        if (known := self._converted.get(id(value))) is not None:
            return known[1]
        local = self._region.local_call(self._ctx, self._lead, (), {name: value})
        converted = self._region.local_arguments(local)[1][name]
        if not any(x.requires_grad for x in tensors_in(value)):
            self._converted[id(value)] = (value, converted)
        return converted
