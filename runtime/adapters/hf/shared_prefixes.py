"""`share_prefixes`: the layers run on the batch folded into trees, and their results are unfolded for the head."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from planner.backend import PADDING, Compiled, Fold, Ints, Shape, fold, interleaved_layout, tree_of, unfold_step
from runtime.adapters.hf.backbone import SplitStack
from runtime.adapters.hf.context import HFContext
from runtime.adapters.hf.masks import marks_only_padding
from runtime.adapters.hf.wrapper import HFWrapper
from runtime.base.patching import Forward, Kwargs
from runtime.base.readback import to_device
from runtime.base.trees import map_tensors
from runtime.comm.collectives import Route, move
from runtime.comm.sharding import local_positions
from runtime.sharded_tensor.boundary import from_local, to_whole
from runtime.wrapper.batch_metadata import PACKING_KWARGS, TextInputs
from runtime.wrapper.context import PlannedCall, warn_once

_BY_TOKEN = ("input_ids", "token_type_ids", "mm_token_type_ids")
_OF_THE_HEAD = ("labels", "shift_labels", "logits_to_keep", "num_items_in_batch")
# Under these, RoPE depends on where a document starts, and not only on distances.
_ABSOLUTE_ROPE = ("dynamic", "longrope", "llama_4_scaling_beta")
_ADVICE = "Remove share_prefixes from the spec."


def check_sharing(compiled: Compiled, stacks: list[SplitStack]) -> None:
    """Refuse a model in which no token's result is the same in two rows."""
    for name, sequence in compiled.spec.sequences.items():
        causal = all(layer.mask == "causal" for layer in compiled.spec.attention.values() if layer.sequence == name)
        if sequence.share_prefixes and not (causal and [found.stack.sequence for found in stacks] == [name]):
            raise ValueError(
                f"sequences.{name} is not that of a causal decoder, so it has no prefix to share. {_ADVICE}"
            )


@dataclass(frozen=True)
class SharedPrefixes:
    """A batch folded into trees. folded: the plan for the trees. positions: of each of their tokens."""

    wrapper: HFWrapper
    found: SplitStack
    fold: Fold
    folded: Compiled
    positions: Tensor

    @classmethod
    def of(
        cls, wrapper: HFWrapper, found: SplitStack, host: Kwargs, inputs: Mapping[str, TextInputs]
    ) -> "SharedPrefixes | None":
        """None where the batch runs as it is. host: the arguments, with their integers on the host."""
        compiled, sequence = wrapper.compiled, found.stack.sequence
        if not compiled.spec.sequences[sequence].share_prefixes:
            return None
        text = inputs[sequence]
        documents = text.documents()
        if reason := _why_not(compiled, host, text, documents):
            warn_once(compiled, "unshared", f"share_prefixes has no effect on a batch with {reason}.")
            return None
        positions = np.broadcast_to(text.position_ids.cpu().numpy(), text.real.shape).flatten()
        if _only_distances_count(found):
            for tokens in documents:
                positions[tokens] -= positions[tokens[0]]
        columns = [positions, *(to_whole(host[name]).numpy().ravel() for name in _BY_TOKEN if name in host)]
        if (found_fold := fold(np.stack(columns, axis=1), documents)) is None:
            return None
        if found.module.training and _has_dropout(found.module):
            warn_once(compiled, "shared dropout", "With share_prefixes, rows that share tokens share their dropout.")
        folded = compiled.bind_shapes({sequence: Shape((found_fold.row,), 1)})
        return cls(wrapper, found, found_fold, folded, torch.from_numpy(positions[found_fold.source])[None])

    def unfolded(self, compiled: Compiled) -> Compiled:
        """The plan for the caller's rows, laid out for the head."""
        sequence = self.found.stack.sequence
        layout = interleaved_layout(compiled.shape(sequence).length, compiled.spec.topology.cp)
        others = {name: compiled.layout(name) for name in compiled.shapes if name != sequence}
        return compiled.with_layouts(others | {sequence: layout})

    def same_tokens(self, ctx: HFContext) -> Tensor:
        """[rows, local tokens], on the host: a number that is equal where the hidden states are."""
        return ctx.local_tokens(torch.from_numpy(self.fold.place).view(ctx.batch.inputs[ctx.last].real.shape))

    def forward(self, ctx: HFContext, original: Forward, arguments: Kwargs) -> object:
        """The stack's output for the caller's rows."""
        found, size = self.found, ctx.batch.inputs[ctx.last].real.shape
        given = {name: x for name, x in arguments.items() if name not in (*PACKING_KWARGS, "position_ids")}
        device = ctx.batch.masks[ctx.last].device
        source = to_device(torch.from_numpy(self.fold.source), device)
        given = map_tensors(lambda x: to_whole(x).flatten(0, 1)[source][None] if x.shape[:2] == size else x, given)
        inner = _FoldedContext(ctx, self, device)
        with self.wrapper.using(inner):
            output, event = found.crossing_documents(inner, partial(found.forward, inner, original, given))
        if event is not None or inner.stacks.unserved is not None:
            raise ValueError(
                f"{event or inner.stacks.unserved} looks across tokens, so sharing would change its result. {_ADVICE}"
            )
        unfold = _Unfolding(self, inner, ctx, device)
        for name in list(output):
            output[name] = map_tensors(unfold, output[name])
        return output


class _FoldedContext(HFContext):
    def __init__(self, ctx: HFContext, shared: SharedPrefixes, device: torch.device) -> None:
        inputs = TextInputs.of_row(shared.fold.row, to_device(shared.positions, device))
        batch = replace(ctx.batch, inputs={ctx.last: inputs}, masks={ctx.last: inputs.mask(device)}, skips_padding=True)
        super().__init__(ctx.forward, shared.folded, ctx.layer_types, batch)
        self._row = shared.fold.row
        # An expert's capacity counts tokens in integers.
        self.watches_integers = shared.wrapper.state.modes.has_user_code

    def is_packed(self, sequence: str) -> bool:
        """Even one document stands for several here, so code that looks across tokens must be noticed."""
        return sequence == self.last or super().is_packed(sequence)

    def document_positions(self) -> Tensor:
        tree = tree_of(self._row)
        return torch.from_numpy(np.arange(tree.stop[-1]) - (tree.start - tree.depth).repeat(self._row.documents))[None]

    def attend(self, module: nn.Module | None, planned: PlannedCall, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        compiled, name, options = planned
        (row,), layer = compiled.shape(compiled.sequences_of(name)[0]).rows, compiled.spec.attention[name]
        by_index = compiled.masks or any(options.get(key) is not None for key in ("mask", "bias"))
        if by_index or layer.mask != "causal" or replace(row, padding=(), unseen=()) != self._row:
            raise ValueError(f"{self.monitor.where()} builds a mask or a bias that cannot follow a tree. {_ADVICE}")
        return super().attend(module, planned, q, k, v)


class _Unfolding:
    """From a result for each token of the trees to one for each token of the rows, with zeros at the padding."""

    def __init__(self, shared: SharedPrefixes, inner: HFContext, ctx: HFContext, device: torch.device) -> None:
        self._inner, self._ctx, sequence, rank = inner, ctx, ctx.last, ctx.group.index
        place = shared.fold.place.reshape(ctx.batch.inputs[sequence].real.shape)
        step = unfold_step(shared.folded, sequence, place, ctx.compiled.layout(sequence))
        self._route, fetched = Route(step, rank), step.target.table().positions(rank)
        own = place[:, local_positions(ctx.compiled, sequence, torch.device("cpu")).numpy()]
        index = np.where(own == PADDING, len(fetched), fetched.searchsorted(own))
        self._index, self._length = to_device(torch.from_numpy(index), device), len(shared.fold.source)
        self._done: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, x: Tensor) -> Tensor:
        if id(x) not in self._done:
            self._done[id(x)] = x, self._unfolded(x)
        return self._done[id(x)][1]

    def _unfolded(self, x: Tensor) -> Tensor:
        ctx, is_flat = self._ctx, x.ndim == 2 and len(x) == self._length  # As a router's logits are.
        if not is_flat and x.shape[:2] != (1, self._length):
            raise ValueError(f"The layers return shape {list(x.shape)}, which is not by token. {_ADVICE}")
        local = self._inner.local(x[None] if is_flat else x, 1, ctx.last)
        fetched = move(self._route, ctx.group, local.flatten(2)[:, :, None])[0, :, 0]
        rows = F.pad(fetched, (0, 0, 0, 1))[self._index].unflatten(2, local.shape[2:])
        placement = ctx.placement(ctx.last)
        if is_flat:
            return from_local(ctx, rows.flatten(0, 1), 0, placement.tiled(len(rows)), attends=True)
        return from_local(ctx, rows, 1, placement, attends=True)


def _why_not(compiled: Compiled, host: Kwargs, text: TextInputs, documents: list[Ints]) -> str | None:
    known = (*_BY_TOKEN, *_OF_THE_HEAD, *PACKING_KWARGS, "position_ids")
    if others := [name for name, x in host.items() if isinstance(x, Tensor) and name not in known]:
        return others[0]
    if not marks_only_padding(host.get("attention_mask")) or text.position_ids.ndim != 2 or any(text.blocks):
        return "a mask or positions of its own"
    counts_padding = compiled.spec.mixers or any(a.window or a.chunk for a in compiled.spec.attention.values())
    if counts_padding and any(tokens[-1] - tokens[0] >= len(tokens) for tokens in documents):
        return "padding inside a document, which a window or a recurrence counts"
    return None


def _only_distances_count(found: SplitStack) -> bool:
    """Then rows share their tokens however much padding comes before them."""
    rope = str(getattr(found.module.config, "rope_parameters", ""))
    is_rotary = found.known and found.patch is None and "position_ids" not in found.stack.limits
    return is_rotary and not any(word in rope for word in _ABSOLUTE_ROPE)


def _has_dropout(stack: Any) -> bool:
    in_config = any(getattr(stack.config, key, 0) for key in ("attention_dropout", "router_jitter_noise"))
    return in_config or any(isinstance(module, nn.Dropout) and module.p for module in stack.modules())
