"""A profiler's trace names each step as `explain` does."""

import re

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

import planner
import runtime
from tests.support.models import tiny, token_ids
from tests.support.plans import small_spec


def names_in_trace(work):
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        work()
    return [event.name for event in sorted(trace.events(), key=lambda event: event.time_range.start)]


def traced_and_explained(strategy, ulysses):
    plan = planner.compile(small_spec(4, strategy, ulysses, documents=[30, 11], layout="zigzag"))
    q, k = (torch.randn(1, heads, len(runtime.positions(plan)), 8, requires_grad=True) for heads in (4, 2))
    names = names_in_trace(lambda: runtime.attention(plan, q, k, k).sum().backward())
    rows = re.findall(r"^  (?:(forward|backward)|(start|wait|run) +(.+?))  ", plan.explain(rank=dist.get_rank()), re.M)
    explained = [f"decoder {direction}" if direction else f"{verb} {step}" for direction, verb, step in rows]
    return [name for name in names if re.match("(decoder|start|wait|run) ", name)], explained


@pytest.mark.parametrize(("strategy", "ulysses"), [("hybrid", 2), ("direct", None)])
def test_the_trace_lists_a_ranks_steps_in_the_order_of_explain(ranks, strategy, ulysses):
    for traced, explained in ranks(4).run(traced_and_explained, strategy, ulysses):
        assert traced == explained
        assert len(traced) > 10


def names_of_a_training_step():
    model, ids = runtime.apply(planner.compile({"topology": {"cp": 2}}), tiny()), token_ids(1, 16)
    training = names_in_trace(lambda: model(input_ids=ids, labels=ids).loss.backward())
    return {*training, *names_in_trace(lambda: model(input_ids=ids).logits.tolist())}


def test_the_steps_around_attention_are_named_too(ranks):
    for names in ranks(2).run(names_of_a_training_step):
        assert {"split text", "gather text", "reduce loss", "average gradients", "decoder backward"} <= names
