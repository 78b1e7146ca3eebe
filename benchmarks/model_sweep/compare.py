"""One training step of a wrapped model against the same step in one process, on plain, padded and packed rows."""

import copy

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

BATCHES, TOKENS, FIRST_DOCUMENT = ("plain", "padded", "packed"), 21, 8
# Many models round their norms, softmax or logits to float32.
TOLERANCE = 1e-4
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def batch_of(kind, *, shifts=True):
    """The wrapped model's batch, and the weighted batches whose losses add up to its own in one process."""
    ids = torch.randint(4, 100, (2, TOKENS), generator=torch.Generator().manual_seed(1))
    batch = {"input_ids": ids, "labels": ids}
    if kind == "padded":
        real = torch.arange(TOKENS) < torch.tensor([[TOKENS], [TOKENS - 3]])
        batch |= {"attention_mask": real.long(), "labels": ids.masked_fill(~real, -100)}
    if kind != "packed":
        return batch, [(1, batch)]
    documents = [each.contiguous() for each in ids.split([FIRST_DOCUMENT, TOKENS - FIRST_DOCUMENT], 1)]
    alone = [{"input_ids": x, "labels": x, "position_ids": torch.arange(x.shape[1]).repeat(2, 1)} for x in documents]
    batch["position_ids"] = torch.cat([each["position_ids"] for each in alone], 1)
    return batch, [((each["labels"].shape[1] - shifts) / (TOKENS - 2 * shifts), each) for each in alone]


def step(model, weighted):
    """The loss, and then every gradient."""
    model.zero_grad()
    loss = sum(weight * model(**copy.deepcopy(batch)).loss for weight, batch in weighted)
    loss.backward()
    return [loss.detach(), *(torch.zeros_like(x) if x.grad is None else x.grad for x in model.parameters())]


class NoFloat32(TorchDispatchMode):
    """Keeps a float64 model in float64 where its code asks for float32."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        args, kwargs = tree_map(lambda x: torch.float64 if x is torch.float32 else x, (args, kwargs or {}))
        return op(*args, **kwargs)


def exact_step(model, weighted):
    """`step` of a float64 model, without any rounding to float32."""
    with NoFloat32():
        return step(model, weighted)


def difference(found, expected):
    """The largest on any rank, each relative to its tensor's largest entry unless that is only rounding."""
    pairs = [(x, y) for x, y in zip(found, expected, strict=True) if y.numel()]
    floor = 1e-3 * max(float(y.abs().max()) for _, y in pairs[1:])
    worst = torch.stack([((x - y).abs().max() / y.abs().max().clamp(min=floor)).double() for x, y in pairs])
    worst = worst.nan_to_num(torch.inf).max()
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return float(worst)


class _LocalProducts(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(isinstance(x, torch.Tensor) and type(x) not in _PLAIN for x in tree_leaves((args, kwargs))):
            return NotImplemented  # The subclass then runs, and its own ops come here.
        if op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.total += args[-2].numel() * args[-1].shape[1]
        return op(*args, **kwargs or {})


def linear_work(model, batch):
    """The multiplications that this rank does in the linear layers of a forward."""
    with torch.no_grad(), _LocalProducts() as counter:
        model(**{name: x for name, x in batch.items() if name != "labels"})
    return counter.total
