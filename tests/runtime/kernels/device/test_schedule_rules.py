"""What gloo forgives and NCCL and HCCL do not, checked on the calls that real ranks hand to torch."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import planner
import runtime
from runtime.comm import mesh
from runtime.comm.transport import Group
from tests.support.attention_cases import Case
from tests.support.grids import STRATEGIES, degree
from tests.support.models import tiny, token_ids

pytestmark = [pytest.mark.cuda, pytest.mark.npu]

HCCL_SUMS = {torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}


class Message(NamedTuple):
    sender: int
    receiver: int
    dtype: torch.dtype
    count: int
    tag: int = 0
    contiguous: bool = True


class Posted(NamedTuple):
    """kind: a collective's name, `batch` or `unbatched`. waits: how often each handle was awaited."""

    group: tuple
    kind: str
    messages: tuple
    waits: list


@contextmanager
def recording():
    """A list of this rank's calls, on fresh groups that claim to be HCCL's."""
    calls, rank = [], dist.get_rank()

    def members(group):
        return tuple(dist.get_process_group_ranks(group))

    class Handle:
        def __init__(self, work, waits):
            self.work, self.waits, self.number = work, waits, len(waits)
            waits.append(0)

        def wait(self):
            self.waits[self.number] += 1
            return self.work.wait()

    def described(op):
        ends = (rank, op.peer) if op.op is dist.isend else (op.peer, rank)
        return Message(*ends, op.tensor.dtype, op.tensor.numel(), op.tag, op.tensor.is_contiguous())

    def batch(operations, original=dist.batch_isend_irecv):
        calls.append(Posted(members(operations[0].group), "batch", tuple(map(described, operations)), []))
        posted = len(calls)
        works = original(operations)
        # On gloo a batch is itself made of single sends and receives.
        del calls[posted:]
        return [Handle(work, calls[-1].waits) for work in works]

    def collective(name, original):
        def call(tensor, *args, group):
            calls.append(Posted(members(group), name, (Message(-1, -1, tensor.dtype, tensor.numel()),), []))
            return original(tensor, *args, group=group)

        return call

    def all_to_all(received, sent, receives, sends, *, group, async_op, original=dist.all_to_all_single):
        ranks = members(group)
        messages = [Message(rank, peer, sent.dtype, n) for peer, n in zip(ranks, sends, strict=True)]
        messages += [Message(peer, rank, received.dtype, n) for peer, n in zip(ranks, receives, strict=True)]
        between_ranks = tuple(m for m in messages if m.count and m.sender != m.receiver)
        calls.append(Posted(ranks, "all_to_all", between_ranks, []))
        return Handle(original(received, sent, receives, sends, group=group, async_op=async_op), calls[-1].waits)

    def unbatched(original):
        def call(group, *args):
            calls.append(Posted(members(group), "unbatched", (), []))
            return original(group, *args)

        return call

    send, recv = dist.ProcessGroup.send, dist.ProcessGroup.recv
    with ExitStack() as stack:
        stack.enter_context(patch.object(mesh, "_made", {}))
        stack.enter_context(patch.object(dist, "get_backend_config", lambda group=None: "cpu:hccl"))
        stack.enter_context(patch.multiple(dist, batch_isend_irecv=batch, all_to_all_single=all_to_all))
        stack.enter_context(patch.multiple(dist.ProcessGroup, send=unbatched(send), recv=unbatched(recv)))
        for name in ("all_reduce", "broadcast"):
            stack.enter_context(patch.object(dist, name, collective(name, getattr(dist, name))))
        yield calls


def faults(calls):
    """The rules that the ranks' calls break."""
    found = set()
    for own in calls:
        first = {call.group: call.kind for call in reversed(own)}
        messages = [message for call in own if call.kind == "batch" for message in call.messages]
        broken = {
            "a batch is a group's first call": "batch" in first.values(),
            "a message is not batched": any(call.kind == "unbatched" for call in own),
            "a batch has two messages for a peer": any(
                len({message[:2] for message in call.messages}) < len(call.messages) for call in own
            ),
            "a message has a tag": any(message.tag for message in messages),
            "a message is empty or strided": any(not (m.count and m.contiguous) for m in messages),
            "a rank sends to itself": any(message.sender == message.receiver for message in messages),
            "a handle is not awaited once": any(waits != 1 for call in own for waits in call.waits),
            "HCCL cannot add a dtype": any(
                c.kind == "all_reduce" and c.messages[0].dtype not in HCCL_SUMS for c in own
            ),
        }
        found |= {rule for rule, is_broken in broken.items() if is_broken}
    return found | (set() if completes(calls) else {"the ranks disagree on the order"})


def completes(calls):
    """Replay the calls as a device runs them: one at a time on each rank, and no send is buffered."""
    queues = [[(call, list(call.messages)) for call in own if call.messages] for own in calls]
    moved = True
    while moved:
        moved = False
        for rank, queue in enumerate(queues):
            if not queue:
                continue
            call, pending = queue[0]
            heads = {peer: queues[peer][0] for peer in call.group if queues[peer]}
            if call.kind not in ("batch", "all_to_all"):
                if [head[:3] for head, _ in heads.values()] == [call[:3]] * len(call.group):
                    moved = [queues[peer].pop(0) for peer in call.group]
                continue
            for peer, (theirs, awaited) in heads.items():
                ends = (rank, peer)
                sent, wanted = (next((m for m in side if m[:2] == ends), None) for side in (pending, awaited))
                if peer != rank and theirs[:2] == call[:2] and sent and wanted and sent[:4] == wanted[:4]:
                    pending.remove(sent)
                    awaited.remove(wanted)
                    moved = True
            if not pending:
                moved = queue.pop(0)
    return not any(queues)


def attention_calls(case):
    with recording() as calls:
        plan, sizes = planner.compile(case.spec()), (case.heads, case.kv_heads, case.kv_heads)
        whole = [torch.randn(len(case.rows), heads, case.length, 8, requires_grad=True) for heads in sizes]
        out = runtime.attention(plan, *(runtime.shard(plan, tensor, 2) for tensor in whole))
        runtime.gather(plan, out, 2).sum().backward()
    return calls


SHAPES = {
    "causal": {"rows": ((32,),)},
    "window with idle ranks": {"rows": ((32,),), "window": 3, "layout": "contiguous"},
    "packed rows and uneven heads": {"rows": ((9, 1, 14, 5), (20, 9)), "heads": 6, "kv_heads": 3},
    "a rank without tokens": {"rows": ((3,),)},
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_attention_keeps_the_rules(ranks, strategy, shape):
    calls = ranks(4).run(attention_calls, Case(4, strategy, ulysses=degree(strategy, 4), **SHAPES[shape]))
    assert all(Counter(call.kind for call in own)["all_to_all"] >= 6 for own in calls) == (strategy == "ulysses")
    assert strategy == "ulysses" or any(call.kind == "batch" for own in calls for call in own)
    assert faults(calls) == set()


def training_calls():
    with recording() as calls:
        model, ids = runtime.apply(planner.compile({"topology": {"cp": 2}}), tiny().double()), token_ids(1, 15)
        model(input_ids=ids, labels=ids).loss.backward()
    return calls


def test_a_float64_training_step_on_two_replicas_keeps_the_rules(ranks):
    calls = ranks(4).run(training_calls)
    assert {call.group for call in calls[0]} == {(0, 1), (0, 1, 2, 3)}
    assert faults(calls) == set()


def float64_sums():
    group, rank = Group((0, 1, 2), dist.get_rank(), dist.group.WORLD), dist.get_rank()
    with recording():
        tensors = (torch.tensor(value, dtype=torch.float64) for value in (rank / 4, [1 + 2.0**-50 * rank, -rank]))
        return [group.all_reduce(tensor).tolist() for tensor in tensors]


def test_float64_sums_lose_no_bit_on_hccl(ranks):
    assert ranks(3).run(float64_sums) == [[0.75, [3 + 3 * 2.0**-50, -3]]] * 3


def careless_calls(fault):
    """An exchange between two ranks that gloo completes."""
    group, peer, tag = dist.group.WORLD, 1 - dist.get_rank(), int(fault == "a message has a tag")
    receive, send = (dist.P2POp(op, torch.ones(1), peer, group, tag) for op in (dist.irecv, dist.isend))
    with recording() as calls:
        if fault != "a batch is a group's first call":
            dist.all_reduce(torch.ones(1, dtype=torch.float64 if "dtype" in fault else None), group=group)
        if fault == "a message is not batched":
            handles = [dist.irecv(torch.ones(1), peer), dist.isend(torch.ones(1), peer)]
        elif fault == "the ranks disagree on the order":
            handles = dist.batch_isend_irecv([send]) + dist.batch_isend_irecv([receive])
        else:
            handles = dist.batch_isend_irecv([receive, send] * (1 + ("two messages" in fault)))
        for handle in handles:
            handle.wait()
    return calls


@pytest.mark.parametrize(
    "fault",
    [
        "a batch is a group's first call",
        "a message is not batched",
        "a batch has two messages for a peer",
        "a message has a tag",
        "HCCL cannot add a dtype",
        "the ranks disagree on the order",
    ],
)
def test_the_check_notices_what_gloo_forgives(ranks, fault):
    assert faults(ranks(2).run(careless_calls, fault)) == {fault}
