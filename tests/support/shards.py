"""Run a function on shards with random placements and strides, and compare it with one device, in backward too."""

import copy
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from runtime.comm.transport import Group
from runtime.sharded_tensor import registry, tensor
from runtime.sharded_tensor.boundary import distribute, to_whole
from runtime.sharded_tensor.context import ShardContext
from runtime.sharded_tensor.monitor import Monitor
from runtime.sharded_tensor.placement import Placements


def world():
    return Group(tuple(range(dist.get_world_size())), dist.get_rank(), dist.group.WORLD)


def random_owners(rng, size, ranks):
    """Scattered, in runs, or with some ranks left empty."""
    used = rng.permutation(ranks)[: rng.integers(1, ranks + 1) if rng.random() < 0.4 else ranks]
    owners = rng.choice(used, size)
    return np.sort(owners) if rng.random() < 0.4 else owners


def in_random_order(rng, x):
    order = rng.permutation(x.ndim).tolist()
    return x.permute(order).contiguous().permute(np.argsort(order).tolist())


class OneDeviceError(Exception):
    """The function fails on plain tensors too, as some of torch's ops do for strides that are not the usual."""


def assert_as_on_one_device(function, arguments, seed, *, dim=None, tolerance=1e-9):
    """dim: where to split the first tensor. By default each is split anywhere, or left whole. Returns the monitor."""
    rng, group = np.random.default_rng(seed), world()
    context, table, placements = ShardContext(Monitor(group)), Placements(group, "text"), {}
    if dim is None and rng.random() < 0.5:
        arguments = tree_map_only(
            torch.Tensor, lambda x: in_random_order(rng, x.detach()).requires_grad_(x.requires_grad), arguments
        )

    def shard(x):
        is_first = not placements
        if not x.ndim or (not is_first and (dim is not None or rng.random() < 0.3)):
            return x
        alike = [own for own in range(x.ndim) if x.shape[own] in placements]
        own = dim if dim is not None else int(rng.choice(alike if alike and rng.random() < 0.8 else x.ndim))
        if x.shape[own] not in placements or rng.random() < 0.25:
            placements[x.shape[own]] = table.of(random_owners(rng, x.shape[own], group.size))
        return distribute(context, x, own, placements[x.shape[own]])

    def run(split):
        leaves = tree_map_only(torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), arguments)
        given = tree_map_only(torch.Tensor, lambda x: split(x).clone(), copy.copy(leaves))
        results = tree_map_only(torch.Tensor, to_whole, function(*given))
        learned = [y for y in tree_leaves(results) if isinstance(y, torch.Tensor) and y.requires_grad]
        if learned:
            weighed = (y * torch.arange(y.numel()).cos().view(y.shape) for y in learned)
            sum(torch.view_as_real(y).sum() if y.is_complex() else y.sum() for y in weighed).backward()
        gradients = [x.grad for x in tree_leaves(leaves) if isinstance(x, torch.Tensor)]
        return [y for y in (*tree_leaves(results), *gradients) if not isinstance(y, str)]

    try:
        expected = run(lambda x: x)
    except RuntimeError as error:
        raise OneDeviceError from error
    found = run(shard)
    assert not any(map(tensor.is_sharded, found))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return context.monitor


@contextmanager
def rules_that_ran():
    """A set that gets the name under which each rule is registered, when it serves an op without gathering it."""
    names = set()

    def spying(rule, table, prefix, name):
        if rule is None:
            return None
        key = next((each for each in (name, name.removesuffix("_")) if each in table), None)
        key = key or next(each for each in table if each.startswith("<") and table[each] is rule)

        def spy(*args, **kwargs):
            if (out := rule(*args, **kwargs)) is not NotImplemented:
                names.add(prefix + key)
            return out

        return spy

    def lookup(op):
        entry = registry.lookup(op)
        rule = spying(entry.rule, registry.RULES, "", entry.schema.name)
        linear_rule = spying(entry.linear_rule, registry.LINEAR_RULES, "linear ", entry.schema.name)
        return entry._replace(rule=rule, linear_rule=linear_rule)

    with patch.object(tensor, "lookup", lookup):
        yield names
