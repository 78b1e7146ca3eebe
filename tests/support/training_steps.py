"""Compare a training step of a wrapped causal language model with one process."""

import torch.distributed as dist

import planner
import runtime
from tests.support.models import (
    assert_close,
    assert_same_gradients,
    tiny,
)


def pair(family="llama", spec=None, topology=None, **changes):
    """A wrapped model and its unwrapped twin."""
    topology = {"cp": dist.get_world_size(), "timeout": 120, **(topology or {})}
    plan = planner.compile({"topology": topology, **(spec or {})})
    return runtime.apply(plan, tiny(family, **changes)), tiny(family, **changes)


def compare_step(model, reference, **batch):
    loss, expected = model(**batch).loss, reference(**batch).loss
    assert_close(loss, expected)
    loss.backward()
    expected.backward()
    assert_same_gradients(model, reference)
