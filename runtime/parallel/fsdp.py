"""`weights: sharded`: FSDP2 over dp x cp.

A unit is gathered when it is called, so all ranks must call the same units. Whatever some may skip stays in the root,
which is gathered for the whole forward. So do the embedding and the head: they may be tied, and the loss reads the
head's weight a number of times that differs between ranks.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from runtime.base.patching import Override, is_wrapped
from runtime.base.torch_internals import in_backward
from runtime.comm.consistency import agreement
from runtime.comm.dtensor import is_split_by_expert
from runtime.comm.mesh import ParallelDims
from runtime.comm.transport import Group
from runtime.parallel.fsdp_internals import is_fully_sharded, name_failures, reduce_unused_parameters, within_root


def check_shardable(model: nn.Module) -> None:
    if any(map(is_fully_sharded, model.modules())):
        raise ValueError("fully_shard has been applied to this model. Set topology.weights to external.")
    for name, parameter in model.named_parameters():
        if not parameter.ndim:
            raise ValueError(f"{name} has no dims, and so cannot be sharded. Give it the shape [1].")


def shard(parallel_dims: ParallelDims, model: nn.Module, pretrained: Any) -> None:
    """pretrained: the transformers model in it, or None."""
    units = _untied(model, list(_layers(model)) if pretrained is None else _certain_layers(pretrained, parallel_dims))
    inside = {inner for unit in units for inner in unit.modules()}
    entries = [m for m in model.modules() if is_wrapped(m) and m not in inside] if pretrained is not None else []
    # FSDP2 would part a quantised weight's codes from its scales, so those stay whole. They are frozen.
    quantized = {p for p in model.parameters() if type(p).__module__.startswith(("bitsandbytes", "torchao"))}
    quantized = {p for p in quantized if not p.requires_grad}
    experts = [m for m in model.modules() if any(map(is_split_by_expert, m.parameters(recurse=False)))]
    for module in (*experts, *units, model):
        mesh, cut = parallel_dims.weights_mesh, None
        if module in experts:
            mesh = parallel_dims.experts_mesh["efsdp"]
            cut = partial(_within_each_expert, mesh.size())
        unit = fully_shard(
            module, mesh=mesh, reshard_after_forward=True, ignored_params=quantized, shard_placement_fn=cut
        )
        reduce_unused_parameters(unit)
        if parallel_dims.domain is not None:
            name_failures(module, parallel_dims.domain)
    if pretrained is None and parallel_dims.dp > 1:
        _compare_calls(parallel_dims.dp_cp, model, units)
    meet = partial(_meet_before_gathering, parallel_dims)
    model.register_forward_pre_hook(meet, prepend=True)
    for module in dict.fromkeys((model, *entries)):
        module.forward = Override(module.forward, partial(within_root, model, module, meet))
    vars(model).setdefault("no_sync", _Pause(model).no_sync)


def _within_each_expert(ranks: int, weight: nn.Parameter) -> Shard | None:
    return Shard(1) if weight.ndim > 1 and weight.shape[1] % ranks == 0 else None


def run_same_backward(parallel_dims: ParallelDims, pretrained: Any) -> None:
    """A replica that ran no tower may need no gradient in its first layers, whose collectives the others wait for."""
    if _has_towers(pretrained) and (layers := _certain_layers(pretrained, parallel_dims)):
        layers[0].register_forward_pre_hook(_needing_gradient, prepend=True)


def _meet_before_gathering(parallel_dims: ParallelDims, *_: object) -> None:
    """Ranks that have begun a backward which this one left out must hear of it before FSDP2 waits for them."""
    if not in_backward():
        with agreement(parallel_dims, with_replicas=True):
            pass


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The entries of the outermost lists of modules."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and type(child).forward is not nn.Module.forward:
            yield child
        else:
            yield from _layers(child)


def _has_towers(model: Any) -> bool:
    return "text_config" in model.config.sub_configs


def _certain_layers(model: Any, parallel_dims: ParallelDims) -> list[nn.Module]:
    if parallel_dims.dp > 1 and any(key.endswith("layerdrop") and rate for key, rate in model.config.to_dict().items()):
        return []
    layers = _layers(model.get_decoder() if _has_towers(model) else model.base_model)
    # Every layer of T5 reads the first one's table.
    return [layer for layer in layers if not any("relative_attention_bias" in n for n, _ in layer.named_modules())]


def _untied(model: nn.Module, units: list[nn.Module]) -> list[nn.Module]:
    """Those that share no parameter with the rest of the model."""

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))

    overall = uses(model)
    return [unit for unit in units if (own := uses(unit)) and all(overall[key] == own[key] for key in own)]


def _needing_gradient(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if torch.is_grad_enabled() and args and isinstance(args[0], Tensor) and not args[0].requires_grad:
        return args[0].detach().requires_grad_(), *args[1:]
    return args


def _compare_calls(group: Group, model: nn.Module, units: list[nn.Module]) -> None:
    """Replicas that called different units of one size would swap parts of their weights, with no error."""
    names = {module: name for name, module in model.named_modules()}
    labels = [names[unit] for unit in units] + ["no more"]

    def compare(index: int, *_: object) -> None:
        if not in_backward() and len(called := {row[0] for row in group.all_gather([index])}) > 1:
            raise ValueError(
                f"With sharded weights all replicas must call the same layers, but they call "
                f"{' and '.join(labels[each] for each in sorted(called))}. Hold such modules in an nn.ModuleDict."
            )

    def finishing(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        compare(len(units))
        return output

    for index, unit in enumerate(units):
        unit.register_forward_pre_hook(partial(compare, index), prepend=True)
    model.forward = Override(model.forward, finishing)


class _Pause:
    def __init__(self, model: Any) -> None:
        self._model, self._depth = model, 0

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward only accumulates inside, in gradients that are not sharded."""
        self._depth += 1
        self._model.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            self._depth -= 1
            self._model.set_requires_gradient_sync(not self._depth)
