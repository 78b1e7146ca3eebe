"""No kernel leaves its tensors. Every test under the interpreter checks that; these add the largest sizes."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

import planner
from benchmarks.lone_rank import lone_rank
from runtime.kernels.triton import config
from tests.support.bounds import bounds_checked
from tests.support.interpreter import needs_interpreter

pytestmark = [pytest.mark.cuda, needs_interpreter]

TOKENS = 1 << 21


def read_past_the_end():
    from runtime.kernels.triton.backward import statistics_kernel

    out, lse = torch.zeros(2, 8, 1, 16), torch.zeros(9)
    with bounds_checked():
        statistics_kernel[1,](out[0], out[1], lse, torch.zeros(18), 9, 1, 16, 16, 16)


def test_a_load_from_a_neighbouring_tensor_is_caught(ranks):
    with pytest.raises(pytest.fail.Exception, match="elements 0 to 143 of a tensor that has 128"):
        ranks(1).run(read_past_the_end)


def furthest_offsets(strategy, candidate):
    """Record a rank's launches on the meta device, and interpret a few programs of each."""
    from triton.runtime.interpreter import interpreter_builder as builder

    from tests.support.meta_device import KERNELS, launches

    layer = {"heads": 32, "kv_heads": 16, "head_dim": 128, "window": 100}
    spec = {"topology": {"cp": 2, "strategy": strategy}, "attention": {"decoder": layer}}
    plan = planner.compile(spec | {"sequences": {"text": {"length": 2 * TOKENS, "layout": "zigzag"}}})
    run = lone_rank(plan, 1, torch.empty(1, 1, dtype=torch.float16, device="meta"))
    with (
        launches() as found,
        patch.object(config, "candidates", lambda t, real=config.candidates: [real(t)[candidate]]),
    ):
        run()
    furthest = {}
    for launch in (each for each in found if each.name in KERNELS):
        programs = np.linspace(0, launch.programs - 1, 5).astype(int)

        def go_to(x, y, z, programs=programs):
            builder.grid_idx = (int(programs[x]), y, z)

        with bounds_checked() as accesses, patch.object(builder, "set_grid_idx", go_to):
            launch.kernel[len(programs),](*launch.arguments, **launch.keywords)
        furthest[launch.name] = max(accesses.furthest, furthest.get(launch.name, 0))
    return furthest


@pytest.mark.sweep
@pytest.mark.parametrize(("strategy", "candidate"), [("ulysses", 0), ("direct", 1), ("ring", 2)])
def test_offsets_hold_at_two_million_tokens_a_rank(ranks, strategy, candidate):
    (furthest,) = ranks(1).run(furthest_offsets, strategy, candidate)
    assert {"forward_kernel", "dkv_kernel", "statistics_kernel", "copy_kernel", "add_kernel"} <= furthest.keys()
    assert min(furthest[name] for name in ("forward_kernel", "dkv_kernel", "statistics_kernel")) > 1 << 32
