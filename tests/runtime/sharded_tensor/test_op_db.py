"""torch's own operator samples on shards: plain, in place and with `out=`, and each tensor split in turn."""

import warnings
from contextlib import suppress
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from runtime.sharded_tensor.boundary import distribute
from runtime.sharded_tensor.context import ShardContext
from runtime.sharded_tensor.monitor import Monitor
from runtime.sharded_tensor.placement import Placements
from runtime.sharded_tensor.tensor import whole
from tests.support.shards import random_owners, world
from tests.support.sweeps import slow

pytestmark = pytest.mark.imports("torch.testing._internal.common_methods_invocations")

# Their results are random or uninitialised, or they read or expose raw memory.
LEFT_OUT = ("empty", "rand", "dropout", "bernoulli", "normal", "uniform", "exponential", "cauchy", "geometric", "rrelu")
LEFT_OUT += ("multinomial", "fractional", "lowrank", "resize", "as_strided", "jiterator", "sparse", "attention")
# torch cannot index its uint64.
LEFT_OUT += ("hash_tensor",)


def forms(info, sample):
    """Each is a function and its arguments."""
    given = ((sample.input, *sample.args), sample.kwargs)
    yield "plain", info.op, given
    if info.inplace_variant is not None and not sample.broadcasts_input:
        yield "in place", info.inplace_variant, given
    if info.supports_out:
        with suppress(Exception):
            out = info.op(*copied(given[0]), **copied(given[1]))
            out = tree_map_only(torch.Tensor, torch.zeros_like, tuple(out) if isinstance(out, tuple) else out)
            yield "out=", info.op, (given[0], given[1] | {"out": out})


def copied(values):
    return tree_map_only(torch.Tensor, lambda x: x.detach().clone(), values)


def outcome(function, leaves, structure):
    """The results, and the arguments afterwards."""
    args, kwargs = tree_unflatten(leaves, structure)
    found = tree_flatten((function(*args, **kwargs), leaves))[0]
    return [whole(x) for x in found if isinstance(x, torch.Tensor | int | float | complex)]


def wrong_ops(part, parts, samples):
    """A shard may refuse an op, with a ValueError. Anything else must be as on one device."""
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    table, rng, wrong, compared = Placements(world(), "text"), np.random.default_rng(part), {}, 0
    for info in op_db[part::parts]:
        if torch.float64 not in info.supported_dtypes("cpu") or any(word in info.name for word in LEFT_OUT):
            continue
        torch.manual_seed(0)
        large = (s for s in islice(info.sample_inputs("cpu", torch.float64), 40) if getattr(s.input, "ndim", 1))
        for form, function, given in (form for sample in islice(large, samples) for form in forms(info, sample)):
            leaves, structure = tree_flatten(given)
            try:
                expected = outcome(function, copied(leaves), structure)
            except Exception:
                continue
            for index, x in enumerate(leaves):
                if not (isinstance(x, torch.Tensor) and x.ndim and x.layout == torch.strided):
                    continue
                dim, ours = int(rng.integers(x.ndim)), copied(leaves)
                placement = table.of(random_owners(rng, x.shape[dim], table.group.size))
                ours[index] = distribute(ShardContext(Monitor(table.group)), ours[index], dim, placement)
                try:
                    torch.testing.assert_close(outcome(function, ours, structure), expected, equal_nan=True)
                    compared += 1
                except Exception as error:
                    if not (isinstance(error, ValueError) and "shard" in str(error)):
                        wrong[f"{info.name}, {form}"] = f"argument {index}: {str(error)[:150]}"
    return wrong, compared


@pytest.mark.sweep
@pytest.mark.parametrize(("part", "samples"), [(0, 2), *(slow(part, 12) for part in range(4))])
def test_each_op_gives_and_writes_what_it_does_on_one_device(ranks, part, samples):
    for wrong, compared in ranks(2).run(wrong_ops, part, 4, samples):
        assert not wrong, "\n".join(map(str, wrong.items()))
        assert compared > 500
