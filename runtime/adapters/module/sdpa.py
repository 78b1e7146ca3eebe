"""`F.scaled_dot_product_attention` on shards, checked against the spec's layer types."""

import warnings
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from planner import Plan
from planner.backend import Compiled
from runtime.adapters.module.op_call import Call, NeedsWholeError
from runtime.adapters.module.placement import Place, Run
from runtime.adapters.module.sharded_tensor import Shard, local, placed, split, whole, whole_shape
from runtime.attn.api import attention as split_attention
from runtime.base.torch_internals import in_backward

# Anything this low leaves a weight of exactly 0.
_HIDDEN = -9984


@dataclass(frozen=True)
class _Mask:
    """What a call asks for. The tensors are 4-D, over the whole sequence."""

    causal: bool
    visible: Tensor | None
    bias: Tensor | None


def attention(call: Call) -> Shard:
    q, k, v = (call.get(position, name) for position, name in enumerate(("query", "key", "value")))
    run = max((x.place.run for x in call.shards), key=lambda run: run.number)
    shapes = [whole_shape(x) for x in (q, k, v)]
    modules = run.modules()
    names = [name for name in _kinds(run, modules) if _joins_its_sequences(run, name, q, k)]
    if not names or len({len(shape) for shape in shapes}) > 1:
        if any(x.place.dim == len(whole_shape(x)) - 2 and run.hides_more(x.place.sequence) for x in call.shards):
            raise ValueError(
                f"{run.where()} attends with {shapes[0][-2]} queries to {shapes[1][-2]} keys, which fits no kind of "
                "attention in the spec, and so would ignore the documents, padding or masks of the batch. Add a kind."
            )
        raise NeedsWholeError
    leading = shapes[0][:-2]
    if leading and shapes[1][-3] not in (1, leading[-1]) and not call.kwargs.get("enable_gqa"):
        raise ValueError(f"{run.where()} has {leading[-1]} query and {shapes[1][-3]} key heads, without enable_gqa.")
    mask = _read_mask(call.get(3, "attn_mask"), bool(call.get(5, "is_causal")), leading)
    dropout = call.get(4, "dropout_p", default=0.0)
    name = _choose(run, names, mask, shapes, unsure=not modules and in_backward())
    sequences = run.batch.compiled.sequences_of(name)
    _report_mixing(run, sequences)
    places = [Place(run, sequence, len(leading)) for sequence in (*sequences, sequences[1])]
    own = [_four_dims(local(split(x, place)), leading) for x, place in zip((q, k, v), places, strict=True)]
    rows = max(map(len, own))
    compiled, unplanned = _with_mask(run.batch.compiled, name, mask)
    out = split_attention(
        Plan(compiled),
        *(x.expand(rows, -1, -1, -1) for x in own),
        name=name,
        scale=call.kwargs.get("scale"),
        mask=unplanned,
        bias=mask.bias,
        dropout=dropout,
        keep=run.batch.keep(modules[0]) if modules else None,
    )
    run.attended = True
    run.batch.attended.update(modules)
    shape = torch.broadcast_shapes(leading[:-1], shapes[1][:-3]) + leading[-1:] if len(leading) > 1 else leading
    return placed(out.reshape(*shape, *out.shape[2:]), places[0])


def multi_head_attention(call: Call) -> Any:
    """Run torch's own code for `nn.MultiheadAttention` on the shards, up to its call of the function above."""
    code: Any = call.func
    body = FunctionType(
        code.__code__, code.__globals__ | {"has_torch_function": lambda _: False}, None, code.__defaults__
    )
    out, _ = body(*call.args, **call.kwargs | {"need_weights": False})
    return out, NoWeights() if call.kwargs["need_weights"] else None


class NoWeights:
    """Stands for the weights that `nn.MultiheadAttention` returns by default, and that most callers drop."""

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise ValueError("A context-parallel nn.MultiheadAttention never builds its weights. Pass need_weights=False.")

    __getitem__ = __add__ = __mul__ = __matmul__ = refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse()

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        cls().refuse()


def _kinds(run: Run, modules: list[nn.Module]) -> list[str]:
    """The layer types that a call in these modules may be."""
    layers, kinds = run.batch.compiled.spec.attention, run.batch.kinds
    if named := [kinds[module] for module in modules if module in kinds]:
        return named[:1]
    # A function that is checkpointed inside a module is recomputed outside it.
    names = [name for name, layer in layers.items() if not layer.modules or (in_backward() and not modules)]
    if not names:
        raise ValueError(
            f"{run.where()} calls scaled_dot_product_attention, but the `modules` of no kind of attention name it. "
            f"Add it to attention.{next(iter(layers))}.modules, or add a kind."
        )
    return names


def _joins_its_sequences(run: Run, name: str, q: Tensor, k: Tensor) -> bool:
    compiled = run.batch.compiled
    for x, sequence in zip((q, k), compiled.sequences_of(name), strict=True):
        shape = whole_shape(x)
        if sequence not in compiled.shapes or shape[-2] != compiled.shape(sequence).length:
            return False
        if isinstance(x, Shard) and x.place.sequence != sequence:
            return False
        # Another dim of the same size may have been taken for the tokens. Moving them is right where rows are plain.
        if isinstance(x, Shard) and x.place.dim != len(shape) - 2 and run.hides_more(sequence):
            return False
    return True


def _four_dims(x: Tensor, leading: torch.Size) -> Tensor:
    """A lone leading dim counts rows, and of several the last counts heads."""
    x = x[(None,) * (len(leading) + 2 - x.ndim)]
    if len(leading) < 2:
        return x[:, None] if leading else x[None, None]
    return x if len(leading) == 2 else x.expand(*leading[:-1], -1, -1, -1).flatten(0, -4)


def _read_mask(given: Tensor | None, causal: bool, leading: torch.Size) -> _Mask:
    if given is None:
        return _Mask(causal, None, None)
    mask = _four_dims(whole(given), leading)
    visible = mask if mask.dtype == torch.bool else ~(mask <= _HIDDEN)
    only_hides = mask.dtype == torch.bool or not (mask.requires_grad or (visible & (mask != 0)).any())
    # nn.MultiheadAttention repeats a padding mask for each head.
    visible = visible[:, :1] if (visible == visible[:, :1]).all() else visible
    return _Mask(causal, visible, None if only_hides else mask)


def _choose(run: Run, names: list[str], mask: _Mask, shapes: list[torch.Size], *, unsure: bool) -> str:
    objections = {name: _objection(run.batch.compiled, name, mask, shapes) for name in names}
    fitting = [name for name, objection in objections.items() if objection is None]
    if not fitting:
        raise ValueError(f"The attention in {run.where()} is not that of the spec. {objections[names[0]]}")
    if unsure and fitting[1:] and run.batch.kinds:
        raise ValueError(
            f"A checkpointed function attends outside any module, where it may be {' or '.join(fitting)}. "
            "Checkpoint the attention module itself, or a module around it."
        )
    return fitting[0]


def _objection(compiled: Compiled, name: str, mask: _Mask, shapes: list[torch.Size]) -> str | None:
    """The spec's mask must not hide a pair that the model shows, and `is_causal` must be in the spec."""
    layer, (q, k, v), at = compiled.spec.attention[name], shapes, f"attention.{name}"
    found = {"head_dim": q[-1], "value_dim": v[-1]} | ({"heads": q[-3], "kv_heads": k[-3]} if len(q) > 3 else {})
    for key, size in found.items():
        share = compiled.spec.topology.tp if key.endswith("heads") else 1
        if (stated := getattr(layer, key)) not in (None, size * share):
            over = f" over tp {share}" if share > 1 else ""
            return f"{at}.{key} is {stated}{over}, but the tensors have {size}. Mend it."
    if layer.mask == "prefix_lm" or layer.chunk is not None:
        return f"{at} has a prefix or chunks. Write `mask: general`, and the model's own attn_mask is planned for."
    if mask.causal and layer.mask != "causal":
        return f"It passes is_causal=True, but {at}.mask is {layer.mask}. Write `mask: causal`."

    def shows(min_offset: int, max_offset: int) -> bool:
        """Whether any visible pair has near <= query - key <= far."""
        min_offset, max_offset = max(min_offset, 0 if mask.causal else 1 - k[-2]), min(max_offset, q[-2] - 1)
        if min_offset > max_offset or mask.visible is None:
            return min_offset <= max_offset
        return bool(mask.visible.any(0).any(0).expand(q[-2], k[-2]).tril(-min_offset).triu_(-max_offset).any())

    if layer.mask == "causal" and shows(-k[-2], -1):
        return f"It lets a query see later keys, but {at}.mask is causal, the default. Write `mask: full`."
    if layer.window is not None and (shows(layer.window, q[-2]) or shows(-k[-2], -layer.window)):
        return f"It lets a query see beyond {at}.window ({layer.window}). Remove the key."
    return None


def _with_mask(compiled: Compiled, name: str, mask: _Mask) -> tuple[Compiled, Tensor | None]:
    """The plan for the model's mask, or else the mask to pass unplanned."""
    if mask.visible is None:
        needs_one = compiled.spec.attention[name].mask == "general" and name not in compiled.masks
        return compiled, torch.ones(1, 1, dtype=torch.bool) if needs_one else None
    if name in compiled.masks or mask.visible.shape[1] > 1:
        return compiled, mask.visible
    planned = compiled.bind_shapes({}, {name: mask.visible})
    # The shards exist already, so a layout that follows the mask is of no use.
    tables = [(planned.layout(sequence), compiled.layout(sequence)) for sequence in compiled.sequences_of(name)]
    same = all(np.array_equal(getattr(a, key), getattr(b, key)) for a, b in tables for key in ("row", "start", "stop"))
    return (planned, None) if same else (compiled, mask.visible)


class _Reported(set[str]):
    """The gathering operations that a warning has named."""


def _report_mixing(run: Run, sequences: tuple[str, str]) -> None:
    """Gathering after the last attention is a head's business. Before it, it costs memory and joins documents."""
    for sequence in sequences:
        if (operation := run.mixed.pop(sequence, None)) is None:
            continue
        mend = f"Name the module in sequences.{sequence}.gather"
        if run.is_packed(sequence):
            raise ValueError(f"{operation} may mix tokens across packed documents. {mend}, to run it on each alone.")
        reported = run.batch.compiled.plan_state.get(_Reported)
        if not reported:
            reported.add(operation)
            warnings.warn(f"{operation} runs on the gathered sequence. {mend} if that is meant.", stacklevel=2)
