"""Local regions: modules that run on plain tensors of the rank's tokens, at stock speed and under `torch.compile`."""

import zlib
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any

from torch import Tensor, nn

from runtime.base.patching import Args, Forward, Kwargs
from runtime.base.torch_internals import call_under, compiler_stance, subclasses_off, write_count
from runtime.base.trees import map_tensors, tensors_in
from runtime.sharded_tensor.boundary import Part, as_input, from_local, to_local, to_whole
from runtime.sharded_tensor.placement import Placement
from runtime.sharded_tensor.rules.indexing import check_indices
from runtime.sharded_tensor.tensor import ShardedTensor, is_sharded, split_dim
from runtime.wrapper.context import CPContext


class LocalCall:
    """One call on local tensors: it converts the arguments, and then the results back.

    lead: the shard whose tokens the call works on. by_token: the whole arguments to cut like it, and their dims.
    """

    def __init__(
        self,
        ctx: CPContext,
        lead: Any,
        values: object,
        by_token: Collection[tuple[Tensor, int]] = (),
        placement: Placement | None = None,
    ) -> None:
        self.ctx, self.dim, self.placement, self.shape = ctx, lead.axis, placement or lead.placement, lead.shape
        self._records = [(each, len(each)) for each in ctx.recorded_outputs()]
        dims = {id(x): dim for x, dim in by_token}
        self._parts: dict[int, Part] = {}
        inputs: dict[int, Any] = {}
        for x in tensors_in(values):
            if (dim := dims.get(id(x), split_dim(x))) is not None:
                own = x.placement if isinstance(x, ShardedTensor) and x.axis is not None else self.placement
                alike = own.table is self.placement.table and own.size == self.placement.size
                self._parts[id(x)] = (dim, self.placement if alike else own)
            elif is_sharded(x) or x.requires_grad:
                self._parts[id(x)] = None
            else:
                continue
            inputs[id(x)] = x
        local = to_local(ctx, [*inputs.values()], [*self._parts.values()], filler=True)
        self._inputs, self._locals = inputs, dict(zip(inputs, local, strict=True))
        self._writes = [*map(write_count, local)]
        self._shards: dict[int, Tensor] = {id(y): x for x, y in zip(inputs.values(), local, strict=True)}
        self.values = map_tensors(lambda x: self._locals.get(id(x), x), values)
        self._unchanged = {id(x) for x in tensors_in(self.values)} - self._shards.keys()

    def results(self, values: object, *, attends: bool = False) -> Any:
        """Local results as shards. An argument that was changed in place is changed outside too."""
        for (key, local), writes in zip(self._locals.items(), self._writes, strict=True):
            if write_count(local) != writes and (part := self._parts[key]) is not None:
                self._inputs[key].copy_(from_local(self.ctx, local, *part))
        self._writes = [*map(write_count, self._locals.values())]
        for record, before in self._records:
            record[before:] = map_tensors(lambda y: y if is_sharded(y) else self._shard(y, attends), record[before:])
        return map_tensors(lambda y: self._shard(y, attends), values)

    def _shard(self, y: Tensor, attends: bool) -> Tensor:
        if id(y) in self._unchanged or y.shape == (0,):
            return y
        if id(y) not in self._shards:
            self._shards[id(y)] = from_local(self.ctx, y, *self._part_of(y), attends=attends)
            self._locals[-id(y)], self._parts[-id(y)] = y, None  # Its id must stay its own.
            self._writes.append(write_count(y))
        return self._shards[id(y)]

    def _part_of(self, y: Tensor) -> tuple[int, Placement]:
        """A result has the tokens where the argument has them, or joined with the dims before them."""
        dim, tokens, rows = self.dim, max(self.placement.count, 1), prod(self.shape[: self.dim])
        in_place = y.ndim > dim and y.shape[dim] == tokens
        joined = y.ndim == len(self.shape) - dim and y.shape[0] == rows * tokens
        if in_place and (y.ndim >= len(self.shape) or not joined or (y.shape[:dim] == self.shape[:dim] and rows > 1)):
            return dim, self.placement
        if joined:
            return 0, self.placement.tiled(rows)
        raise ValueError(
            f"{self.ctx.monitor.where()} is given this rank's {tokens} tokens in dim {dim}, and gives back shape "
            f"{list(y.shape)}. Code on local tensors must keep one entry for each token. Let it see whole tensors: "
            "take it out of `local`, or for a hook write `hooks: whole`."
        )


class Region:
    """Runs a module that maps each vector of its first argument's last dim alone."""

    attends = False
    draws = False
    """It may draw random numbers."""
    is_movable = True
    """Its result for a document does not depend on the rest of the batch, nor on where in it the document lies."""
    hooked = False
    """A caller's hook in it may, and perhaps on some ranks only."""

    def __call__(self, ctx: CPContext, call: Forward, args: Args, kwargs: Kwargs) -> object:
        with subclasses_off():
            lead = next(tensors_in((args, kwargs)), None)
            fits = isinstance(lead, ShardedTensor) and lead.axis is not None and self.accepts(ctx, lead, args, kwargs)
        if not (fits and isinstance(lead, ShardedTensor)):
            return self.fallback(ctx, call, args, kwargs)
        return self.enter(ctx, lead, call, args, kwargs)

    def enter(self, ctx: CPContext, lead: ShardedTensor, call: Forward, args: Args, kwargs: Kwargs) -> object:
        local = self.local_call(ctx, lead, args, kwargs)
        with ctx.forward.on_plain_tensors(), self._stream(ctx):
            return self.run(local, lambda *a, **k: self._compiled(ctx, call, a, k), args, kwargs)

    def local_call(self, ctx: CPContext, lead: ShardedTensor, args: Args, kwargs: Kwargs) -> LocalCall:
        with subclasses_off():
            by_token = self.by_token(lead, args, kwargs)
            return LocalCall(ctx, lead, (args, kwargs), by_token, self.placement(ctx, lead))

    def accepts(self, ctx: CPContext, lead: ShardedTensor, args: Args, kwargs: Kwargs) -> bool:
        return lead.axis != lead.ndim - 1

    def placement(self, ctx: CPContext, lead: ShardedTensor) -> Placement:
        """The one in which the module gets its tokens."""
        return lead.placement

    def fallback(self, ctx: CPContext, call: Forward, args: Args, kwargs: Kwargs) -> object:
        return call(*args, **kwargs)

    def by_token(self, lead: ShardedTensor, args: Args, kwargs: Kwargs) -> list[tuple[Tensor, int]]:
        """The whole arguments that have a value for each token, and the dim in which they do."""
        return []

    def run(self, local: LocalCall, call: Forward, args: Args, kwargs: Kwargs) -> object:
        """args, kwargs: as they were given. The local ones are `local.values`."""
        return local.results(call(*local.values[0], **local.values[1]), attends=self.attends)

    def _stream(self, ctx: CPContext) -> AbstractContextManager[None]:
        if self.draws or self.hooked:
            return ctx.forward.streams.of_rank(None if self.draws else zlib.crc32(ctx.monitor.where().encode()))
        return nullcontext()

    @staticmethod
    def _compiled(ctx: CPContext, call: Forward, args: Args, kwargs: Kwargs) -> object:
        forward = ctx.forward
        if forward.compiler is not None and isinstance(next(reversed(forward.modules), None), nn.Sequential):
            call, args = _enter, (call, *args)
        with compiler_stance(forward.stance):
            return call_under(forward.compiler, call, args, kwargs)


def _enter(call: Forward, /, *args: object, **kwargs: object) -> object:
    """The compiler begins no graph in torch's own code, but follows one into it."""
    return call(*args, **kwargs)


class TensorParallelRegion(Region):
    """For a module whose weights are DTensors, which take only plain tensors."""

    def fallback(self, ctx: CPContext, call: Forward, args: Args, kwargs: Kwargs) -> object:
        args, kwargs = map_tensors(to_whole, (args, kwargs))
        return map_tensors(as_input, call(*args, **kwargs))


class EmbeddingRegion(Region):
    """For an embedding. rows: the size of its table, or None if the indices have been checked on the host."""

    def __init__(self, *, rows: int | None) -> None:
        self.rows = rows

    def accepts(self, ctx: CPContext, lead: ShardedTensor, args: Args, kwargs: Kwargs) -> bool:
        if self.rows is not None:
            check_indices(ctx.monitor, lead, 0, self.rows, "the embedding table")
        return True


class DeclaredRegion(Region):
    """For a module that the spec's `local` names. Its whole arguments with a value for each token are cut too."""

    attends = draws = True

    def accepts(self, ctx: CPContext, lead: ShardedTensor, args: Args, kwargs: Kwargs) -> bool:
        return True

    def by_token(self, lead: ShardedTensor, args: Args, kwargs: Kwargs) -> list[tuple[Tensor, int]]:
        dim, size = lead.axis or 0, lead.placement.size
        tensors = (x for x in tensors_in((args, kwargs)) if not (is_sharded(x) or isinstance(x, nn.Parameter)))
        return [(x, dim) for x in tensors if dim < x.ndim <= lead.ndim and x.shape[dim] == size]


class ExpertsRegion(Region):
    """For experts, all of whose arguments have a row for each token."""

    def accepts(self, ctx: CPContext, lead: ShardedTensor, args: Args, kwargs: Kwargs) -> bool:
        return lead.axis == 0 and lead.ndim == 2

    def by_token(self, lead: ShardedTensor, args: Args, kwargs: Kwargs) -> list[tuple[Tensor, int]]:
        return [(x, 0) for x in tensors_in((args, kwargs)) if not is_sharded(x) and x.shape[:1] == lead.shape[:1]]


class LocalHook:
    """Under `hooks: local`, it stands in for a caller's forward hook, and gives that the rank's own tokens."""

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
