"""The cost model gives the times that can be worked out by hand, on machines with round figures."""

from itertools import pairwise

import pytest

import planner
from planner.cost.prediction import predict
from planner.plan import compiled_of
from tests.support.machines import FREE, machine
from tests.support.plans import explained, small_spec

# 4 heads, 2 KV heads and a head dim of 8, in bfloat16.
FORWARD_FLOPS, BACKWARD_FLOPS, KEY_BYTES = 4 * 32, 4 * 80, 2 * 16 * 2


def plan_on(hardware, *args, topology=None, **kwargs):
    spec = small_spec(*args, **kwargs)
    spec["topology"] |= {"hardware": hardware, **(topology or {})}
    return planner.compile(spec)


def predicted(*args, **kwargs):
    return predict(compiled_of(plan_on(*args, **kwargs)), "decoder")


def test_with_free_links_a_zigzag_ring_takes_its_share_of_the_flops():
    found, pairs = predicted(machine(), 4, length=256, layout="zigzag"), 256 * 257 / 2 / 4
    assert found.forward.seconds == pytest.approx(pairs * FORWARD_FLOPS / 1e9)
    assert found.backward.seconds == pytest.approx(pairs * BACKWARD_FLOPS / 1e9)
    assert found.exposed == pytest.approx(0, abs=1e-9)


def test_a_contiguous_causal_ring_takes_as_long_as_its_last_rank():
    found = predicted(machine(), 4, length=256, layout="contiguous")
    assert found.forward.seconds == pytest.approx(sum(range(193, 257)) * FORWARD_FLOPS / 1e9)
    assert found.forward.critical_path[-2].rank == 3


def test_with_a_free_kernel_each_hop_takes_its_latency_and_its_bytes():
    hardware = machine(FREE, 1e-3, {"latency_us": 50})
    found = predicted(hardware, 4, length=256, layout="contiguous", attention={"mask": "full"})
    assert found.forward.seconds == pytest.approx(3 * (50e-6 + 64 * KEY_BYTES / 1e6))
    assert found.exposed == pytest.approx(found.seconds)


@pytest.mark.parametrize("overlap", [0, 0.5, 1])
def test_a_short_transfer_hides_behind_compute_as_far_as_the_link_overlaps(overlap):
    found = predicted(machine(1e-3, 0.1, {"overlap": overlap}), 2, length=256, attention={"mask": "full"})
    lost = (1 - overlap) * 128 * KEY_BYTES / 1e8
    assert found.forward.seconds == pytest.approx(128 * 256 * FORWARD_FLOPS / 1e9 + lost)
    assert found.forward.exposed == pytest.approx(lost, abs=1e-9)


def test_nothing_hides_the_all_to_all_of_ulysses():
    found = predicted(machine(1e-3, 0.1), 2, "ulysses", length=256)
    # Half of a rank's q, k, v and out.
    assert found.forward.exposed == pytest.approx(128 * (2 + 1 + 1 + 2) * 8 * 2 / 1e8)


@pytest.mark.parametrize(
    ("topology", "rate"),
    [({}, 4e6), ({"ranks_per_node": 1}, 1e6), ({"ranks_per_node": 2}, 4e6), ({"ranks_per_node": 2, "tp": 2}, 2e6)],
)
def test_a_hop_between_nodes_takes_the_slower_link(topology, rate):
    hardware = machine(FREE, 4e-3, between_nodes={"gb_per_s": 1e-3, "latency_us": 0})
    found = predicted(hardware, 2, length=128, attention={"mask": "full"}, topology=topology)
    # Under tp 2 the two ranks are on different nodes, and each has half of the heads.
    assert found.forward.seconds == pytest.approx(64 * KEY_BYTES / rate)


def test_links_without_a_switch_slow_a_ring_and_not_a_gather():
    hardware, case = machine(FREE, 3e-3, {"peer_gb_per_s": 1e-3}), {"length": 256, "attention": {"mask": "full"}}
    ring, gather = (predicted(hardware, 4, strategy, **case).forward.seconds for strategy in ("ring", "allgather"))
    assert (ring, gather) == pytest.approx((3 * 64 * KEY_BYTES / 1e6, 64 * KEY_BYTES / 1e6))


def test_a_batch_that_serves_one_peer_at_a_time_slows_a_gather_and_not_an_all_to_all():
    def seconds(strategy, in_turn):
        hardware = machine(FREE, 3e-3, {"peer_gb_per_s": 1e-3, "latency_us": 50, "one_peer_at_a_time": in_turn})
        return predicted(hardware, 4, strategy, length=256, attention={"mask": "full"}).forward.seconds

    assert seconds("allgather", True) == pytest.approx(3 * (50e-6 + 64 * KEY_BYTES / 1e6))
    assert seconds("ulysses", True) == seconds("ulysses", False)


def test_before_cann_9_auto_avoids_fetching_from_many_peers():
    def chosen(hardware):
        layer = {"heads": 32, "kv_heads": 2, "head_dim": 128}
        return explained(plan_on(hardware, 8, "auto", length=98304, attention=layer))["attention"]["decoder"]

    assert chosen("ascend-910b")["strategy"] == "ulysses"
    assert chosen("ascend-910b-cann9")["strategy"] in ("allgather", "direct")


@pytest.mark.parametrize(("strip", "calls"), [(None, 1), (4, 5 * 3)])
def test_calls_follow_the_tiles_and_their_diagonals_unless_the_kernel_packs_them(strip, calls):
    found = predicted(machine(FREE, speed={"call_us": 100}, strip=strip), 1, documents=[12] * 5)
    assert found.forward.seconds == pytest.approx(calls * 100e-6)


@pytest.mark.parametrize("strategy", ["ring", "ulysses", "hybrid", "allgather", "direct"])
def test_the_critical_path_spans_the_pass_and_the_traffic_is_the_plans(strategy):
    plan = plan_on("a100", 6, strategy, documents=[900, 30, 2100, 400], layout="contiguous")
    found, stats = predict(compiled_of(plan), "decoder"), explained(plan)["attention"]["decoder"]
    for line in (found.forward, found.backward):
        assert (line.critical_path[0].begin, line.critical_path[-1].end) == (0, line.seconds)
        assert all(a.end == b.begin for a, b in pairwise(line.critical_path))
    sent = zip(stats["sent_bytes"], stats["backward_sent_bytes"], strict=True)
    assert found.sent.tolist() == list(map(sum, sent))
    assert sum(part["seconds"] for part in stats["predicted"]["critical_path"]) == pytest.approx(found.seconds)


def test_a_rings_memory_follows_the_share_and_a_gathers_the_length():
    def peak(strategy, cp):
        return predicted("h100", cp, strategy, length=1024 * cp, layout="zigzag").memory.max()

    assert peak("ring", 16) == pytest.approx(peak("ring", 8), rel=0.05)
    assert peak("allgather", 16) > 1.5 * peak("allgather", 8)


def test_a_host_that_runs_ahead_counts_only_where_the_device_waits_for_it():
    def layer(length, **host):
        return predicted(machine(step_us=100, **host), 1, length=length)

    # Forward is an attend step and a merge, and backward an attend step.
    assert layer(1, launch_us=0).seconds == pytest.approx(layer(1).host, rel=0.01) == pytest.approx(300e-6, rel=0.01)
    assert layer(256).seconds - layer(256, launch_us=0).seconds == pytest.approx(100e-6)


def test_large_plain_tiles_take_the_librarys_rate_and_the_rest_tritons():
    hardware = machine(4e-3, speed={"ragged_tflops": 2e-3, "flash_tflops": 1e-3})

    def flops_a_second(documents, kernel="auto"):
        found = predicted(hardware, 1, documents=documents, topology={"kernel": kernel})
        return sum(n * (n + 1) / 2 for n in documents) * FORWARD_FLOPS / found.forward.seconds

    rates = [flops_a_second([4096]), flops_a_second([100] * 9), flops_a_second([4096], "cuda-flash")]
    assert rates == pytest.approx([4e9, 2e9, 1e9])


def test_short_documents_on_an_h100_are_bound_by_the_host():
    layer = {"heads": 32, "kv_heads": 8, "head_dim": 128}
    found = predicted("h100", 8, "direct", documents=[128] * 64, attention=layer, topology={"kernel": "cuda-flash"})
    assert found.host > 0.8 * found.seconds
