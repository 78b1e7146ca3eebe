"""Consecutive layers that are regions run as one: each hands the next its plain local result.

The two ends of a region cost the host as much as a small layer does, so a stock stack pays for them once. Its own loop
only passes the hidden states on, which the tests of each family show.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack

from torch import Tensor, nn

from runtime.base.patching import Args, Forward, Kwargs
from runtime.base.torch_internals import call_under, compiler_stance
from runtime.base.trees import tensors_in
from runtime.wrapper.context import CPContext
from runtime.wrapper.regions import LocalCall


class Chain:
    """The layers of one call of a stack. next_layers: for each layer, the one that may get its local result."""

    def __init__(self, ctx: CPContext, next_layers: Mapping[nn.Module, nn.Module]) -> None:
        self._ctx = ctx
        self.next_layers = next_layers
        self._scope = ExitStack()

    def begin(self, convert: Callable[[Args, Kwargs], LocalCall], call: Forward, args: Args, kwargs: Kwargs) -> object:
        """Run a layer that was given a shard. The ranks keep their own random streams until the chain ends."""
        self._convert = convert
        self._local = convert(args, kwargs)
        self._scope.enter_context(self._ctx.on_own_tokens())
        self._scope.enter_context(compiler_stance(self._ctx.forward.stance))
        local_args, local_kwargs = self._local.values
        self._converted: dict[int, tuple[object, object]] = {}
        for before, after in zip((*args, *kwargs.values()), (*local_args, *local_kwargs.values()), strict=False):
            self._remember(before, after)
        self._others = {name: x for name, x in local_kwargs.items() if name not in kwargs}
        return self._run(self._ctx.forward.modules[-1], call, local_args, local_kwargs)

    def _step(self, module: nn.Module, call: Forward, args: Args, kwargs: Kwargs) -> object:
        """Run the next layer, on the result of the last."""
        if module is not self._expected or not args or args[0] is not self._hidden:
            self.refuse()
        local_args = (self._hidden, *(self._as_local("", x) for x in args[1:]))
        local_kwargs = {name: self._as_local(name, x) for name, x in kwargs.items()}
        return self._run(module, call, local_args, local_kwargs | self._others)

    def refuse(self) -> None:
        self.end()
        raise ValueError(
            f"{self._ctx.monitor.where()} does not hand each layer's result to the next, as its family does. "
            "Give it a forward of your own, so that its layers return shards."
        )

    def end(self) -> None:
        self._ctx.forward.run_next_layer = None
        self._scope.close()

    def _run(self, module: nn.Module, call: Forward, args: Args, kwargs: Kwargs) -> object:
        self._ctx.forward.run_next_layer = None
        self._ctx.forward.saw_shards.add(module)
        output = call_under(self._ctx.forward.compiler, call, args, kwargs)
        self._expected, self._hidden = self.next_layers.get(module), output
        if self._expected is not None and isinstance(output, Tensor):
            self._ctx.forward.run_next_layer = self._step
            return output
        self.end()
        return self._local.results(output, attends=True)

    def _as_local(self, name: str, value: object) -> object:
        if (known := self._converted.get(id(value))) is not None:
            return known[1]
        converted = self._convert((), {name: value}).values[1][name]
        self._remember(value, converted)
        return converted

    def _remember(self, value: object, converted: object) -> None:
        """Masks and rotary tables are shared by many layers, and so are converted once."""
        if not any(x.requires_grad for x in tensors_in(value)):
            self._converted[id(value)] = (value, converted)
