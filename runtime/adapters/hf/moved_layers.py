"""Run a stack's layers on moved tokens, while the stack's own code stays at home.

    home   embedding, rotary tables, masks                       last norm, head, loss
                         \\ move                       move back /
    group                 layer -> layer -> ... -> layer

The group's tokens are one row of documents, and the layers get shards of it, as under `inputs: shared`.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from planner.backend import Compiled, Shape, home_layout
from runtime.adapters.hf.context import HFBatch, HFContext
from runtime.adapters.hf.masks import LazyMask, MaskNote, note_of
from runtime.adapters.hf.mixers import is_mixer
from runtime.adapters.hf.regions import LAYER_INPUTS
from runtime.base.patching import Args, Forward, Kwargs
from runtime.base.rng import derive_seed
from runtime.base.torch_internals import uncompiled
from runtime.base.trees import map_tensors, tensors_in
from runtime.comm.mesh import parallel_dims_of
from runtime.sharded_tensor.boundary import from_local, to_local
from runtime.sharded_tensor.monitor import Monitor
from runtime.sharded_tensor.tensor import ShardedTensor, split_dim
from runtime.wrapper.batch_metadata import TextInputs
from runtime.wrapper.context import CPContext, ForwardState


def is_told_by_plan(ctx: HFContext, sequence: str, note: MaskNote) -> bool:
    """Whether a mask hides just what its rule and the plan's documents, padding and blocks do."""
    planned = ctx.compiled.shape(sequence)
    if note.is_plain and note.padding is ctx.batch.masks[sequence]:
        return True
    keys = note.keys(planned, skips_padding=ctx.batch.skips_padding)
    return keys is not None and keys.rows == planned.rows


class _GroupsMask(MaskNote):
    """A layer's mask over the group's row. The plan has all of it but the rule."""

    def __init__(self, own: MaskNote, padding: Tensor) -> None:
        self.rule, self.padding = own.rule, padding

    @property
    def is_plain(self) -> bool:
        return True

    def keys(self, planned: Shape, *, skips_padding: bool) -> Shape:
        return planned


class MovedLayers:
    """Runs the layers that move, each listed with whether the next takes its result as it lies. say: logs once."""

    def __init__(
        self, home: HFContext, bound: Compiled, layers: Mapping[nn.Module, bool], say: Callable[[str], None]
    ) -> None:
        self.layers, self._home, self._say = layers, home, say
        self._sequence = sequence = home.last
        self._size = home.batch.inputs[sequence].real.shape
        self._group = _context_of_group(home, bound, sequence)
        self._group.mover = self
        self._brought = self._group.placement_of(sequence, home_layout(bound.shape(sequence)))
        self._moved: dict[int, tuple[Tensor, Tensor]] = {}
        """The tensors that many layers share, such as rotary tables, by their id at home."""
        self._running: nn.Module | None = None

    def takes(self, module: nn.Module) -> bool:
        return module in self.layers and module is not self._running

    def call(self, ctx: CPContext, module: nn.Module, call: Forward, args: Args, kwargs: Kwargs) -> object:
        names = [*inspect.signature(type(uncompiled(module)).forward).parameters][1 : 1 + len(args)]
        arguments = dict(zip(names, args, strict=True)) | kwargs
        if (name := next((name for name, x in arguments.items() if not self._can_move(name, x)), None)) is not None:
            self._say(f"{type(module).__name__} runs at home, since its {name} cannot move.")
            return self._run(self._home, module, call, *self.bring_home((args, kwargs)))
        given = self._move_arguments(module, arguments)
        self._group.forward.stance, self._group.forward.compiler = ctx.forward.stance, ctx.forward.compiler
        output = self._run(self._group, module, call, [given.pop(name) for name in names], given)
        return output if self.layers[module] else self.bring_home(output)

    def bring_home(self, values: Any) -> Any:
        return map_tensors(lambda x: self._back(x) if self._is_moved(x) else x, values)

    def finish(self, output: Any) -> Any:
        """The stack's output, whose hidden states and router logits come home here."""
        if any(map(self._is_moved, tensors_in(output))):
            output = self.bring_home(output)
            tensors = [x for x in tensors_in(output) if x.requires_grad]
            together = _Together.apply(*tensors) if tensors else ()  # type: ignore[no-untyped-call]
            tied = dict(zip(map(id, tensors), together, strict=True))
            output = map_tensors(lambda x: tied.get(id(x), x), output)
        return output

    def end(self, *, is_recomputed: bool) -> None:
        """is_recomputed: a checkpoint will call the layers again, with the arguments that they got at home."""
        self._group.monitor.finished = True
        if not is_recomputed:
            self._home.mover = self._group.mover = None

    def _run(self, ctx: HFContext, module: nn.Module, call: Forward, args: Any, kwargs: Kwargs) -> object:
        self._running = module
        try:
            with ctx.activate():
                return call(*args, **kwargs)
        finally:
            self._running = None

    def _is_moved(self, x: Tensor) -> bool:
        return isinstance(x, ShardedTensor) and x.context is self._group

    def _can_move(self, name: str, value: object) -> bool:
        """The answer follows from the stack's code and config, and so is that of all ranks."""
        if isinstance(value, tuple):
            return all(self._can_move(name, each) for each in value)
        if isinstance(value, LazyMask):
            return (note := note_of(value)) is not None and note.rule is not None
        if isinstance(value, Tensor):
            return self._token_dim(name, value) is not None or self._is_padding_mask(name, value) or value.ndim < 2
        # A layer that does share its keys is not among those that move.
        return value is None or isinstance(value, bool | int | float | str) or name == "shared_kv_states"

    def _token_dim(self, name: str, x: Tensor) -> int | None:
        """The rows are in the dim before it."""
        dim = split_dim(x)
        if dim is None and name in (*LAYER_INPUTS, "hidden_states") and x.ndim > 1:
            dim = 1 if x.is_floating_point() or x.is_complex() else x.ndim - 1
        fits = dim and (self._is_moved(x) or (x.shape[dim - 1] in (1, self._size[0]) and x.shape[dim] == self._size[1]))
        return dim if fits else None

    def _is_padding_mask(self, name: str, value: object) -> bool:
        return name.endswith("attention_mask") and isinstance(value, Tensor) and value.shape == self._size

    def _move_arguments(self, module: nn.Module, arguments: Kwargs) -> Kwargs:
        """A stack may leave out a padding mask or positions on one rank, which another rank's tokens need."""
        mask, given = self._group.batch.masks[self._sequence], dict(arguments)
        for name, value in arguments.items():
            lacks_mask = value is None and name.endswith("attention_mask") and any(map(is_mixer, module.modules()))
            if isinstance(value, LazyMask):
                given[name] = self._mask_of_group(value.note)
            elif lacks_mask or self._is_padding_mask(name, value):
                given[name] = mask
            elif value is None and name == "position_ids":
                given[name] = self._home.batch.inputs[self._sequence].position_ids
        new = {
            id(x): (x, dim)
            for name, value in given.items()
            for x in tensors_in(value)
            if x is not mask and not self._is_moved(x) and id(x) not in self._moved
            if (dim := self._token_dim(name, x)) is not None
        }
        moved = {key: each[1] for key, each in self._moved.items()} | self._out([*new.values()])
        return {name: map_tensors(lambda x: moved.get(id(x), x), value) for name, value in given.items()}

    def _mask_of_group(self, note: MaskNote) -> MaskNote:
        if not is_told_by_plan(self._home, self._sequence, note):
            raise ValueError(
                f"{self._home.monitor.where()} has a mask that is more than this rank's documents and padding, which "
                "`inputs: local` cannot move. Use `inputs: shared`."
            )
        return _GroupsMask(note, self._group.batch.masks[self._sequence])

    def _out(self, tensors: list[tuple[Tensor, int]]) -> dict[int, Tensor]:
        """Collective. A tensor that needs a gradient on any rank gets one on all, so that all run one backward."""
        if not tensors:
            return {}
        kinds = derive_seed([(x.shape[: dim - 1], x.shape[dim + 1 :], x.dtype) for x, dim in tensors])
        needs = sum(x.requires_grad << index for index, (x, _) in enumerate(tensors))
        votes = self._group.group.all_gather([kinds, needs], "compare the layers' arguments")
        if len({vote[0] for vote in votes}) > 1:
            raise ValueError(
                f"{self._home.monitor.where()} gets tensors of other widths or dtypes on some ranks of a CP group. "
                "Give all ranks the same kinds of arguments, and the same autocast."
            )
        found = {}
        for index, (x, dim) in enumerate(tensors):
            own = self._home.local(x, dim, self._sequence)
            own = own.expand(*x.shape[: dim - 1], *self._size, *x.shape[dim + 1 :]).flatten(dim - 1, dim)
            needs_gradient = any(vote[1] >> index & 1 for vote in votes)
            if needs_gradient and not own.requires_grad:
                own = own.detach().requires_grad_()
            shard = from_local(self._group, own.unsqueeze(dim - 1), dim, self._brought)
            local = self._group.local(shard, dim, self._sequence)
            found[id(x)] = from_local(self._group, local, dim, self._group.placement(self._sequence))
            if not needs_gradient:
                self._moved[id(x)] = (x, found[id(x)])
        return found

    def _back(self, x: Tensor) -> Tensor:
        """A result has its tokens after a dim for the one row, or like router logits in its first dim."""
        dim, home = split_dim(x), self._home.placement(self._sequence)
        if dim is None:
            raise ValueError(f"A layer's result of shape {list(x.shape)} is not by token. Use `inputs: shared`.")
        (own,) = to_local(self._group, [x], [(dim, self._brought)])
        if dim == 0:
            return from_local(self._home, own, 0, home.tiled(self._size[0]))
        return from_local(self._home, own.squeeze(dim - 1).unflatten(dim - 1, self._size), dim, home)


class _Together(torch.autograd.Function):
    """If one tensor gets a gradient, all do. So the ranks run the same backward whichever outputs each one uses."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.view_as(x) for x in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients


def _context_of_group(home: HFContext, bound: Compiled, sequence: str) -> HFContext:
    (row,) = bound.shape(sequence).rows
    own = home.forward
    inputs = TextInputs.of_row(row, home.batch.inputs[sequence].position_ids)
    monitor = Monitor(parallel_dims_of(bound).cp, sequence=sequence)
    forward = ForwardState(own.owner, monitor, own.streams, own.labels, own.parameters, lambda _: None, own.step)
    batch = HFBatch(sequence, {sequence: inputs}, {sequence: inputs.mask(own.step.device)}, home.batch.keywords)
    return HFContext(forward, bound, home.layer_types, batch)
