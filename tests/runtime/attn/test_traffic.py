"""What `explain` states is what the runtime does."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import planner
import runtime
from runtime.kernels.cpu.kernel import CpuKernel
from tests.support.attention_cases import Case, differences
from tests.support.grids import STRATEGIES, degree
from tests.support.models import tiny, token_ids
from tests.support.plans import explained, small_spec

SHAPES = {
    "packed rows": {"rows": ((9, 1, 27), (37,)), "heads": 6, "kv_heads": 3, "dtype": "float32"},
    "window": {"rows": ((41,),), "window": 6, "layout": "contiguous", "value_dim": 4, "dtype": "bfloat16"},
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("cp", [2, 3, 4])
def test_explain_states_the_bytes_handed_to_the_transport(ranks, cp, strategy, shape):
    case = Case(cp, strategy, ulysses=degree(strategy, cp), **SHAPES[shape])
    results, stated = ranks(cp).run(differences, case), explained(case.spec())["attention"]["decoder"]
    assert sum(stated["sent_bytes"]) > 0
    assert [result["forward_bytes"] for result in results] == stated["sent_bytes"]
    assert [result["backward_bytes"] for result in results] == stated["backward_sent_bytes"]
    assert [result["pairs"] for result in results] == stated["pairs"]


def ring_events():
    events, post, forward = [], dist.batch_isend_irecv, CpuKernel.forward

    class Handle:
        def __init__(self, work):
            self.work = work

        def wait(self):
            events.append("wait")
            return self.work.wait()

    def posting(operations):
        events.append("start")
        return [Handle(work) for work in post(operations)]

    def computing(*arguments):
        events.append("compute")
        forward(*arguments)

    plan = planner.compile(small_spec(3, length=24, layout="zigzag"))
    with patch.object(dist, "batch_isend_irecv", posting), patch.object(CpuKernel, "forward", computing):
        runtime.attention(plan, torch.randn(1, 4, 8, 8), torch.randn(1, 2, 8, 8), torch.randn(1, 2, 8, 8))
    return [event for event, before in zip(events, [None, *events], strict=False) if event != before]


def test_each_transfer_is_in_flight_while_the_tiles_before_it_run(ranks):
    assert ranks(3).run(ring_events) == [["start", "compute", "wait"] * 2 + ["compute"]] * 3


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max(self.elements, *(t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor)), 0)
        return result


def largest_in_a_training_step(family, changes):
    model = tiny(family, vocab_size=2048, max_position_embeddings=4096, num_hidden_layers=1, **changes)
    runtime.apply(planner.compile({"topology": {"cp": 2}}), model)
    ids, mask = token_ids(1, 4096), (torch.arange(4096) >= 100)[None]
    with LargestTensor() as largest:
        model(input_ids=ids, attention_mask=mask, labels=ids).loss.backward()
    return largest.elements


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("mistral", {"sliding_window": 1500})])
def test_neither_a_square_mask_nor_the_logits_are_ever_built(ranks, family, changes):
    # A rank's own square of the mask, and its own logits, would each have 2048 x 2048 elements.
    assert max(ranks(2).run(largest_in_a_training_step, family, changes)) <= 2048 * 2048 // 8
