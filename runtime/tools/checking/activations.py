"""Record what each module returns, to tell whether it was split and where a difference begins."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from runtime.base.torch_internals import subclasses_off
from runtime.comm.transport import Group
from runtime.sharded_tensor.tensor import ShardedTensor, whole
from runtime.tools.checking.report import on_each_rank

Activations = dict[str, list[Tensor]]
"""For each module, in the order in which they first finished, the [vectors, width] that each call returned."""

_VECTORS_COMPARED = 64


@contextmanager
def recording(model: nn.Module, real: Tensor | None = None) -> Iterator[Activations]:
    """real: [rows, tokens], False at the padding, whose outputs are left out."""
    found: Activations = defaultdict(list)

    def note(name: str, module: nn.Module, inputs: object, output: object) -> None:
        tensors = (leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
        # A shard must show what this rank holds, and not gather the sequence.
        with subclasses_off():
            if (tensor := next((t for t in tensors if t.is_floating_point() and t.ndim > 1), None)) is not None:
                own = tensor.local if isinstance(tensor, ShardedTensor) and tensor.axis is not None else whole(tensor)
                tensor = own.detach().clone().to("cpu", torch.float64)
                padded = real is not None and tensor.ndim > 2 and tensor.shape[:2] == real.shape
                found[name].append((tensor[real] if padded else tensor).flatten(end_dim=-2))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            # A hook on the output projection would change how the loss is computed.
            if name and module is not _output_projection(model):
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
        yield found


def _output_projection(model: nn.Module) -> object:
    return getattr(model, "get_output_embeddings", lambda: None)()


def shares(group: Group, ours: Activations, theirs: Activations) -> list[float]:
    """For each module, the largest share of one device's vectors that any rank computed."""
    own = [sum(map(len, ours.get(name, ()))) / max(sum(map(len, calls)), 1) for name, calls in theirs.items()]
    return list(map(max, zip(*on_each_rank(group, own), strict=True)))


def first_difference(group: Group, ours: Activations, theirs: Activations, tolerance: float) -> str | None:
    """The first module that returns, on one device, a vector that no rank has. The layout does not matter to that."""
    for name, calls in theirs.items():
        want = torch.cat([call for call in calls if call.shape[1] == calls[0].shape[1]])
        want = want[:: max(len(want) // _VECTORS_COMPARED, 1)]
        alike = [call for call in ours.get(name, ()) if call.shape[1] == want.shape[1] and len(call)]
        gaps = torch.full((len(want),), torch.inf)
        if alike and want.numel():
            gaps = torch.cdist(want, torch.cat(alike), p=torch.inf).amin(1) / want.abs().max().clamp(min=1e-30)
        ran, *nearest = zip(*on_each_rank(group, [bool(alike), *gaps.nan_to_num(torch.inf).tolist()]), strict=True)
        if any(ran) and any(min(gap) > tolerance for gap in nearest):
            return name
    return None
