"""Give memory and first values to a transformers model that was built on the meta device, and has been sharded."""

from typing import Any

import torch

from runtime.base.rng import derive_seed, draw_seed, stream
from runtime.comm.dtensor import axes_within, own_part
from runtime.comm.mesh import ParallelDims
from runtime.parallel.buckets import broadcast
from runtime.parallel.weight_sync import buffers_by_name


def initialise(parallel_dims: ParallelDims, model: Any) -> None:
    """It is the model's own initialisation, which also fills the buffers that no checkpoint holds."""
    kind = parallel_dims.weights_mesh.device_type
    device = torch.device(kind) if kind == "cpu" else torch.device(kind, torch.accelerator.current_device_index())
    filled = {name: buffer for name, buffer in model.named_buffers() if not buffer.is_meta}
    model.to_empty(device=device)
    for each in (*model.modules(), *model.parameters(), *model.buffers()):
        vars(each).pop("_is_hf_initialized", None)
    # With one seed, all shards of a weight would be equal.
    with stream(derive_seed(draw_seed(), parallel_dims.rank), device):
        model.initialize_weights()
    for name, buffer in filled.items():
        model.get_buffer(name).copy_(buffer)
    broadcast(parallel_dims.world, buffers_by_name(model).values())
    uncut = (
        p for p in model.parameters() if all(p.placements[a].is_replicate() for a in axes_within(p, parallel_dims.tp))
    )
    broadcast(parallel_dims.tp, map(own_part, uncut))
