"""Under `hooks: local`, show a caller's module hooks the rank's own tokens."""

import zlib

from torch import nn

from runtime.base.patching import Forward
from runtime.base.torch_internals import forward_hooks, subclasses_off
from runtime.base.trees import tensors_in
from runtime.sharded_tensor.tensor import ShardedTensor, split_dim
from runtime.wrapper.context import CPContext
from runtime.wrapper.regions import LocalCall


class LocalHook:
    """Stands in for a forward hook of a module that sees shards, and gives it plain local tensors."""

    def __init__(self, hook: Forward) -> None:
        self.hook = hook

    def __call__(self, module: nn.Module, *values: object) -> object:
        shards = [x for x in tensors_in(values) if isinstance(x, ShardedTensor) and x.axis is not None]
        if not shards or not isinstance(ctx := shards[0].context, CPContext):
            return self.hook(module, *values)
        # What it returns takes the place of its last argument.
        lead = next((x for x in tensors_in(values[-1]) if split_dim(x) is not None), shards[0])
        lead = shards[0] if isinstance(values[-1], dict) and isinstance(values[0], tuple) and len(values) == 2 else lead
        with subclasses_off():
            local = LocalCall(ctx, lead, values)
        salt = zlib.crc32(ctx.monitor.where().encode())
        with ctx.forward.on_plain_tensors(), ctx.forward.streams.of_rank(salt):
            return local.results(self.hook(module, *local.values))


def unwrap_hooks(module: nn.Module) -> None:
    for table in forward_hooks(module):
        table.update({key: hook.hook for key, hook in table.items() if isinstance(hook, LocalHook)})
