"""Cut a wrapped model's weights as `topology.tp`, `ep` and `weights` ask."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from planner.backend import Compiled
from runtime.adapters.module.match_spec import check_tensor_parallel
from runtime.comm.dtensor import axes_within, holds_dtensors, is_dtensor, is_split_by_expert
from runtime.comm.mesh import started
from runtime.parallel import fsdp, meta_init, tensor_parallel
from runtime.parallel.state_dict import save_and_load_whole
from runtime.wrapper.parameter_hooks import refuse_parameter_hooks


def prepare(compiled: Compiled, model: nn.Module, pretrained: Any) -> Callable[[], None]:
    """Refuse what cannot be cut, and return the function that cuts it, for when the model has been wrapped.

    pretrained: the transformers model in it, or None.
    """
    topology, parallel_dims = compiled.spec.topology, started(compiled)
    sharded, styles = topology.weights == "sharded", {}
    if sharded:
        refuse_parameter_hooks(model, before_sharding=True)
        fsdp.check_shardable(model)
    if topology.tp > 1 and pretrained is None:
        check_tensor_parallel(model)
    elif topology.tp > 1 and not any(is_dtensor(p) and axes_within(p, parallel_dims.tp) for p in model.parameters()):
        if holds_dtensors(model):
            raise ValueError("The model is sharded already, so its TP plan comes too late. Call runtime.apply first.")
        # Heads that tp does not divide are refused here, by the key of the spec.
        compiled.with_config(pretrained.config.to_dict())
        styles = tensor_parallel.read_styles(pretrained, topology.tp)
    split_experts = _prepare_experts(compiled, model, pretrained) if topology.splits_experts else None

    def cut() -> None:
        if split_experts is not None:
            split_experts()
        tensor_parallel.cut(parallel_dims, model, styles)
        head = None if pretrained is None else pretrained.get_output_embeddings()
        if head is not None and holds_dtensors(head) and topology.tp > 1:
            tensor_parallel.PadEmptyInput(head)
        if sharded:
            fsdp.shard(parallel_dims, model, pretrained)
            if model is pretrained and all(parameter.is_meta for parameter in model.parameters()):
                meta_init.initialise(parallel_dims, model)
        if pretrained is not None and (sharded or topology.splits_experts):
            fsdp.run_same_backward(parallel_dims, pretrained)
        save_and_load_whole(compiled, model)

    return cut


def _prepare_experts(compiled: Compiled, model: nn.Module, pretrained: Any) -> Callable[[], None]:
    if pretrained is None:
        raise ValueError(f"topology.ep splits the experts of a transformers model, and not {type(model).__name__}.")
    from runtime.adapters.hf.experts import adopt_experts, prepare_experts  # transformers is optional.

    if any(map(is_split_by_expert, model.parameters())):
        return partial(adopt_experts, pretrained)
    if compiled.spec.topology.weights == "external":
        raise ValueError("topology.ep needs `weights: replicated` or `sharded`, unless transformers has cut the model.")
    return prepare_experts(started(compiled), pretrained)
