"""`tp`: carry out a transformers model's own TP plan with torch's styles."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from runtime.base.online_softmax import accum_dtype
from runtime.base.patching import matching
from runtime.base.torch_internals import mark_static
from runtime.comm.mesh import ParallelDims
from runtime.comm.transport import Group

Styles = dict[nn.Module, str]

_STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": partial(ColwiseParallel, output_layouts=Replicate()),
    "rowwise_split_input": partial(RowwiseParallel, input_layouts=Replicate()),
    "embedding_rowwise": partial(RowwiseParallel, input_layouts=Replicate()),
}
# A module of these styles takes and gives whole tensors, so it is as right when left whole.
_OPTIONAL = ("colwise_gather_output", "rowwise_split_input", "embedding_rowwise")
_SUMMED = "replicated_with_grad_allreduce"
_MEND = "Remove topology.tp, or call parallelize_module on the model first."


def read_styles(model: Any, tp: int) -> Styles:
    """The style of each module that is to be cut. Nothing is changed yet, so a refusal leaves the model as it was."""
    label, planned = type(model).__name__, set[nn.Module]()
    styles: Styles = {}
    for pattern, style in (model.tp_plan or {}).items():
        if style not in (*_STYLES, _SUMMED):
            raise ValueError(f"The TP plan of {label} has the style {style}, which seqplan cannot apply. {_MEND}")
        for name, module in matching(model, [pattern]):
            styles |= dict.fromkeys(_parts(name, module, style, tp), style)
            planned.update(module.modules())
    for name, module in model.named_modules():
        if not type(module).__name__.endswith("Attention"):
            continue
        if "colwise" not in map(styles.get, module.modules()):
            raise ValueError(f"The TP plan of {label} does not split the heads of {name}. {_MEND}")
        for own, _ in module.named_parameters():
            if module.get_submodule(own.rpartition(".")[0]) not in planned:
                raise ValueError(f"The TP plan of {label} leaves out {name}.{own}, which sees only some heads. {_MEND}")
    for owners in _ties(model):
        if len({_cut_dim(styles[module]) if module in styles else None for module, _ in owners}) > 1:
            if any(styles.get(module, _OPTIONAL[0]) not in _OPTIONAL for module, _ in owners):
                raise ValueError(f"The TP plan of {label} cuts a tied weight in two ways. {_MEND}")
            styles = {module: style for module, style in styles.items() if module not in dict(owners)}
    return styles


def _cut_dim(style: str) -> int:
    return int(style.startswith("rowwise"))


def _parts(name: str, module: Any, style: str, tp: int) -> list[nn.Module]:
    if style == _SUMMED:
        return [module]
    parts = [module]
    if type(module).__module__ == "peft.tuners.lora.layer" and not module.lora_variant and style not in _OPTIONAL:
        parts = [module.base_layer, *(module.lora_A if _cut_dim(style) else module.lora_B).values()]
    known = all(type(part).forward in (nn.Linear.forward, nn.Embedding.forward) for part in parts)
    if known and (size := parts[0].weight.shape[_cut_dim(style)]) % tp == 0:
        return parts
    if style in _OPTIONAL:
        return []
    if known:
        raise ValueError(
            f"topology.tp is {tp}, which does not divide the {size} features of {name}. Use one that does."
        )
    raise ValueError(f"{name} ({type(module).__name__}) is neither nn.Linear nor plain LoRA, so TP cannot cut it.")


def _ties(model: nn.Module) -> list[list[tuple[nn.Module, str]]]:
    owners = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            owners[id(parameter)].append((module, name))
    return [each for each in owners.values() if each[1:]]


def cut(parallel_dims: ParallelDims, model: nn.Module, styles: Styles) -> None:
    ties = _ties(model)
    for module, style in styles.items():
        if style == _SUMMED:
            module.register_forward_pre_hook(_GradientSum(parallel_dims.tp))
            continue
        training = {name: parameter.requires_grad for name, parameter in module.named_parameters()}
        parallelize_module(module, parallel_dims.mesh["tp"], _STYLES[style](), src_data_rank=None)
        module.register_forward_pre_hook(_fix_sizes, prepend=True)
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(training[name])
    for first, *others in ties:
        for module, name in others:
            setattr(module, name, getattr(*first))


def _fix_sizes(module: nn.Module, args: tuple[Tensor, ...]) -> None:
    """torch.compile recurses without end on the backward of a DTensor whose length is symbolic."""
    if torch.compiler.is_compiling():
        for x in args:
            mark_static(x)


class PadEmptyInput:
    """DTensor fails on an input without tokens, which is what a head gets where the loss is computed in chunks."""

    def __init__(self, head: nn.Module) -> None:
        self._shape: torch.Size | None = None
        head.register_forward_pre_hook(self._fill, prepend=True)
        head.register_forward_hook(self._empty)

    def _fill(self, head: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
        (x,) = args
        self._shape = None if x.numel() else x.shape[:-1]
        return args if self._shape is None else (F.pad(x.flatten(end_dim=-2), (0, 0, 0, 1)),)

    def _empty(self, head: nn.Module, args: object, logits: Tensor) -> Tensor:
        return logits if self._shape is None else logits[:0].reshape(*self._shape, logits.shape[-1]).clone()


class _GradientSum:
    """For a module that every TP rank runs on its own heads.

    It sums each gradient as it arrives. Summing `.grad` would count earlier micro-batches again. The parameters are
    looked up at each call, since FSDP2 puts others in their place.
    """

    def __init__(self, group: Group) -> None:
        self._group = group

    def __deepcopy__(self, memo: object) -> "_GradientSum":
        return self

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, module: nn.Module, args: object) -> None:
        for parameter in module.parameters():
            if parameter.requires_grad and "_seqplan_summed" not in vars(parameter):
                vars(parameter)["_seqplan_summed"] = True
                parameter.register_hook(self._summed)

    def _summed(self, gradient: Tensor) -> Tensor:
        return self._group.all_reduce(gradient.to(accum_dtype(gradient.dtype), copy=True)).to(gradient.dtype)
