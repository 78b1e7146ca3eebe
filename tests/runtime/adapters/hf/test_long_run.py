"""A new shape at every step leaves nothing behind."""

import gc

import pytest
import torch
import torch.distributed as dist

import planner
import runtime
from planner.compiled import CACHED_BINDINGS, Compiled
from tests.support.models import restarting_positions, tiny, token_ids


def census():
    gc.collect()
    objects = gc.get_objects()
    tensors = [each for each in objects if issubclass(type(each), torch.Tensor)]
    bindings = sum(type(each) is Compiled for each in objects)
    return len(objects), len(tensors), bindings, dist.get_pg_count()


def many_steps():
    model = runtime.apply(planner.compile({"topology": {"cp": 2}}), tiny(num_hidden_layers=1))
    shapes = [[[a, b]] for a in range(8, 33) for b in range(8, 28)]
    counts = [census()]
    for step, index in enumerate(torch.randperm(len(shapes)).tolist(), 1):
        ids = token_ids(1, sum(shapes[index][0]))
        model(input_ids=ids, position_ids=restarting_positions(shapes[index]), labels=ids).loss.backward()
        if step in (100, 500):
            counts.append(census())
    return counts


@pytest.mark.sweep
def test_500_shapes_keep_memory_flat_the_cache_bounded_and_the_groups_as_they_were(ranks):
    for start, early, late in ranks(2).run(many_steps):
        assert late[0] - early[0] < 400, "fewer than one object for each step"
        assert late[1] - early[1] < 40
        assert late[2] - start[2] <= CACHED_BINDINGS + 2
        assert late[3] == start[3]
