"""The back ends on a real GPU or NPU. Each test is deselected where its device is absent."""

import copy
from dataclasses import dataclass, replace
from unittest.mock import patch

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from torch.utils.checkpoint import checkpoint

import planner
import runtime
from runtime.attn.selection import Selection, trials
from runtime.kernels.base import Traits
from tests.support import device_problems as problems
from tests.support import models
from tests.support.attention_cases import Case, check
from tests.support.determinism import deterministic
from tests.support.device_problems import PLACEMENTS, PROBLEMS, TOLERANCES, kernels_of, needs_the_fallback, problem
from tests.support.features import cases
from tests.support.pool import Pool

pytestmark = pytest.mark.hardware

LONG = {
    "causal": {"rows": ((1100,), (1100,))},
    "window": {"rows": ((1301,),), "window": 300},
    "two-sided window": {"rows": ((700, 601),), "window": 150, "mask": "full"},
    "packed": {"rows": ((700, 3, 129, 1, 64, 400), (1000, 297))},
    "packed window": {"rows": ((700, 3, 129, 1, 64, 400),), "window": 100},
    "bias": {"rows": ((601,),), "bias": "fixed"},
}


# On CUDA, 16-bit layers run on our Triton kernels, or with `cuda-flash` on torch's own.
KERNELS = {"cuda": ["cuda", "cuda-flash"], "npu": ["npu"]}


@dataclass(frozen=True)
class FirstCandidate:
    """A pool whose ranks compile one Triton candidate for each layer, and no library."""

    pool: Pool

    def run(self, function, *args):
        return self.pool.run(without_time_for_trials, function, args)


def without_time_for_trials(function, args):
    with patch.object(trials, "LAST_START", -1):
        return function(*args)


@pytest.fixture(scope="module", params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in KERNELS])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def pools(device, tmp_path_factory):
    """`pools(transport)` is three ranks. Over gloo, messages go through the host."""
    made, native = {}, f"{device}:{torch.distributed.get_default_backend_for_device(device)}"
    shared = torch.accelerator.device_count() < 3
    backends = {"gloo": "gloo", "native": f"cpu:gloo,{native}", "native alone": native}

    def environment(rank):
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts. They then talk over loopback.
        apart = {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
        return apart if shared else {}

    def pool(transport, *, every_candidate=False):
        if transport != "gloo" and shared and device == "npu":
            pytest.skip("HCCL needs a device for each of 3 ranks")
        if transport not in made:
            folder = tmp_path_factory.mktemp("devices")
            made[transport] = Pool(3, folder, backends[transport], environment, on_devices=True, seconds=240)
        return made[transport] if every_candidate else FirstCandidate(made[transport])

    yield pool
    for each in made.values():
        each.close()


def test_every_candidate_passes_its_self_check(device):
    selection = Selection(Traits.plain(torch.device(device), torch.bfloat16, 128), afresh=True)
    selection.choose()
    assert {verdict.fault for verdict in selection.verdicts.values()} == {None}


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("name", PROBLEMS)
def test_output_and_gradients_match_one_process(pools, device, name, placement, dtype):
    for kernel in KERNELS[device]:
        case = problem(name, placement, cp=3, device=device, dtype=dtype, topology={"kernel": kernel})
        used = kernels_of(check(pools("gloo"), case, TOLERANCES[dtype]))
        if (kernel, dtype, case.bias) == ("cuda", "float16", None):
            assert used == {"cuda-triton"}
        else:
            assert ("blockwise" in used) == needs_the_fallback(device, case)


@pytest.mark.parametrize("rows", [((9000,),), ((17000, 700),)], ids=["causal", "packed"])
def test_a_library_takes_the_large_tiles(pools, device, rows):
    if device != "cuda":
        pytest.skip("only CUDA has a second kernel for large tiles")
    for used, error in pools("gloo", every_candidate=True).run(against_torchs_flash, rows):
        assert used & {"cuda-cudnn", "cuda-cudnn-varlen", "cuda-flash3", "cuda-flash4"}
        assert error <= TOLERANCES["float16"]


def against_torchs_flash(rows):
    """These sizes are beyond the dense oracle, so the kernel that the tests above have checked stands in for it."""
    sizes = {"heads": 6, "kv_heads": 3, "head_dim": 128, "value_dim": 128}
    case = Case(3, "ulysses", "contiguous", rows=rows, device="cuda", dtype="float16", **sizes)
    plan = planner.compile(case.spec())
    ours, theirs = layer(case, plan=plan)(), layer(replace(case, topology={"kernel": "cuda-flash"}))()
    errors = [float((a - b).abs().max() / b.abs().max()) for a, b in zip(ours, theirs, strict=True)]
    return set(runtime.kernels_used(plan)["decoder"]), max(errors)


@pytest.mark.parametrize(("dtype", "head_dim"), [("bfloat16", 128), ("float16", 64), ("float16", 288), ("float32", 64)])
@pytest.mark.parametrize("placement", ["ring", "allgather"])
@pytest.mark.parametrize("name", LONG)
def test_tiles_larger_than_the_kernels_blocks(pools, device, name, placement, dtype, head_dim):
    sizes = {"heads": 2, "kv_heads": 1, "head_dim": head_dim, "value_dim": head_dim}
    case = Case(cp=3, device=device, dtype=dtype, **sizes, **LONG[name], **PLACEMENTS[placement])
    assert "blockwise" not in kernels_of(check(pools("gloo"), case, TOLERANCES[dtype]))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@settings(max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(case=cases())
def test_any_combination_matches_one_process(pools, device, dtype, case):
    case = replace(case, bias=None, general=None) if case.seed % 3 else case
    case = replace(case, cp=3, ulysses=None, softcap=None, device=device, dtype=dtype)
    check(pools("gloo"), case, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", problems.DROPOUT_PROBLEMS)
def test_backward_drops_what_forward_dropped(pools, device, name, dtype):
    problems.check_dropout(pools("gloo"), Case(cp=3, device=device, dtype=dtype, **problems.DROPOUT_PROBLEMS[name]))


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("name", ["causal", "window", "many documents", "right padding", "sinks", "kept result"])
def test_the_native_transport_carries_every_strategy(pools, device, name, placement):
    check(pools("native"), problem(name, placement, cp=3, device=device, dtype="float16"), TOLERANCES["float16"])


def test_a_float32_bias_is_not_rounded_to_the_queries(pools, device):
    assert (
        pools("gloo").run(problems.padding_bias_differences, 3, "float16", device)[0]["error"] <= TOLERANCES["float16"]
    )


def layer(case, *, plan=None, seed=0, recompute=False, **options):
    """A function that runs forward and backward on a new binding, from tensors that are on the device already."""
    plan = plan or planner.compile(case.spec())
    dtype, generator = getattr(torch, case.dtype), torch.Generator().manual_seed(0)
    shapes = [(len(case.rows), n, case.length, case.head_dim) for n in (case.heads, case.kv_heads, case.kv_heads)]
    whole = [torch.randn(shape, generator=generator).to(case.device, dtype) for shape in shapes]
    if case.bias:
        options["bias"] = torch.randn(case.length, case.length, generator=generator).to(case.device).requires_grad_()
    if case.sinks:
        options["sinks"] = torch.zeros(case.heads, device=case.device, requires_grad=True)

    def attend(*local):
        return runtime.attention(plan, *local, softcap=case.softcap, **options)

    def run():
        torch.manual_seed(seed)
        local = [runtime.shard(plan, tensor, 2).requires_grad_() for tensor in whole]
        out = checkpoint(attend, *local, use_reentrant=False) if recompute else attend(*local)
        return out.detach(), *torch.autograd.grad(out, local, out.detach())

    return run


def runs_without_waiting(case, dropout):
    run = layer(case, dropout=dropout)
    # The first message of a group sets up its connections.
    layer(case)()
    # A plan's first call checks its kernels, and reads the result.
    run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = run()
        with pytest.raises(RuntimeError, match="synchroniz"):
            results[0].sum().item()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return all(bool(tensor.isfinite().all()) for tensor in results)


@pytest.mark.parametrize(("dtype", "dropout"), [("bfloat16", 0.0), ("bfloat16", 0.1), ("float32", 0.0)])
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("name", ["many documents in a window", "sinks", "dense bias", "softcap and scale"])
def test_a_layer_never_waits_for_the_device(pools, device, name, placement, dtype, dropout):
    if device != "cuda":
        pytest.skip("only CUDA reports its waits")
    case = problem(name, placement, cp=3, device=device, dtype=dtype)
    assert all(pools("native").run(runs_without_waiting, case, dropout))


def repeats_itself(case, dropout):
    with deterministic():
        first, *others = (layer(case, dropout=dropout, recompute=again)() for again in (False, False, True))
    return all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


@pytest.mark.parametrize(("dtype", "dropout"), [("bfloat16", 0.0), ("bfloat16", 0.1), ("float32", 0.0)])
@pytest.mark.parametrize("placement", ["ring", "allgather"])
def test_deterministic_mode_gives_the_same_bits_with_or_without_checkpointing(pools, device, placement, dtype, dropout):
    case = Case(cp=3, rows=((3000, 40, 700, 9, 1500, 300),), head_dim=64, value_dim=64, device=device, dtype=dtype)
    assert all(pools("gloo").run(repeats_itself, replace(case, **PLACEMENTS[placement]), dropout))


def trains_like_one_process(device, strategy, autocast):
    rows, reference = [[9, 1, 21], [31]], models.tiny()
    plan = planner.compile({"topology": {"cp": 3, "strategy": strategy}})
    model, ids = runtime.apply(plan, copy.deepcopy(reference).to(device)), models.token_ids(2, 31)
    expected = torch.cat(models.document_losses(reference, ids, rows)).mean()
    expected.backward()
    batch = {"input_ids": ids, "labels": ids, "position_ids": models.restarting_positions(rows)}
    with torch.autocast(device, torch.float16, enabled=autocast):
        loss = model(**{name: tensor.to(device) for name, tensor in batch.items()}).loss
    loss.backward()
    tolerance = TOLERANCES["float16" if autocast else "float32"]
    models.assert_close(loss.cpu(), expected, tolerance)
    models.assert_same_gradients(model.cpu(), reference, tolerance)
    return [kernel for kernels in runtime.kernels_used(plan).values() for kernel in kernels]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
@pytest.mark.parametrize("transport", ["gloo", "native", "native alone"])
def test_a_wrapped_llama_trains_like_one_process(pools, device, transport, strategy, autocast):
    kernel = "npu" if device == "npu" else "cuda-triton" if autocast else "cuda-efficient"
    assert pools(transport).run(trains_like_one_process, device, strategy, autocast) == [[kernel]] * 3
