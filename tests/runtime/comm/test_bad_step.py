"""When one rank raises in a step, every rank raises within seconds, and the next batch is right."""

import contextlib
import os
import signal
import threading
import time
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import planner
import runtime
from runtime.parallel import buckets
from tests.support.models import assert_same_gradients, tiny, token_ids
from tests.support.plans import small_spec
from tests.support.pool import Pool
from tests.support.stack import own_rows, plan_of, swept

SECONDS = 20


class Fault(nn.Module):
    """Runs out of memory where `at` says: in forward, in backward or nowhere."""

    at = None

    def forward(self, x):
        if self.at == "forward":
            self.fail()
        x = x * 1
        if self.at == "backward":
            x.register_hook(self.fail)
        return x

    def fail(self, *_):
        raise torch.OutOfMemoryError("Tried to allocate 2 GiB.")


class Own(nn.Module):
    """Two layers that call `runtime.attention` themselves, or without a plan torch's attention."""

    def __init__(self, plan=None):
        super().__init__()
        torch.manual_seed(0)
        self.plan, self.fault = plan, Fault()
        self.layers = nn.ModuleList(nn.Linear(32, 64) for _ in range(3))

    def forward(self, x):
        x = runtime.shard(self.plan, x, 1) if self.plan else x
        for index, layer in enumerate(self.layers):
            q, k, v = (
                layer(self.fault(x) if index == 1 else x).unflatten(-1, (8, 8)).transpose(1, 2).split([4, 2, 2], 1)
            )
            if self.plan:
                out = runtime.attention(self.plan, q, k, v)
            else:
                out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            x = x + out.transpose(1, 2).flatten(2)
        return runtime.gather(self.plan, x, 1) if self.plan else x


def own_model(dp, timeout=91):
    spec = small_spec(length=18, layout="zigzag")
    plan = planner.compile(spec | {"topology": {"cp": dist.get_world_size() // dp, "timeout": timeout}})
    return runtime.average_gradients(plan, Own(plan))


def own_step(model, dp, seed):
    x = torch.randn(dp, 18, 32, generator=torch.Generator().manual_seed(seed))
    reference = Own()
    reference(x).square().mean().backward()
    model.zero_grad()
    model(x[dist.get_rank() * dp // dist.get_world_size()][None]).square().mean().backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-5)


def skip_bad_batches_of_an_own_model(dp, faults):
    model, messages = own_model(dp), []
    with patch.object(buckets, "BUCKET_ELEMENTS", 2200):
        own_step(model, dp, 0)
        for seed, (culprits, at) in enumerate(faults, 1):
            model.fault.at, start = at if dist.get_rank() in culprits else None, time.monotonic()
            with pytest.raises(torch.OutOfMemoryError) as caught:
                own_step(model, dp, seed)
            assert time.monotonic() - start < SECONDS
            messages.append(str(caught.value))
            model.fault.at = None
            own_step(model, dp, seed + 10)
            own_step(model, dp, seed + 20)
    return messages


@pytest.mark.parametrize(("size", "dp"), [swept(3, 1), swept(4, 2)])
def test_a_model_that_calls_attention_itself_survives(ranks, size, dp):
    found = ranks(size).run(skip_bad_batches_of_an_own_model, dp, [([1], "forward"), ([2], "backward")])
    for rank, (forward, backward) in enumerate(found):
        assert rank == 1 or "Rank 1 raised OutOfMemoryError: Tried to allocate" in forward
        assert rank == 2 or "Rank 2 raised OutOfMemoryError: Tried to allocate" in backward


def skip_bad_batches(topology, faults, accumulates):
    """The loop of the manual. A fault is (step, rank, where), and every other step must be that of one process."""
    model, reference, dp, skipped = tiny(), tiny(), topology.get("dp", 1), []
    fault, caught = Fault(), RuntimeError if "tp" in topology else torch.OutOfMemoryError
    model.model.layers[1].input_layernorm.register_forward_hook(lambda _, __, x: fault(x))
    runtime.apply(plan_of({"hooks": "local"}, timeout=91, **topology), model)
    for step in range(max(each[0] for each in faults) + 2):
        at = next((where for number, rank, where in faults if (number, rank) == (step, dist.get_rank())), None)
        ids, start = token_ids(2, 37, step), time.monotonic()
        batch, fault.at = dict.fromkeys(("input_ids", "labels"), own_rows(ids, dp)), at
        model.zero_grad()
        reference.zero_grad()
        try:
            with model.no_sync() if accumulates else contextlib.nullcontext():
                loss = model(**batch).loss
                (fault.fail() if at == "loss" else loss).backward()
        except caught:
            assert time.monotonic() - start < SECONDS
            skipped.append(step)
            continue
        if accumulates:
            model(**batch).loss.backward()
        (reference(input_ids=ids, labels=ids).loss * (1 + accumulates)).backward()
        assert_same_gradients(model, reference)
    return skipped


EACH_PLACE = [(0, 1, "forward"), (2, 0, "backward"), (4, 1, "loss")]
IN_A_ROW = [(1, 3, "backward"), (2, 0, "loss"), (3, 2, "forward"), (3, 1, "backward")]


@pytest.mark.parametrize(
    ("topology", "faults", "accumulates"),
    [
        ({"cp": 2}, EACH_PLACE, False),
        swept({"cp": 2, "dp": 2}, IN_A_ROW, True),
        swept({"cp": 2, "dp": 2, "weights": "sharded"}, EACH_PLACE, False),
        swept({"cp": 2, "tp": 2}, EACH_PLACE, False),
    ],
)
def test_every_rank_skips_the_same_batches_and_the_others_are_right(ranks, topology, faults, accumulates):
    size = topology["cp"] * topology.get("dp", 1) * topology.get("tp", 1)
    skipped = ranks(size).run(skip_bad_batches, topology, faults, accumulates)
    assert skipped == [sorted({step for step, _, _ in faults})] * size


def fail_everywhere():
    handle = runtime.mesh(own_model(1).plan)["cp"].get_group()
    skip_bad_batches_of_an_own_model(1, [([0, 1], "forward")])
    return handle is runtime.mesh(own_model(1).plan)["cp"].get_group()


def test_an_error_on_all_ranks_at_one_point_closes_nothing(ranks):
    assert all(ranks(2).run(fail_everywhere))


def lose_the_last_rank(when, folder):
    model, last = own_model(2), dist.get_rank() == 3
    own_step(model, 2, 0)
    dist.barrier()
    if last and when == "between steps":
        os._exit(1)
    if last:
        model.layers[0].weight.register_post_accumulate_grad_hook(lambda _: (time.sleep(1), os._exit(1)))
    for attempt in range(2):
        with pytest.raises(RuntimeError) as caught:
            own_step(model, 2, 1)
        (folder / f"{dist.get_rank()}-{attempt}").write_text(str(caught.value))
    deadline = time.monotonic() + SECONDS
    while len(list(folder.iterdir())) < 6 and time.monotonic() < deadline:
        time.sleep(0.05)


@pytest.mark.parametrize("when", [swept("between steps"), "while averaging"])
def test_every_survivor_names_the_dead_rank_and_its_own_step(tmp_path, when):
    pool, reports = Pool(4, tmp_path), tmp_path / "reports"
    reports.mkdir()
    with patch("tests.support.pool.GRACE_SECONDS", SECONDS), pytest.raises(pytest.fail.Exception, match="died"):
        pool.run(lose_the_last_rank, when, reports)
    texts = {path.name: path.read_text() for path in reports.iterdir()}
    assert len(texts) == 6
    for name, text in texts.items():
        assert text.startswith("Step '")
        assert f"on rank {name[0]} lost rank 3:" in text
    assert when == "between steps" or texts["0-0"].startswith("Step 'average gradients'")


def interrupt_a_wait(waits_for, folder):
    model = own_model(1)
    own_step(model, 1, 0)
    start = time.monotonic()
    if dist.get_rank() == 1:
        while not (folder / "done").exists() and time.monotonic() < start + 60:
            time.sleep(0.05)
        return None
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        own_step(model, 1, 1) if waits_for == "a message" else runtime.average_gradients(model.plan, model)
    (folder / "done").touch()
    return time.monotonic() - start


@pytest.mark.sweep
@pytest.mark.parametrize("waits_for", ["a message", "a collective"])
def test_ctrl_c_ends_the_wait_for_a_stalled_rank(tmp_path, waits_for):
    pool = Pool(2, tmp_path)
    try:
        assert pool.run(interrupt_a_wait, waits_for, tmp_path)[0] < SECONDS
    finally:
        pool.close()
