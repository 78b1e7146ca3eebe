"""Match each attention call of a plain model with a layer type of its spec."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from planner.backend import Compiled
from runtime.base.patching import Args, Kwargs
from runtime.base.torch_internals import in_backward
from runtime.base.trees import tensors_in
from runtime.sharded_tensor.tensor import ShardedTensor, is_sharded
from runtime.wrapper.context import PlannedCall
from runtime.wrapper.sdpa import AttentionCall, SdpaContext


class PlainContext(SdpaContext):
    def attend_to(self, call: AttentionCall) -> object:
        operands = (call.q, call.k, call.v)
        names = [name for name in self._candidates() if self._joins_its_sequences(name, call)]
        if not names:
            split = [x for x in operands if isinstance(x, ShardedTensor) and x.axis == 2]
            if any(self.hides_pairs(x.placement.table.sequence) for x in split):
                raise ValueError(
                    f"{self.monitor.where()} attends with {call.q.shape[2]} queries to {call.k.shape[2]} keys, which "
                    "fits no layer type in the spec, and so would ignore the documents, padding or masks of the "
                    "batch. Add one under `attention`."
                )
            for x in split:  # Joined tokens are what such a call is for.
                self.monitor.gathered.pop(x.placement.table.sequence, None)
            return super().attend_to(call)
        name = self._choose(names, call)
        queries, keys = sequences = self.compiled.sequences_of(name)
        for sequence in sequences:
            self._judge_mixing(sequence)
        compiled, unplanned = _with_mask(self.compiled, name, call.mask.visible)
        options = call.options | {"mask": unplanned, "bias": call.mask.bias}
        placements = self.placement(queries), self.placement(keys)
        return self.attend_on_shards(self.running_module(), PlannedCall(compiled, name, options), operands, placements)

    def _candidates(self) -> list[str]:
        """The layer types that a call in the running modules may be."""
        layers, modules = self.compiled.spec.attention, self.forward.modules
        if named := [self.layer_types[module] for module in modules if module in self.layer_types]:
            return named[-1:]
        # A function that is checkpointed inside a module is recomputed outside it.
        names = [name for name, layer in layers.items() if not layer.modules or (in_backward() and not modules)]
        if not names:
            raise ValueError(
                f"{self.monitor.where()} calls scaled_dot_product_attention, but the `modules` of no kind of attention "
                f"name it. Add it to attention.{next(iter(layers))}.modules, or add a layer type."
            )
        return names

    def _joins_its_sequences(self, name: str, call: AttentionCall) -> bool:
        for x, sequence in zip((call.q, call.k), self.compiled.sequences_of(name), strict=True):
            if sequence not in self.compiled.shapes or x.shape[2] != self.compiled.shape(sequence).length:
                return False
            if not isinstance(x, ShardedTensor) or x.axis is None:
                continue
            # Another dim of the same size may have been taken for the tokens. Moving them is right in plain rows.
            if x.placement.table.sequence != sequence or (x.axis != 2 and self.hides_pairs(sequence)):
                return False
        return True

    def _choose(self, names: list[str], call: AttentionCall) -> str:
        objections = {name: _objection(self.compiled, name, call) for name in names}
        fitting = [name for name, objection in objections.items() if objection is None]
        if not fitting:
            raise ValueError(f"The attention in {self.monitor.where()} is not that of the spec. {objections[names[0]]}")
        if fitting[1:] and self.layer_types and in_backward() and not self.forward.modules:
            raise ValueError(
                f"A checkpointed function attends outside any module, where it may be {' or '.join(fitting)}. "
                "Checkpoint the attention module itself, or a module around it."
            )
        return fitting[0]

    def _judge_mixing(self, sequence: str) -> None:
        """Mixing after the last attention is a head's business. Before it, it would join packed documents."""
        if (event := self.monitor.mixed.pop(sequence, None)) is not None and self.is_packed(sequence):
            raise ValueError(
                f"{event} may mix tokens across packed documents. Name the module in sequences.{sequence}.gather, to "
                "run it on each alone."
            )
        self.warn_of_gathering(sequence)

    def guarding_whole_attention(self, gathered: Collection[nn.Module]) -> AbstractContextManager[object]:
        """Attention on whole tensors meets no shard, and so would not keep to the plan's documents."""
        lengths = {shape.length for name, shape in self.compiled.shapes.items() if self.hides_pairs(name)}
        return _WholeAttentionGuard(self, lengths, gathered) if lengths else nullcontext()


class _WholeAttentionGuard(TorchFunctionMode):
    def __init__(self, ctx: PlainContext, lengths: set[int], gathered: Collection[nn.Module]) -> None:
        self._ctx, self._lengths, self._gathered = ctx, lengths, gathered

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if func is F.scaled_dot_product_attention or func is F.multi_head_attention_forward:
            operands = list(tensors_in((args, kwargs)))[:3]
            dim = -2 if func is F.scaled_dot_product_attention else 0
            unsplit = not any(map(is_sharded, operands)) and operands[1].shape[dim] in self._lengths
            if unsplit and not any(module in self._gathered for module in self._ctx.forward.modules):
                raise ValueError(
                    f"{self._ctx.monitor.where()} attends over the whole sequence, and would ignore the documents, "
                    "padding or masks of the batch. Begin the split before it, and gather around any module that "
                    "mixes tokens."
                )
        return func(*args, **kwargs or {})


def _objection(compiled: Compiled, name: str, call: AttentionCall) -> str | None:
    """The spec's mask must not hide a pair that the model shows, and `is_causal` must be in the spec."""
    layer, at, visible = compiled.spec.attention[name], f"attention.{name}", call.mask.visible
    q, k, v = (x.shape for x in (call.q, call.k, call.v))
    found = {"head_dim": q[3], "value_dim": v[3]} | ({"heads": q[1], "kv_heads": k[1]} if call.has_heads else {})
    for key, size in found.items():
        share = compiled.spec.topology.tp if key.endswith("heads") else 1
        if (stated := getattr(layer, key)) not in (None, size * share):
            over = f" over tp {share}" if share > 1 else ""
            return f"{at}.{key} is {stated}{over}, but the tensors have {size}. Fix it."
    if layer.mask == "prefix_lm" or layer.chunk is not None:
        return f"{at} has a prefix or chunks. Write `mask: general`, and the model's own attn_mask is planned for."
    if call.causal and layer.mask != "causal":
        return f"It passes is_causal=True, but {at}.mask is {layer.mask}. Write `mask: causal`."

    def shows(min_offset: int, max_offset: int) -> bool:
        """Whether any visible pair has min_offset <= query - key <= max_offset."""
        min_offset, max_offset = max(min_offset, 0 if call.causal else 1 - k[2]), min(max_offset, q[2] - 1)
        if min_offset > max_offset or visible is None:
            return min_offset <= max_offset
        return bool(visible.any(0).any(0).expand(q[2], k[2]).tril(-min_offset).triu_(-max_offset).any())

    if layer.mask == "causal" and shows(-k[2], -1):
        return f"It lets a query see later keys, but {at}.mask is causal, the default. Write `mask: full`."
    left, right = layer.reach
    if (left is not None and shows(left + 1, q[2])) or (right is not None and shows(-k[2], -right - 1)):
        return f"It lets a query see beyond {at}.window ({layer.window}). Remove the key."
    return None


class _Masked(dict[Compiled, Compiled]):
    """A binding with a model's mask, on the layouts of the binding without it."""


def _with_mask(compiled: Compiled, name: str, visible: Tensor | None) -> tuple[Compiled, Tensor | None]:
    """The plan for the model's mask, or else the mask to pass unplanned."""
    if visible is None:
        needs_one = compiled.spec.attention[name].mask == "general" and name not in compiled.masks
        return compiled, torch.ones(1, 1, dtype=torch.bool) if needs_one else None
    if name in compiled.masks or visible.shape[1] > 1:
        return compiled, visible
    planned = compiled.bind_shapes({}, {name: visible})
    # The shards exist already, so a layout that follows the mask is of no use.
    placed = planned.binding_state.get(_Masked)
    if compiled not in placed:
        placed[compiled] = planned.with_layouts(compiled.layouts())
    return placed[compiled], None
